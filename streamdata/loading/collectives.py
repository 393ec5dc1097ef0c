"""The two things that ranks tell each other. Every rank learns of every fault, so that none is left waiting."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from streamdata.datasets.identity import differences
from streamdata.errors import StateError
from streamdata.order.hashing import Ints
from streamdata.order.plan import Plan
from streamdata.order.steps import Steps


@dataclass
class Delivery:
    """What a pass gave this rank: the plan, and where bad samples made it differ."""

    plan: Plan
    steps: Steps
    rank: int
    changes: dict[int, int | None] = field(default_factory=dict)
    is_full: bool = False

    def places(self) -> Ints:
        """For each sample in the order delivered, a number that sorts it into dataset order."""
        own = range(self.rank, self.rank + 1)
        by_step = [self.plan.positions(self.steps, step, own) for step in range(len(self.steps))]
        positions = np.concatenate([np.empty(0, np.int64), *by_step])
        is_shuffled = self.plan.shuffle.kind != "sequential"
        places = self.plan.samples(positions) if is_shuffled else positions.copy()
        for at in np.flatnonzero(np.isin(positions, list(self.changes))).tolist():
            stand_in = self.changes[int(positions[at])]
            places[at] = -1 if stand_in is None else stand_in if is_shuffled else places[at]
        return places[places >= 0]


def gather(values: Any, delivery: Delivery | None, rank: int, world_size: int, group: Any) -> Any:
    problem, places = None, np.empty(0, np.int64)
    if not (delivery and delivery.is_full):
        problem = "has not just made a full pass"
    elif not isinstance(values, torch.Tensor | np.ndarray | list | tuple) or getattr(values, "ndim", 1) == 0:
        problem = f"passed a {type(values).__name__}, not a tensor or list of rows"
    elif len(values) != len(places := delivery.places()):
        problem = f"passed {len(values):,} rows for the {len(places):,} samples that it was given"
    # A copy, since a view would be pickled with all that it is a view of.
    rows = values.detach().to("cpu", copy=True) if isinstance(values, torch.Tensor) else values
    replies = _exchange((rank, problem, places, None if problem else rows), world_size, group)
    if problems := [f"rank {who} {problem}" for who, problem, _, _ in replies if problem]:
        raise ValueError(f"Cannot gather: {'; '.join(problems)}.\nPass one row for each sample of a full pass.")

    order = np.argsort(np.concatenate([places for _, _, places, _ in replies]), kind="stable")
    parts = [rows for _, _, _, rows in replies if len(rows)] or [rows]
    if isinstance(parts[0], torch.Tensor):
        return torch.cat(parts)[torch.from_numpy(order)].to(getattr(values, "device", "cpu"))
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)[order]
    flat = [row for part in parts for row in part]
    return [flat[at] for at in order.tolist()]


def verify(settings: dict[str, Any], rank: int, world_size: int, group: Any) -> None:
    replies = _exchange((rank, settings), world_size, group)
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


def _exchange(message: Any, world_size: int, group: Any) -> Sequence[Any]:
    if world_size == 1:
        return [message]
    if not (dist.is_available() and dist.is_initialized()):
        raise RuntimeError(f"{world_size} ranks cannot communicate before torch.distributed.init_process_group.")
    replies = [None] * dist.get_world_size(group)
    try:
        dist.all_gather_object(replies, message, group)
    except RuntimeError as error:
        raise StateError(
            "Another rank did not answer.", "Look for its error, such as a shard that is missing on its node."
        ) from error
    if len(replies) != world_size:
        raise ValueError(
            f"The loader has {world_size} ranks, and the group {len(replies)}.\nPass the loader's own as group=."
        )
    return replies
