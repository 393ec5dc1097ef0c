"""The saved state: a flat dict of JSON values, the same on every rank.

Its keys never change, because `torch.distributed.checkpoint` loads by the keys that the new loader has.
So whatever is new goes into the text under `data`, which lists the sources. A version also stands for the
order that its settings give. Version 2 added to each source its `grouping`, and after a change of mix its
`stream` and `offset`; a source that has left the mix is listed last, with how often it was `drawn`. Within
an epoch of `AspectBuckets`, one more entry has the `sorting`.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from streamdata.datasets.identity import Identity, SourceIdentity
from streamdata.errors import StateError
from streamdata.order.settings import Shuffle
from streamdata.schedule.buckets.sorted_steps import Stretch
from streamdata.schedule.schedule import Point, Sorting

VERSION = 2

_ORDERS = ("sequential", "random", "quasi_random", "partition")


@dataclass(frozen=True)
class Bookmark:
    """Where a source is in its cycles."""

    identity: SourceIdentity
    stream: int
    lanes: int
    window: int
    drawn: int


@dataclass(frozen=True)
class State:
    point: Point
    shuffle: Shuffle
    data: Identity
    retired: tuple[Bookmark, ...] = ()  # Sources that have left the mix, and may come back.

    @property
    def length(self) -> int:
        return sum(source["quota"] for source in self.data)

    def to_dict(self) -> dict[str, Any]:
        sources = [dict(source) for source in self.data]
        for source, stream, offset in zip(sources, self.shuffle.streams, self.shuffle.offsets):
            source.update(stream=stream, offset=offset)
        sources += [vars(bookmark) for bookmark in self.retired]
        if self.point.sorting:
            sources.append({"sorting": self.point.sorting})
        return {
            "version": VERSION,
            "epoch": self.point.epoch,
            "samples_delivered": self.point.samples_delivered,
            "order": self.shuffle.kind,
            "seed": self.shuffle.seed,
            "lanes": list(self.shuffle.lanes),
            "windows": list(self.shuffle.windows),
            "data": json.dumps(sources, separators=(",", ":")),
        }

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "State":
        try:
            if saved["version"] > VERSION:
                problem = f"The state has version {saved['version']}, from a later release."
                raise StateError(problem, "Upgrade streamdata.")
            return cls._parse(saved)
        except KeyError as error:
            problem = f"it lacks {error}"
        except (TypeError, ValueError) as error:
            problem = str(error)
        raise StateError(f"This is not a loader's state: {problem}.", "Pass what state_dict() returned.")

    @classmethod
    def _parse(cls, saved: Mapping[str, Any]) -> "State":
        listed = json.loads(saved["data"])
        sorting = None
        if listed and "sorting" in listed[-1]:
            by, stretches = listed.pop()["sorting"]
            sorting = Sorting(str(by), tuple(Stretch(int(start), int(size)) for start, size in stretches))
        data = [source for source in listed if "drawn" not in source]
        retired = tuple(Bookmark(**source) for source in listed if "drawn" in source)
        shuffle = Shuffle(
            kind=saved["order"],
            seed=int(saved["seed"]),
            lanes=tuple(map(int, saved["lanes"])),
            windows=tuple(map(int, saved["windows"])),
            streams=tuple(int(source["stream"]) for source in data if "stream" in source),
            offsets=tuple(int(source["offset"]) for source in data if "stream" in source),
        )
        state = cls(Point(int(saved["epoch"]), int(saved["samples_delivered"]), sorting), shuffle, data, retired)
        if state.point.epoch < 0 or not 0 <= state.point.samples_delivered <= state.length:
            raise ValueError(f"{state.point} is outside the run")
        if not len(shuffle.lanes) == len(shuffle.windows) == len(data) or min(shuffle.lanes) < 1:
            raise ValueError("its lanes do not fit its data")
        if sorting and not _is_in_order(sorting, state.point.samples_delivered):
            raise ValueError("its sorting does not fit its position")
        if shuffle.kind not in _ORDERS:
            raise ValueError(f"there is no order {shuffle.kind!r}")
        return state


def _is_in_order(sorting: Sorting, delivered: int) -> bool:
    places = [0, *(stretch.start for stretch in sorting.stretches), delivered]
    has_steps = all(stretch.global_batch > 0 for stretch in sorting.stretches)
    return bool(sorting.stretches) and has_steps and places == sorted(places)
