"""The two things that ranks tell each other. Every rank learns of every fault, so that none is left waiting."""

import pickle
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from streamdata.cluster.exchange import exchange
from streamdata.datasets.identity import differences
from streamdata.errors import StateError
from streamdata.order.hashing import Ints
from streamdata.schedule.schedule import Delivery


def gather(values: Any, delivery: Delivery | None, rank: int, world_size: int, group: Any) -> Any:
    device = _device_of(values)
    places = np.empty(0, np.int64)
    rows = None
    problem = None
    cause = None
    try:
        places = _places_of(values, delivery)
        rows = _for_sending(values, world_size)
    except _Unfit as error:
        problem = str(error)
    except Exception as error:  # The other ranks would wait for this one, and then tell of something else.
        problem = f"could not send its values, after {type(error).__name__}: {error}"
        cause = error
    replies = exchange((rank, problem, places, rows), world_size, group, device)
    problems = [f"rank {who} {problem}" for who, problem, _, _ in replies if problem]
    if problems:
        raise ValueError(
            f"Cannot gather: {'; '.join(problems)}.\nPass one row for each sample of a full pass."
        ) from cause

    order = np.argsort(np.concatenate([places for _, _, places, _ in replies]), kind="stable")
    parts = [rows for _, _, _, rows in replies]
    if world_size > 1:
        parts = [pickle.loads(part) for part in parts]  # From the job's own ranks, as in torch's collectives.
    gathered = _in_order([part for part in parts if len(part)] or parts[:1], order)
    if device is None:
        return gathered
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), gathered)


class _Unfit(Exception):
    """What a rank did wrong, as the end of a sentence."""


def _places_of(values: Any, delivery: Delivery | None) -> Ints:
    if not (delivery and delivery.is_full):
        raise _Unfit("has not just made a full pass")
    if not isinstance(values, torch.Tensor | np.ndarray | list | tuple) or getattr(values, "ndim", 1) == 0:
        raise _Unfit(f"passed a {type(values).__name__}, not a tensor or list of rows")
    places = delivery.places()
    if len(values) != len(places):
        raise _Unfit(f"passed {len(values):,} rows for the {len(places):,} samples that it was given")
    return places


def _device_of(values: Any) -> torch.device | None:
    """The accelerator that the values are on, if any."""
    first = values[:1] if isinstance(values, list | tuple) else values
    for leaf in tree_leaves(first):
        if isinstance(leaf, torch.Tensor) and leaf.device.type != "cpu":
            return leaf.device
    return None


def _for_sending(values: Any, world_size: int) -> Any:
    """Tensors are copied, since a view would be pickled with all that it is a view of."""
    rows = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), values)
    if world_size == 1:
        return rows
    return pickle.dumps(rows)  # Here, where a failure can still be told to the others.


def _in_order(parts: list[Any], order: Ints) -> Any:
    if isinstance(parts[0], torch.Tensor):
        return torch.cat(parts)[torch.from_numpy(order)]
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)[order]
    rows = list(chain.from_iterable(parts))
    return [rows[place] for place in order.tolist()]


def verify(settings: dict[str, Any], rank: int, world_size: int, group: Any) -> None:
    replies = exchange((rank, settings), world_size, group)
    if sorted(ranks := [who for who, _ in replies]) != list(range(world_size)):
        raise StateError(
            f"The loaders have the ranks {ranks}.", f"Give each process its own, from 0 to {world_size - 1}."
        )
    first, expected = replies[0]
    for who, theirs in replies[1:]:
        found = differences(theirs["data"], expected["data"]) or [
            f"{name} is {theirs[name]} there, and {value} here"
            for name, value in expected.items()
            if theirs[name] != value and name != "data"
        ]
        if found:
            raise StateError(
                f"Rank {who} (there) and rank {first} (here) would not load the same epoch: {'; '.join(found)}.",
                "Every rank needs the same shards and the same settings, the seed too.",
            )
