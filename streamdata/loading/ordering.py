"""Settling a loader's order, from what the user asked for and what the data is."""

from dataclasses import replace

import numpy as np

from streamdata.datasets.blend import Blend
from streamdata.errors import StateError
from streamdata.loading import host
from streamdata.order.cycles import Layout
from streamdata.order.plan import Plan
from streamdata.order.settings import Order, Shuffle, default_lanes, default_window
from streamdata.storage.folder import LocalFolder


def settle(order: Order | None, blend: Blend, seed: int, world_size: int) -> Shuffle:
    """None is dataset order."""
    kind = "sequential" if order is None else order.kind
    if order and kind == "auto":
        kind = "quasi_random" if order.lanes or order.window or wants_locality(blend) else "random"
    if kind == "partition" and blend.shares:
        raise ValueError("A mix has no fixed samples to partition. Use another order, or a list of datasets.")
    lanes, windows = [], []
    for source in blend.sources:
        if order and kind == "quasi_random":
            blocks = int(np.count_nonzero(source.layout.counts))
            lanes.append(order.lanes or default_lanes(blocks))
            windows.append(order.window or default_window(len(source), blocks, lanes[-1]))
        else:
            lanes.append(world_size if kind == "partition" else 1)
            windows.append(len(source))
    return Shuffle(kind, seed, tuple(lanes), tuple(windows))


def resume(saved: Shuffle, order: Order | None, world_size: int, *, is_mid_epoch: bool) -> Shuffle:
    """A state's order replaces all that the user left open, and must agree with the rest."""
    asked = "sequential" if order is None else order.kind
    if asked != saved.kind and (asked != "auto" or saved.kind == "sequential"):
        raise StateError(
            f"The state was saved in {saved.kind} order, and this loader has {asked}.", "Pass the same shuffle=."
        )
    for name, values in (("lanes", saved.lanes), ("window", saved.windows)):
        if (value := getattr(order, name, None)) and set(values) != {value}:
            raise StateError(f"The state has {name}={values[0]}, and this loader {name}={value}.", f"Leave {name} out.")
    if saved.kind != "partition":
        return saved
    if is_mid_epoch and saved.lanes != (world_size,):
        raise StateError(
            f"The state is from within an epoch that was partitioned over {saved.lanes[0]} ranks, not {world_size}.",
            "Resume on that many, or start the next epoch with set_epoch instead.",
        )
    return replace(saved, lanes=(world_size,))


def plan_epoch(blend: Blend, shuffle: Shuffle, epoch: int) -> Plan:
    needs_blocks = shuffle.kind == "quasi_random"
    layouts = [source.layout if needs_blocks else Layout(np.array([len(source)])) for source in blend.sources]
    return Plan(layouts, blend.quotas, shuffle, epoch)


def wants_locality(blend: Blend) -> bool:
    files = {id(shard.file.folder): shard.file for source in blend.sources for shard in source.shards}.values()
    if any(not isinstance(file.folder, LocalFolder) or file.folder.is_on_network() for file in files):
        return True
    room = host.memory_bytes()
    if any(source.uses_cache for source in blend.sources):  # Compressed shards, which grow in it.
        room = min(room, *(file.cache.limit // 2 for file in files))
    return sum(len(source) * source.bytes_per_sample for source in blend.sources) > room
