"""One turn through every sample of a source, in each kind of order.

Draw `d` of a cycle belongs to lane `d % lanes`. The lanes lie end to end as a run of *slots*, the run
is cut into *windows*, and a draw's slot is shuffled within its window.
"""

from dataclasses import dataclass

import numpy as np

from streamdata.order.hashing import Ints, hash_words
from streamdata.order.permutation import permute, shuffled


@dataclass(frozen=True)
class Layout:
    """How a source's samples lie in storage: in blocks that are cheap to read together."""

    counts: Ints
    arrangement: Ints | None = None  # The samples in storage order, if that is not their own.


class Cycle:
    """Random order: each lane is one window, and slots are samples."""

    def __init__(self, size: int, key: int, lanes: int = 1) -> None:
        self.size, self.key, self.lanes = size, key, lanes

    def samples(self, draws: Ints) -> Ints:
        slots, starts, stops = self.windows(draws)
        return self.at(starts + permute(slots - starts, stops - starts, hash_words(self.key, starts)))

    def windows(self, draws: Ints) -> tuple[Ints, Ints, Ints]:
        """Each draw's slot before shuffling, and where the window around it starts and stops."""
        depth, lane = np.divmod(draws, self.lanes)
        length, longer = divmod(self.size, self.lanes)
        starts = lane * length + np.minimum(lane, longer)
        return starts + depth, starts, starts + length + (lane < longer)

    def at(self, slots: Ints) -> Ints:
        """The sample in each slot."""
        return slots


class SequentialCycle(Cycle):
    def samples(self, draws: Ints) -> Ints:
        return draws


class PartitionCycle(Cycle):
    """A lane for each rank, over a permutation that is the same in every epoch."""

    def __init__(self, size: int, key: int, ranks: int, lasting_key: int) -> None:
        super().__init__(size, key, ranks)
        self._lasting_key = lasting_key

    def at(self, slots: Ints) -> Ints:
        return permute(slots, self.size, self._lasting_key)


class QuasiRandomCycle(Cycle):
    """Lanes over the shuffled blocks.

    Windows end where blocks do, so that no block is needed for two windows' time. Lanes start
    anywhere within a block, which staggers the moments at which they move on to new ones.
    """

    def __init__(self, layout: Layout, key: int, lanes: int, window: int) -> None:
        size = int(layout.counts.sum())
        super().__init__(size, key, lanes)
        self._window = window
        self._arrangement = layout.arrangement
        filled = np.flatnonzero(layout.counts)
        self._blocks = filled[shuffled(len(filled), key)]
        self._edges = np.concatenate([[0], np.cumsum(layout.counts[self._blocks])])
        self._stored_at = (np.cumsum(layout.counts) - layout.counts)[self._blocks]
        blocks_in_window = max(1, round(window * len(filled) / size))
        self._group_edges = np.append(self._edges[:-1:blocks_in_window], size)

    def windows(self, draws: Ints) -> tuple[Ints, Ints, Ints]:
        slots, lane_starts, lane_stops = super().windows(draws)
        group = np.searchsorted(self._group_edges, slots, side="right") - 1
        starts = np.maximum(self._group_edges[group], lane_starts)
        stops = np.minimum(self._group_edges[group + 1], lane_stops)
        # A block much longer than the window is cut into equal pieces.
        pieces = np.maximum(1, (stops - starts + self._window // 2) // self._window)
        length = -((starts - stops) // pieces)
        starts += (slots - starts) // length * length
        return slots, starts, np.minimum(starts + length, stops)

    def at(self, slots: Ints) -> Ints:
        turn = np.searchsorted(self._edges, slots, side="right") - 1
        stored = self._stored_at[turn] + slots - self._edges[turn]
        return stored if self._arrangement is None else self._arrangement[stored]

    def blocks_in_play(self, draws: Ints) -> Ints:
        """The blocks under these draws' windows."""
        _, starts, stops = self.windows(draws)
        starts, once = np.unique(starts, return_index=True)
        spans = zip(np.searchsorted(self._edges, starts, side="right") - 1, np.searchsorted(self._edges, stops[once]))
        return np.unique(np.concatenate([self._blocks[first:last] for first, last in spans]))
