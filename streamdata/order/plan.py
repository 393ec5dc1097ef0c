"""The pure function from an epoch's positions to samples."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, chain, count, pairwise
from math import gcd

import numpy as np

from streamdata.order.cycles import Cycle, Layout, PartitionCycle, QuasiRandomCycle, SequentialCycle
from streamdata.order.hashing import Ints, Purpose, hash_words
from streamdata.order.mixing import interleave
from streamdata.order.permutation import permute
from streamdata.order.settings import Shuffle
from streamdata.order.steps import Steps


class Plan:
    """One epoch over some sources, whose samples are numbered through, source after source.

    Each source gets `quota` draws an epoch, and its cycles run on across epochs. A plain dataset is
    one source whose quota is its size.
    """

    def __init__(self, layouts: Sequence[Layout], quotas: Sequence[int], shuffle: Shuffle, epoch: int) -> None:
        self._layouts, self.quotas, self.shuffle, self.epoch = layouts, quotas, shuffle, epoch
        self._sizes = [int(layout.counts.sum()) for layout in layouts]
        self._firsts = [0, *accumulate(self._sizes)]
        self._cycles: dict[tuple[int, int], Cycle] = {}

    def positions(self, steps: Steps, step: int, ranks: range) -> Ints:
        """What some ranks load at a step. The step is sorted by lane, so ranks keep to their lanes."""
        span, share = steps.positions(step), steps.share(step, ranks)
        most = max(self.shuffle.lanes)
        if most == 1:
            return np.arange(span.start + share.start, span.start + share.stop)
        positions = np.arange(span.start, span.stop)
        places = np.empty(len(positions), np.min_scalar_type(most))
        for source, where, draws in interleave(positions, self.quotas):
            lanes = self.shuffle.lanes[source]
            depth, lane = np.divmod(self._count_on(source, draws)[1], lanes)
            # A source with few lanes spreads each over several places, to reach all ranks.
            places[where] = lane * most // lanes + depth % (most // lanes)
        return positions[np.argsort(places, kind="stable")[share]]

    def samples(self, positions: Ints) -> Ints:
        samples = np.empty_like(positions)
        for source, cycle, where, draws in self._draws(positions):
            samples[where] = self._firsts[source] + cycle.samples(draws)
        return samples

    def blocks_in_play(self, positions: Ints) -> set[tuple[int, int]]:
        """The (source, block) pairs under these positions' windows, in quasi-random order."""
        return {
            (source, block)
            for source, cycle, _, draws in self._draws(positions)
            if isinstance(cycle, QuasiRandomCycle)
            for block in cycle.blocks_in_play(draws).tolist()
        }

    def substitutes(self, position: int, taken: set[int], usable: Callable[[Ints], Ints]) -> Iterator[int]:
        """The samples of the position's source that `usable` keeps, best stand-in first.

        Its own window comes first and then those after it; within each, samples in `taken` come last.
        The positions of a window walk one permutation from different places, so their choices seldom meet.
        """
        [(source, cycle, _, draws)] = self._draws(np.array([position]))
        own, start, stop = (int(slots[0]) for slots in cycle.windows(draws))
        length, key = stop - start, hash_words(Purpose.REPLACE, cycle.key, self.epoch, start)
        stride = max(length, self.shuffle.windows[source])
        for first, last in pairwise(chain([0], range(length, cycle.size, stride), [cycle.size])):
            put_off, done, size = [], 0, last - first
            leap = _golden_leap(size)
            while done < size:
                turns = range(done, done := min(8 * done + 16, size))  # The first usually serves.
                places = np.array([(own - start + turn * leap) % size for turn in turns])
                slots = (start + first + permute(places, size, key)) % cycle.size
                for sample in usable(self._firsts[source] + cycle.at(slots)).tolist():
                    if sample in taken:
                        put_off.append(sample)
                    else:
                        yield sample
            yield from put_off

    def _count_on(self, source: int, draws: Ints) -> tuple[Ints, Ints]:
        """The cycle that each of this epoch's draws falls in, and its number there."""
        # Dataset order is the same in every epoch.
        earlier = 0 if self.shuffle.kind == "sequential" else self.epoch * self.quotas[source]
        return np.divmod(draws + earlier, self._sizes[source])

    def _draws(self, positions: Ints) -> Iterator[tuple[int, Cycle, Ints, Ints]]:
        for source, where, draws in interleave(positions, self.quotas):
            numbers, draws = self._count_on(source, draws)
            for number in np.unique(numbers).tolist():
                within = numbers == number
                yield source, self._cycle(source, number), where[within], draws[within]

    def _cycle(self, source: int, number: int) -> Cycle:
        if (cycle := self._cycles.get((source, number))) is None:
            if len(self._cycles) > 4 * len(self._sizes):  # A small source may repeat very often.
                self._cycles = {}
            cycle = self._cycles[source, number] = self._new_cycle(source, number)
        return cycle

    def _new_cycle(self, source: int, number: int) -> Cycle:
        shuffle, size = self.shuffle, self._sizes[source]
        key = hash_words(Purpose.SHUFFLE, shuffle.seed, source, number)
        lanes = shuffle.lanes[source]
        match shuffle.kind:
            case "sequential":
                return SequentialCycle(size, key)
            case "partition":
                return PartitionCycle(size, key, lanes, hash_words(Purpose.PARTITION, shuffle.seed))
            case "quasi_random":
                return QuasiRandomCycle(self._layouts[source], key, lanes, shuffle.windows[source])
        return Cycle(size, key)


def _golden_leap(size: int) -> int:
    """A step around a ring that visits every place, and stays as far as it can from those visited."""
    return next(leap for leap in count(size * 610 // 987) if gcd(leap, size) == 1)
