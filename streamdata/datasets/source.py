"""Shards laid end to end, or a selection of their samples."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from streamdata.errors import SampleError
from streamdata.order.cycles import Layout
from streamdata.order.hashing import Ints
from streamdata.shards.ffcv_shard import FfcvShard
from streamdata.shards.shard import Shard
from streamdata.shards.skipped_shard import SkippedShard
from streamdata.storage.spans import Span, read_spans

_SHARDS_TO_WEIGH = 3

# A sample's key, and the values of the fields asked for or why it has none.
Record = tuple[str, list[Any] | SampleError]


class Source:
    def __init__(self, shards: Sequence[Shard], selection: Ints | None = None, unsearched: Sequence[int] = ()) -> None:
        """`unsearched` are the skipped shards in which the keep-list that made `selection` could not look."""
        self.shards, self.selection, self.unsearched = list(shards), selection, unsearched
        self.counts = np.array([shard.count for shard in shards], np.int64)
        self.is_skipped = np.array([isinstance(shard, SkippedShard) for shard in shards], bool)
        self.starts = np.concatenate([[0], np.cumsum(self.counts)])

    def __len__(self) -> int:
        return int(self.starts[-1]) if self.selection is None else len(self.selection)

    def select(self, indices: Ints) -> "Source":
        return Source(self.shards, indices if self.selection is None else self.selection[indices])

    def find(self, indices: Ints) -> tuple[Ints, Ints]:
        """The number of each sample's shard, and its row there."""
        stored = indices if self.selection is None else self.selection[indices]
        numbers = np.searchsorted(self.starts, stored, side="right") - 1
        return numbers, stored - self.starts[numbers]

    def rows(self, indices: Ints) -> list[tuple[Shard, int]]:
        numbers, rows = self.find(indices)
        return [(self.shards[number], row) for number, row in zip(numbers.tolist(), rows.tolist())]

    @cached_property
    def skipped(self) -> dict[int, SkippedShard]:
        """By their numbers."""
        return {at: shard for at, shard in enumerate(self.shards) if isinstance(shard, SkippedShard)}

    @cached_property
    def layout(self) -> Layout:
        """The blocks that quasi-random order shuffles: tar shards, and the pages of FFCV files."""
        inner = [shard.layout() for shard in self.shards]
        counts, stored_order = self.counts, None
        if any(inner):
            inner_layouts = [layout or Layout(counts[[at]], np.arange(counts[at])) for at, layout in enumerate(inner)]
            counts = np.concatenate([layout.counts for layout in inner_layouts])
            stored_order = np.concatenate(
                [start + layout.arrangement for start, layout in zip(self.starts, inner_layouts)]
            )
        if self.selection is None:
            return Layout(counts, stored_order)
        places = self.selection if stored_order is None else np.argsort(stored_order)[self.selection]
        arrangement = None if np.all(places[:-1] <= places[1:]) else np.argsort(places, kind="stable")
        ends = np.searchsorted(places if arrangement is None else places[arrangement], np.cumsum(counts))
        return Layout(np.diff(ends, prepend=0), arrangement)

    @cached_property
    def uses_cache(self) -> bool:
        return any(shard.file.uses_cache for shard in self.shards)

    @cached_property
    def bytes_per_sample(self) -> float:
        """An estimate from a few shards, the same on every rank. 0 if their sizes are unknown."""
        filled = np.flatnonzero((self.counts > 0) & ~self.is_skipped)
        some = [self.shards[at] for at in filled[:: max(1, -(-len(filled) // _SHARDS_TO_WEIGH))]]
        weighed = [(size, shard.count) for shard in some if (size := shard.size)]
        return sum(size for size, _ in weighed) / max(1, sum(count for _, count in weighed))


def concatenate(sources: Sequence[Source]) -> Source:
    shards = [shard for source in sources for shard in source.shards]
    if all(source.selection is None for source in sources):
        return Source(shards)
    selections, start = [], 0
    for source in sources:
        selections.append(start + (np.arange(len(source)) if source.selection is None else source.selection))
        start += source.starts[-1]
    return Source(shards, np.concatenate(selections))


def read_rows(rows: Sequence[tuple[Shard, int]], fields: tuple[str, ...], *, by_range: bool) -> list[Record]:
    """Reads some samples. With `by_range`, remote shards are not downloaded whole if that can be helped."""
    located: list[tuple[str, Any, slice]] = []
    spans: list[Span] = []
    for shard, row in rows:
        try:
            key, own_spans, recipe = shard.locate(row, fields)
        except SampleError as error:
            key, own_spans, recipe = shard.key(row), [], error.with_traceback(None)
        located.append((key, recipe, slice(len(spans), len(spans) + len(own_spans))))
        spans += own_spans

    shards = {id(shard): shard for shard, _ in rows}.values()
    ranged = {shard.file for shard in shards if by_range and shard.has_offsets and shard.file.folder.is_remote}
    blobs = read_spans(spans, by_range=ranged)
    for shard in shards:
        if isinstance(shard, FfcvShard):
            shard.check_unchanged()

    records: list[Record] = []
    for (shard, _), (key, values, own) in zip(rows, located):
        if not isinstance(values, SampleError):
            try:
                values = shard.unpack(key, blobs[own], values)
            except SampleError as error:
                values = error.with_traceback(None)
        records.append((key, values))
    return records
