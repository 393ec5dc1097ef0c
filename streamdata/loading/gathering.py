"""Putting all ranks' results into dataset order. Every rank learns of every fault, so that none is left waiting."""

import pickle
from dataclasses import dataclass, field
from enum import Enum
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from streamdata.cluster.exchange import exchange
from streamdata.errors import printable
from streamdata.order.hashing import Ints
from streamdata.schedule.schedule import Point, Schedule

_ONE_ROW_FOR_EACH = "Pass one row for each sample of a full pass."
_UNSHUFFLED = "Build the loader with shuffle=False, and leave drop_last out."


class _Unset(Enum):
    FILL = "no fill"  # None is a value to fill a list with.


NO_FILL = _Unset.FILL


@dataclass
class Delivery:
    """What a pass gave this rank: its schedule, and the positions at which it met a bad sample."""

    schedule: Schedule
    bad_positions: list[int] = field(default_factory=list)

    @property
    def is_whole_epoch(self) -> bool:
        return self.schedule.steps.start == 0

    @property
    def end(self) -> Point:
        return Point(self.schedule.settings.epoch, self.schedule.steps.length)

    def indices(self) -> Ints:
        """Returns the index in the dataset of each row that was delivered, or -1 for a bad sample's stand-in."""
        schedule = self.schedule
        by_step = [schedule.positions(step) for step in range(len(schedule))]
        positions = np.concatenate([np.empty(0, np.int64), *by_step])
        is_bad = np.isin(positions, self.bad_positions)
        indices = self._indices_at(positions)
        if schedule.steps.drop_last:
            return np.where(is_bad, -1, indices)
        return indices[~is_bad]

    def first_bad_key(self) -> str | None:
        if not self.bad_positions:
            return None
        [(bound, row)] = self.schedule.blend.rows(self.schedule.plan.samples(np.array(self.bad_positions[:1])))
        return bound.shard.key(row)

    def _indices_at(self, positions: Ints) -> Ints:
        if self.schedule.settings.shuffle.kind == "sequential":
            return positions
        return self.schedule.plan.samples(positions)


class _Share(NamedTuple):
    """What one rank sends to the others."""

    indices: Ints
    rows: Any
    length: int  # Of the dataset.
    bad_key: str | None


class _Unfit(Exception):
    """Says what a rank did wrong, as the end of a sentence, and then the remedy."""


def gather(
    values: Any, delivery: Delivery | None, rank: int, world_size: int, group: Any, *, fill: Any, drop_bad: bool
) -> Any:
    if drop_bad and fill is not NO_FILL:
        raise ValueError("gather takes fill or drop_bad, not both.")
    device = _device_of(values)
    shares = _exchange_shares(values, delivery, rank, world_size, group, device)
    parts = [share.rows for share in shares]
    if world_size > 1:
        parts = [pickle.loads(part) for part in parts]  # From the job's own ranks, as in torch's collectives.
    rows = _concatenated([part for part in parts if len(part)] or parts[:1])

    indices = np.concatenate([share.indices for share in shares])
    is_wanted = indices >= 0
    row_of_sample = np.full(shares[0].length, -1)
    row_of_sample[indices[is_wanted]] = np.flatnonzero(is_wanted)
    is_bad = row_of_sample < 0
    if drop_bad:
        row_of_sample = row_of_sample[~is_bad]
    elif is_bad.any():
        if fill is NO_FILL:
            raise _bad_samples_error(shares, int(is_bad.sum()))
        rows = _concatenated([rows, _filled_row(rows, fill)])  # It is the last, and so has the number -1.

    gathered = _take(rows, row_of_sample)
    if device is None:
        return gathered
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), gathered)


def _exchange_shares(
    values: Any, delivery: Delivery | None, rank: int, world_size: int, group: Any, device: torch.device | None
) -> list[_Share]:
    share = None
    fault = None
    cause = None
    try:
        share = _own_share(values, delivery, world_size)
    except _Unfit as error:
        fault = error.args
    except Exception as error:  # The other ranks would wait for this one, and then tell of something else.
        fault = (f"could not send its values, after {type(error).__name__}: {error}", _ONE_ROW_FOR_EACH)
        cause = error

    replies = exchange((rank, fault, share), world_size, group, device)
    first_rank_with: dict[tuple[str, str], int] = {}
    for who, fault, _ in replies:
        if fault:
            first_rank_with.setdefault(fault, who)
    if first_rank_with:
        problems = "; ".join(f"rank {who} {problem}" for (problem, _), who in first_rank_with.items())
        _, remedy = next(iter(first_rank_with))
        raise ValueError(f"Cannot gather: {problems}.\n{remedy}") from cause
    return [share for _, _, share in replies]


def _own_share(values: Any, delivery: Delivery | None, world_size: int) -> _Share:
    if not (delivery and delivery.is_whole_epoch):
        raise _Unfit("has not just made a full pass", _ONE_ROW_FOR_EACH)
    schedule = delivery.schedule
    steps = schedule.steps
    dropped = steps.length - len(steps) * steps.global_batch
    if dropped > 0:
        raise _Unfit(f"has a loader that drops the last {dropped:,} of its {steps.length:,} samples", _UNSHUFFLED)
    if schedule.blend.shares and schedule.settings.shuffle.kind != "sequential":
        raise _Unfit("has shuffled a mix, whose epochs then differ from its dataset order", _UNSHUFFLED)

    if not isinstance(values, torch.Tensor | np.ndarray | list | tuple) or getattr(values, "ndim", 1) == 0:
        raise _Unfit(f"passed a {type(values).__name__}, not a tensor or list of rows", _ONE_ROW_FOR_EACH)
    indices = delivery.indices()
    if len(values) != len(indices):
        problem = f"passed {len(values):,} rows for the {len(indices):,} samples that it was given"
        raise _Unfit(problem, _ONE_ROW_FOR_EACH)
    return _Share(indices, _for_sending(values, world_size), steps.length, delivery.first_bad_key())


def _bad_samples_error(shares: list[_Share], count: int) -> ValueError:
    key = next(share.bad_key for share in shares if share.bad_key)
    return ValueError(
        f"Cannot gather: {count:,} sample(s) were bad and have no row, such as {printable(key)}.\n"
        "Pass a value for their rows, such as fill=float('nan'), so that row i is sample i's. "
        "Or pass drop_bad=True, and the later rows move up."
    )


def _filled_row(rows: Any, fill: Any) -> Any:
    """Returns one more row like `rows`. Raises `ValueError` if their type cannot hold `fill`."""
    if isinstance(rows, list):
        return [fill]
    row: Any = None
    try:
        if isinstance(rows, torch.Tensor):
            row = rows.new_full((1, *rows.shape[1:]), fill)
            is_held = rows.is_floating_point() or rows.new_full((), fill).item() == fill
        else:
            value = np.array(fill, rows.dtype)
            row = np.full((1, *rows.shape[1:]), value)
            is_held = rows.dtype.kind in "fcO" or value.item() == fill
    except (TypeError, ValueError, RuntimeError, OverflowError):
        is_held = False
    if not is_held:
        raise ValueError(f"Cannot gather: rows of {rows.dtype} cannot hold fill={fill!r}.\nPass a value of that type.")
    return row


def _device_of(values: Any) -> torch.device | None:
    """Returns the accelerator that the values are on, if any."""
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


def _concatenated(parts: list[Any]) -> Any:
    if isinstance(parts[0], torch.Tensor):
        return torch.cat(parts)
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    return list(chain.from_iterable(parts))


def _take(rows: Any, numbers: Ints) -> Any:
    if isinstance(rows, torch.Tensor):
        return rows[torch.from_numpy(numbers)]
    if isinstance(rows, np.ndarray):
        return rows[numbers]
    return [rows[number] for number in numbers.tolist()]
