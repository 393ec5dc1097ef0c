"""Shards laid end to end, or a selection of their samples.

A sample has two numbers: its *index* in the source, and its *stored* number through all the shards' rows.
`selection` maps the first to the second.
"""

from collections.abc import Sequence
from itertools import groupby

import numpy as np

from streamdata.datasets.reading import Row, read_rows
from streamdata.errors import DataError, MissingFieldError
from streamdata.order.cycles import Layout
from streamdata.order.hashing import Ints
from streamdata.shards.bound import OWN_COLUMNS, BoundShard
from streamdata.shards.shard import Shard

_SHARDS_TO_WEIGH = 3
_SHARDS_TO_SEARCH = 8
_ROWS_TO_SEARCH = 256
_PROBES_IN_A_FOLDER = 4
_MOST_PROBES = 32
_SPARSE = 0.2  # The share of a remote shard up to which its samples are fetched by themselves.


class Source:
    def __init__(
        self, bound: Sequence[BoundShard], selection: Ints | None = None, unsearched: Sequence[int] = ()
    ) -> None:
        """`unsearched` are the skipped shards in which the keep-list that made `selection` could not look."""
        self.bound = list(bound)
        self.selection = selection
        self.unsearched = unsearched
        self.shards = [one.shard for one in bound]
        self.counts = np.array([shard.count for shard in self.shards], np.int64)
        self.starts = np.concatenate([[0], np.cumsum(self.counts)])
        self.is_skipped = np.array([shard.is_skipped for shard in self.shards], bool)
        self.uses_cache = any(shard.file.uses_cache for shard in self.shards)
        self._layout: Layout | None = None
        self._column_names: list[str] | None = None
        self._bytes_per_sample: float | None = None

    def __len__(self) -> int:
        return self.stored_samples if self.selection is None else len(self.selection)

    @property
    def stored_samples(self) -> int:
        return int(self.starts[-1])

    @property
    def skipped(self) -> dict[int, Shard]:
        """By their numbers."""
        return {number: self.shards[number] for number in np.flatnonzero(self.is_skipped).tolist()}

    def stored_numbers(self, indices: Ints) -> Ints:
        return indices if self.selection is None else self.selection[indices]

    def select(self, indices: Ints) -> "Source":
        return Source(self.bound, self.stored_numbers(indices))

    def find(self, indices: Ints) -> tuple[Ints, Ints]:
        """The number of each sample's shard, and its row there."""
        stored = self.stored_numbers(indices)
        numbers = np.searchsorted(self.starts, stored, side="right") - 1
        return numbers, stored - self.starts[numbers]

    def rows(self, indices: Ints) -> list[Row]:
        numbers, rows = self.find(indices)
        return [(self.bound[number], row) for number, row in zip(numbers.tolist(), rows.tolist())]

    def selected_in_each(self) -> Ints:
        """How many of each shard's samples are selected."""
        if self.selection is None:
            return self.counts
        in_order = self.selection if is_sorted(self.selection) else np.sort(self.selection)
        return np.diff(np.searchsorted(in_order, self.starts))

    def shards_in_use(self) -> Ints:
        """The numbers of those that have a selected sample, or may have had one before they were lost."""
        is_in_use = self.selected_in_each() > 0
        is_in_use[list(self.unsearched)] = True
        if self.selection is None:
            is_in_use |= self.is_skipped
        return np.flatnonzero(is_in_use)

    def sparse_shards(self) -> list[Shard]:
        """The remote ones of which so little is selected that byte ranges are cheaper than the whole."""
        if self.selection is None or not self.uses_cache:
            return []
        shards = [self.shards[number] for number in np.flatnonzero(self.selected_in_each() <= _SPARSE * self.counts)]
        return [shard for shard in shards if shard.file.folder.is_remote and shard.has_offsets]

    def probes(self) -> list[BoundShard]:
        """A few shards that stand for all: some of each local folder, and one of each remote folder."""
        readable = [self.bound[number] for number in self.shards_in_use() if not self.is_skipped[number]]
        readable = readable or [self.bound[number] for number in self._filled_shards()]
        probes = []
        for _, run in groupby(readable, lambda bound: bound.shard.file.folder):
            alike = list(run)
            most = 1 if alike[0].shard.file.folder.is_remote else _PROBES_IN_A_FOLDER
            probes += [alike[place] for place in _spread(len(alike), most)]
        return [probes[place] for place in _spread(len(probes), _MOST_PROBES)]

    def column_names(self) -> list[str]:
        if self._column_names is None:
            names = list(OWN_COLUMNS)
            for bound in self.probes():
                names += bound.shard.column_names()
            for bound in self.bound:
                names += bound.joined_names
            self._column_names = list(dict.fromkeys(names))
        return self._column_names

    def layout(self) -> Layout:
        """The blocks that quasi-random order shuffles: tar shards, and the pages of FFCV files."""
        if self._layout is None:
            self._layout = self._of_selection(self._stored_layout())
        return self._layout

    def bytes_per_sample(self) -> float:
        """An estimate from a few shards, the same on every rank. 0 if their sizes are unknown."""
        if self._bytes_per_sample is None:
            filled = self._filled_shards()
            stride = max(1, -(-len(filled) // _SHARDS_TO_WEIGH))
            weighed = [self.shards[number] for number in filled[::stride] if self.shards[number].size]
            samples = sum(shard.count for shard in weighed)
            self._bytes_per_sample = sum(shard.size or 0 for shard in weighed) / max(1, samples)
        return self._bytes_per_sample

    def require(self, sources: Sequence[str], lacking: BoundShard) -> None:
        """Tells what a few samples lack from what the data does not have, and raises for the latter.

        It looks in the shard where the sources were just missed, and then in a spread of others.
        """
        filled = self._filled_shards()
        others = [self.bound[filled[place]] for place in _spread(len(filled), _SHARDS_TO_SEARCH)]
        present: set[str] = set()
        for bound in [lacking, *others]:
            for row in _spread(bound.shard.count, _ROWS_TO_SEARCH):
                for source in sources:
                    [(_, values)] = read_rows([(bound, row)], (source,), by_range=True)
                    if not isinstance(values, MissingFieldError):
                        return
                present.update(bound.shard.entry(row).members, bound.joined_names)
        raise DataError(
            f"No sample of {lacking.shard.file.folder.show()} that was looked at has the field "
            f"{' or '.join(map(repr, sources))}. The fields present are: {', '.join(sorted(present))}.",
            "Ask for others with fields=, or tell open_dataset or the registry which member holds it.",
            command_remedy="Say in the registry which member holds it.",
        )

    def _filled_shards(self) -> list[int]:
        return np.flatnonzero((self.counts > 0) & ~self.is_skipped).tolist()

    def _stored_layout(self) -> Layout:
        inner = [shard.layout() for shard in self.shards]
        if not any(inner):
            return Layout(self.counts)
        counts = []
        arrangements = []
        for layout, start, count in zip(inner, self.starts, self.counts):
            layout = layout or Layout(np.array([count]))
            counts.append(layout.counts)
            arrangements.append(start + (np.arange(count) if layout.arrangement is None else layout.arrangement))
        arrangement = np.concatenate(arrangements)
        return Layout(np.concatenate(counts), None if is_sorted(arrangement) else arrangement)

    def _of_selection(self, stored: Layout) -> Layout:
        if self.selection is None:
            return stored
        places = self.selection  # Of each selected sample, in storage order.
        if stored.arrangement is not None:
            places = np.argsort(stored.arrangement)[places]
        arrangement = None
        if not is_sorted(places):
            arrangement = np.argsort(places, kind="stable")
            places = places[arrangement]
        ends = np.searchsorted(places, np.cumsum(stored.counts))
        return Layout(np.diff(ends, prepend=0), arrangement)


def concatenate(sources: Sequence[Source]) -> Source:
    bound = [one for source in sources for one in source.bound]
    if all(source.selection is None for source in sources):
        return Source(bound)
    selections = []
    start = 0
    for source in sources:
        selections.append(start + source.stored_numbers(np.arange(len(source))))
        start += source.stored_samples
    return Source(bound, np.concatenate(selections))


def is_sorted(numbers: Ints) -> bool:
    return bool(np.all(numbers[:-1] <= numbers[1:]))


def _spread(count: int, most: int) -> list[int]:
    return np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()
