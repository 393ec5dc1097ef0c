"""An order in which each step's samples are alike in some measure, such as their aspect ratio.

It only rearranges an epoch's positions, so every sample still comes once. Take a *chunk* of about 64 steps, with
a row for each step, in the order of lanes. Cut its columns into *strips* that lie within a lane, sort each strip,
and deal it out again, row by row. With three steps, a global batch of four, two lanes and these measures:

    lane 0   lane 1         lane 0   lane 1
     5  1     2  9           1  2     1  2
     8  2     7  1    ->     4  5     3  6      and then the rows are shuffled.
     4  9     3  6           8  9     7  9

A rank keeps its columns, and so its lanes, and needs to sort only the strips that it has a part in.

A *place* counts through the epoch in the order delivered: place `start + step * G + column`. A state says how many
places are done with. If the global batch changes within a chunk, the positions that are left of it are *carried*
over, and are the first of the new chunks. Saved states rely on all of this.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamdata.order.hashing import Ints, Purpose, hash_words
from streamdata.order.permutation import shuffled
from streamdata.order.plan import Plan

CHUNK_STEPS = 64  # At least, and fewer than twice as many, unless the epoch is shorter.
_WIDEST_STRIP = 32

Measure = Callable[[Ints], NDArray[np.float64]]  # Of samples.


class Stretch(NamedTuple):
    """From this place on, the epoch was cut into steps of this size."""

    start: int
    global_batch: int


class Chunks:
    """The last of an epoch's stretches, cut into chunks of full steps. The *tail* is what fills no step."""

    def __init__(self, stretches: Sequence[Stretch], length: int) -> None:
        self.start, self.global_batch = stretches[-1]
        self.length = length
        self.full_steps = (length - self.start) // self.global_batch
        self.tail_start = self.start + self.full_steps * self.global_batch
        self._count = max(1, self.full_steps // CHUNK_STEPS)
        self.carry_end = self.start
        if len(stretches) > 1:
            self.carry_end = Chunks(stretches[:-1], length).frontier(self.start)

    def around(self, place: int) -> range:
        """The steps of the chunk that a place before the tail is in."""
        step = (place - self.start) // self.global_batch
        number = ((step + 1) * self._count - 1) // self.full_steps
        return range(number * self.full_steps // self._count, (number + 1) * self.full_steps // self._count)

    def first_place(self, step: int) -> int:
        return self.start + step * self.global_batch

    def end_of_begun_chunk(self, delivered: int) -> int:
        """`delivered` itself, if that lies between two chunks."""
        if delivered >= self.tail_start:
            return delivered
        steps = self.around(delivered)
        if delivered == self.first_place(steps.start):
            return delivered
        return self.first_place(steps.stop)

    def frontier(self, delivered: int) -> int:
        """No position from this one on has been delivered."""
        return max(self.end_of_begun_chunk(delivered), self.carry_end)


class SortedChunk(NamedTuple):
    """Some columns of a chunk, with a row for each step."""

    columns: Ints
    positions: Ints
    measures: NDArray[np.float64]
    ranks: Ints  # Of each row: 0 has the least measures.

    def find(self, columns: Ints) -> Ints:
        return np.searchsorted(self.columns, columns)


class SortedSteps:
    def __init__(self, plan: Plan, stretches: Sequence[Stretch], measure: Measure) -> None:
        self.chunks = Chunks(stretches, sum(plan.quotas))
        self._plan = plan
        self._stretches = stretches
        self._measure = measure
        self._carried: Ints | None = None

        global_batch = self.chunks.global_batch
        lanes = max(plan.shuffle.lanes)
        strips = min(lanes * -(-global_batch // (lanes * _WIDEST_STRIP)), global_batch)
        self.strip_edges = np.arange(strips + 1) * global_batch // strips

    def strips_of(self, columns: Ints) -> Ints:
        return np.searchsorted(self.strip_edges, columns, side="right") - 1

    def columns_of(self, strips: Ints) -> Ints:
        ranges = [np.arange(self.strip_edges[strip], self.strip_edges[strip + 1]) for strip in strips.tolist()]
        return np.concatenate([np.empty(0, np.int64), *ranges])

    def unsorted(self, steps: range, columns: Ints) -> Ints:
        """The positions that some steps would have in plain order, a row for each."""
        rows = []
        for step in steps:
            first = self.chunks.first_place(step)
            if max(self._plan.shuffle.lanes) == 1 and first >= self.chunks.carry_end:
                rows.append(first + columns)  # The same, at a cost that does not grow with the global batch.
            else:
                rows.append(self._plan.by_lane(self._positions(first, first + self.chunks.global_batch), columns))
        return np.stack(rows)

    def sort(self, steps: range, strips: Ints) -> SortedChunk:
        """`steps` is a whole chunk, and `strips` ascend."""
        columns = self.columns_of(strips)
        positions = self.unsorted(steps, columns)
        measures = self._measure(self._plan.samples(positions.ravel())).reshape(positions.shape)
        first = 0
        for width in np.diff(self.strip_edges)[strips].tolist():
            strip = np.s_[:, first : first + width]
            order = np.argsort(measures[strip], axis=None, kind="stable")
            positions[strip] = positions[strip].ravel()[order].reshape(-1, width)
            measures[strip] = measures[strip].ravel()[order].reshape(-1, width)
            first += width
        ranks = self._order_of_rows(steps)
        return SortedChunk(columns, positions[ranks], measures[ranks], ranks)

    def tail(self) -> Ints:
        """Its positions. They are not sorted, so no sample is left out for its measure."""
        return self._plan.by_lane(self._positions(self.chunks.tail_start, self.chunks.length))

    def left_over(self, delivered: int) -> Ints:
        """The positions before the frontier that have not been delivered."""
        chunks = self.chunks
        end = chunks.end_of_begun_chunk(delivered)
        left = [self._positions(end, chunks.frontier(delivered))]
        if end > delivered:
            steps = chunks.around(delivered)
            whole = self.sort(steps, np.arange(len(self.strip_edges) - 1))
            left.append(whole.positions.ravel()[delivered - chunks.first_place(steps.start) :])
        return np.sort(np.concatenate(left))

    def _positions(self, start: int, stop: int) -> Ints:
        """Those at some places, before any sorting."""
        positions = np.arange(start, stop)
        chunks = self.chunks
        if start < chunks.carry_end:
            if self._carried is None:
                earlier = SortedSteps(self._plan, self._stretches[:-1], self._measure)
                self._carried = earlier.left_over(chunks.start)
            carried = self._carried[start - chunks.start : stop - chunks.start]
            positions[: len(carried)] = carried
        return positions

    def _order_of_rows(self, steps: range) -> Ints:
        chunks = self.chunks
        shuffle = self._plan.shuffle
        ranks = np.arange(len(steps))
        if shuffle.kind != "sequential":
            key = hash_words(Purpose.SORTED_STEPS, shuffle.seed, self._plan.epoch, chunks.first_place(steps.start))
            ranks = shuffled(len(steps), key)
        if steps.stop == chunks.full_steps and chunks.tail_start < chunks.length:
            # The tail is spread over the last two steps, which must therefore be alike. The middle row suits it best.
            middle = len(steps) // 2
            ranks = np.append(ranks[ranks != middle], middle)
        return ranks
