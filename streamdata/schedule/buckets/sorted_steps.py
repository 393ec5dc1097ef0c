"""An order in which each step's samples are alike in some measure, such as their aspect ratio.

It only rearranges an epoch's positions, so every sample still comes once. Take a *chunk* of about 64 steps, with
a row for each step, in the order of lanes. Cut its columns into *groups* that lie within a lane, sort each group,
and deal it out again, row by row. With three steps, a global batch of four, two lanes and these measures:

    lane 0   lane 1         lane 0   lane 1
     5  1     2  9           1  2     1  2
     8  2     7  1    ->     4  5     3  6      and then the rows are shuffled.
     4  9     3  6           8  9     7  9

A rank keeps its columns, and so its lanes, and needs to sort only the groups that it has a part in.

A *place* counts through the epoch in the order delivered: place `start + step * G + column`. A state says how many
places are done with. If the global batch changes within a chunk, the positions that are left of it are *carried*
over, and are the first of the new chunks. Saved states rely on all of this.
"""

import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamdata.order.hashing import Ints, Purpose, hash_words
from streamdata.order.permutation import shuffled
from streamdata.order.plan import Plan
from streamdata.order.reordering import Reordering

CHUNK_STEPS = 64  # At least, and fewer than twice as many, unless the epoch is shorter.
SHARED_COLUMNS = 128  # How many columns of a large global batch every rank sorts.
_LARGEST_BATCH_THAT_IS_ALL_SHARED = 512
_WIDEST_GROUP = 32
_CHUNKS_KEPT = 6

Measure = Callable[[Ints], NDArray[np.float64]]  # Of samples.


class Stretch(NamedTuple):
    """From this place on, the epoch was cut into steps of this size."""

    start: int
    global_batch: int
    carried: Reordering | None = None  # The positions left before it, if no earlier stretch can tell them.


class Chunks:
    """The last of an epoch's stretches, cut into chunks of full steps. The *tail* is what fills no step."""

    def __init__(self, stretches: Sequence[Stretch], length: int) -> None:
        self.start, self.global_batch, carried = stretches[-1]
        self.length = length
        self.full_steps = (length - self.start) // self.global_batch
        self.tail_start = self.start + self.full_steps * self.global_batch
        self._count = max(1, self.full_steps // CHUNK_STEPS)
        self.carry_end = self.start
        if carried:
            self.carry_end = carried.stop
        elif len(stretches) > 1:
            self.carry_end = Chunks(stretches[:-1], length).frontier(self.start)

    def around(self, place: int) -> range:
        """Returns the steps of the chunk that holds a place, which must lie before the tail."""
        step = (place - self.start) // self.global_batch
        number = ((step + 1) * self._count - 1) // self.full_steps
        return range(number * self.full_steps // self._count, (number + 1) * self.full_steps // self._count)

    def first_place(self, step: int) -> int:
        return self.start + step * self.global_batch

    def end_of_begun_chunk(self, delivered: int) -> int:
        """Returns the place where the current chunk ends, or `delivered` itself if that lies between two chunks."""
        if delivered >= self.tail_start:
            return delivered
        steps = self.around(delivered)
        if delivered == self.first_place(steps.start):
            return delivered
        return self.first_place(steps.stop)

    def frontier(self, delivered: int) -> int:
        """Returns the position from which on none has been delivered."""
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
    def __init__(self, plan: Plan, stretches: tuple[Stretch, ...], measure: Measure) -> None:
        self.chunks = Chunks(stretches, sum(plan.quotas))
        self.plan = plan
        self.stretches = stretches
        self._measure = measure
        carried = stretches[-1].carried
        self._carried = None if carried is None else carried.passed_over()
        self._sorted: dict[tuple[range, bytes], SortedChunk] = {}
        self._lock = threading.Lock()

        global_batch = self.chunks.global_batch
        lanes = max(plan.shuffle.lanes)
        groups = min(lanes * -(-global_batch // (lanes * _WIDEST_GROUP)), global_batch)
        self._group_edges = np.arange(groups + 1) * global_batch // groups
        self.all_groups = np.arange(groups)
        self.shared_groups = self.all_groups
        if global_batch > _LARGEST_BATCH_THAT_IS_ALL_SHARED:
            count = -(-SHARED_COLUMNS * groups // global_batch)
            self.shared_groups = np.arange(count) * groups // count

    def groups_of(self, columns: Ints) -> Ints:
        return np.searchsorted(self._group_edges, columns, side="right") - 1

    def columns_of(self, groups: Ints) -> Ints:
        ranges = [np.arange(self._group_edges[group], self._group_edges[group + 1]) for group in groups.tolist()]
        return np.concatenate([np.empty(0, np.int64), *ranges])

    def unsorted(self, steps: range, columns: Ints) -> Ints:
        """Returns the positions that some steps would have in plain order, a row for each."""
        rows = []
        for step in steps:
            first = self.chunks.first_place(step)
            if max(self.plan.shuffle.lanes) == 1 and first >= self.chunks.carry_end:
                rows.append(first + columns)  # The same, at a cost that does not grow with the global batch.
            else:
                rows.append(self.plan.by_lane(self._positions(first, first + self.chunks.global_batch), columns))
        return np.stack(rows)

    def is_sorted(self, steps: range, groups: Ints) -> bool:
        """Tells whether `sorted_chunk` has this answer ready, and so would need no measures."""
        return (steps, groups.tobytes()) in self._sorted

    def sorted_chunk(self, steps: range, groups: Ints) -> SortedChunk:
        """Returns some groups of a chunk, sorted. `steps` is the whole chunk, and `groups` ascend."""
        key = (steps, groups.tobytes())
        with self._lock:
            chunk = self._sorted.pop(key, None) or self._sort(steps, groups)
            self._sorted[key] = chunk
            if len(self._sorted) > _CHUNKS_KEPT:
                del self._sorted[next(iter(self._sorted))]
        return chunk

    def tail(self) -> Ints:
        """Returns the positions of the tail. They are not sorted, so no sample is left out for its measure."""
        return self.plan.by_lane(self._positions(self.chunks.tail_start, self.chunks.length))

    def left_over(self, delivered: int, groups: Ints) -> Ints:
        """Returns the positions before the frontier that have not been delivered. Of a chunk, only `groups` count."""
        chunks = self.chunks
        end = chunks.end_of_begun_chunk(delivered)
        left = [self._positions(end, chunks.frontier(delivered))]
        if end > delivered:
            steps = chunks.around(delivered)
            chunk = self.sorted_chunk(steps, groups)
            row_starts = np.array([chunks.first_place(step) for step in steps])
            left.append(chunk.positions[row_starts[:, None] + chunk.columns >= delivered])
        return np.sort(np.concatenate(left))

    def positions_in_play(self, delivered: int) -> Ints:
        """Returns all the positions whose measures decide which ones are left over."""
        chunks = self.chunks
        first = delivered
        end = chunks.end_of_begun_chunk(delivered)
        if end > delivered:
            first = chunks.first_place(chunks.around(delivered).start)
        positions = self._positions(first, end)
        if first < chunks.carry_end and len(self.stretches) > 1:
            return np.concatenate([positions, self._earlier().positions_in_play(chunks.start)])
        return positions

    def _sort(self, steps: range, groups: Ints) -> SortedChunk:
        columns = self.columns_of(groups)
        positions = self.unsorted(steps, columns)
        measures = self._measure(self.plan.samples(positions.ravel())).reshape(positions.shape)
        first = 0
        for width in np.diff(self._group_edges)[groups].tolist():
            group = np.s_[:, first : first + width]
            order = np.argsort(measures[group], axis=None, kind="stable")
            positions[group] = positions[group].ravel()[order].reshape(-1, width)
            measures[group] = measures[group].ravel()[order].reshape(-1, width)
            first += width
        ranks = self._order_of_rows(steps)
        return SortedChunk(columns, positions[ranks], measures[ranks], ranks)

    def _earlier(self) -> "SortedSteps":
        return SortedSteps(self.plan, self.stretches[:-1], self._measure)

    def _positions(self, start: int, stop: int) -> Ints:
        """Returns the positions at some places, before any sorting."""
        positions = np.arange(start, stop)
        chunks = self.chunks
        if start < chunks.carry_end:
            if self._carried is None:
                earlier = self._earlier()
                self._carried = earlier.left_over(chunks.start, earlier.all_groups)
            carried = self._carried[start - chunks.start : stop - chunks.start]
            positions[: len(carried)] = carried
        return positions

    def _order_of_rows(self, steps: range) -> Ints:
        chunks = self.chunks
        shuffle = self.plan.shuffle
        ranks = np.arange(len(steps))
        if shuffle.kind != "sequential":
            key = hash_words(Purpose.SORTED_STEPS, shuffle.seed, self.plan.epoch, chunks.first_place(steps.start))
            ranks = shuffled(len(steps), key)
        if steps.stop == chunks.full_steps and chunks.tail_start < chunks.length:
            # The tail is spread over the last two steps, which must therefore be alike. The middle row suits it best.
            middle = len(steps) // 2
            ranks = np.append(ranks[ranks != middle], middle)
        return ranks
