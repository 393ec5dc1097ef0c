"""Which samples may take the place of a bad one, best first. Saved states rely on these sequences.

*Near* candidates are those of the position's own window, and then of each stretch of slots after it.
Within each, samples of the global batch come last. The positions of a window walk one permutation from
different places, so their choices seldom meet.

*Far* candidates are for a window that is bad all through. They are drawn from further and further on.
"""

from collections.abc import Callable, Iterator
from itertools import chain, count, pairwise
from math import gcd
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamdata.order.hashing import Ints, Purpose, hash_words, uniform
from streamdata.order.permutation import permute
from streamdata.order.plan import Draws, Plan

IsSkipped = Callable[[Ints], NDArray[np.bool_]]

_FAR_CANDIDATES = 1000
_TRIES_AT_EACH_REACH = 4
_FIRST_TURNS = 4  # The first candidate usually serves.
_MOST_TURNS = 512
_LONGEST_CHECKED_STRETCH = 1 << 22
_SKIPPED = -1


class Candidates(NamedTuple):
    near: Iterator[int]
    far: Iterator[int]


def candidates_for(plan: Plan, positions: Ints, taken: set[int], is_skipped: IsSkipped) -> list[Candidates]:
    """For each position, samples of its own source that are not skipped. `taken` is the global batch."""
    found = {}
    for draws in plan.draws(positions):
        slots, starts, stops = draws.cycle.windows(draws.numbers)
        for start in np.unique(starts).tolist():
            within = starts == start
            window = _Window(plan, draws, range(start, int(stops[within][0])), slots[within], is_skipped)
            for walker, place in enumerate(draws.where[within].tolist()):
                found[place] = Candidates(window.near(walker, taken), window.far(walker, taken))
    return [found[place] for place in range(len(positions))]


class _Window:
    """The bad positions of one window, called *walkers*. Their candidates are worked out together, on demand."""

    def __init__(self, plan: Plan, draws: Draws, slots: range, own_slots: Ints, is_skipped: IsSkipped) -> None:
        self._cycle = draws.cycle
        self._first_sample = draws.first_sample
        self._slots = slots
        self._offsets = own_slots - slots.start
        self._is_skipped = is_skipped
        self._key = hash_words(Purpose.REPLACE, draws.cycle.key, plan.epoch, slots.start)
        self._stride = max(len(slots), plan.shuffle.windows[draws.source])
        self._is_lost: dict[range, bool] = {}
        self._walked: dict[tuple[range, range], Ints] = {}

    def near(self, walker: int, taken: set[int]) -> Iterator[int]:
        for stretch in self._stretches():
            if self._is_all_skipped(stretch):
                continue
            put_off = []
            for turns in _growing_runs(len(stretch)):
                for sample in self._walk(stretch, turns)[walker].tolist():
                    if sample in taken and sample != _SKIPPED:
                        put_off.append(sample)
                    elif sample != _SKIPPED:
                        yield sample
            yield from put_off

    def far(self, walker: int, taken: set[int]) -> Iterator[int]:
        doublings = np.arange(_FAR_CANDIDATES) // _TRIES_AT_EACH_REACH
        reach = np.minimum(len(self._slots) * 2.0**doublings, self._cycle.size)
        [shares] = uniform(hash_words(self._key, self._offsets[[walker]]), _FAR_CANDIDATES)
        distances = len(self._slots) + (shares * reach).astype(np.int64)
        samples = self._samples_at(distances)
        yield from sorted(samples[samples != _SKIPPED].tolist(), key=taken.__contains__)

    def _stretches(self) -> Iterator[range]:
        """As distances from the start of the window: itself first, and then once around the cycle."""
        size = self._cycle.size
        edges = chain([0], range(len(self._slots), size, self._stride), [size])
        for start, stop in pairwise(edges):
            yield range(start, stop)

    def _is_all_skipped(self, stretch: range) -> bool:
        if stretch not in self._is_lost:
            ends = self._samples_at(np.array([stretch[0], stretch[-1]]))
            is_lost = len(stretch) <= _LONGEST_CHECKED_STRETCH and bool(np.all(ends == _SKIPPED))
            if is_lost:
                is_lost = bool(np.all(self._samples_at(np.arange(stretch.start, stretch.stop)) == _SKIPPED))
            self._is_lost[stretch] = is_lost
        return self._is_lost[stretch]

    def _walk(self, stretch: range, turns: range) -> Ints:
        """A row for each walker, with the samples that it meets in these turns."""
        if (stretch, turns) not in self._walked:
            size = len(stretch)
            leaps = np.arange(turns.start, turns.stop) * _golden_leap(size)
            places = (self._offsets[:, None] + leaps) % size
            distances = stretch.start + permute(places.ravel(), size, self._key)
            self._walked[stretch, turns] = self._samples_at(distances).reshape(places.shape)
        return self._walked[stretch, turns]

    def _samples_at(self, distances: Ints) -> Ints:
        slots = (self._slots.start + distances) % self._cycle.size
        samples = self._first_sample + self._cycle.samples_in(slots)
        return np.where(self._is_skipped(samples), _SKIPPED, samples)


def _growing_runs(size: int) -> Iterator[range]:
    done = 0
    length = _FIRST_TURNS
    while done < size:
        yield range(done, min(done + length, size))
        done += length
        length = min(4 * length, _MOST_TURNS)


def _golden_leap(size: int) -> int:
    """A step around a ring that visits every place, and stays as far as it can from those visited."""
    return next(leap for leap in count(size * 610 // 987) if gcd(leap, size) == 1)
