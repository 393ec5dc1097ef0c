"""`Schedule`: the pure function from a step to what its batch is made of. A new batching rule is one subclass."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from streamdata.datasets.blend import Blend
from streamdata.order.cycles import Layout
from streamdata.order.hashing import Ints
from streamdata.order.plan import Plan
from streamdata.order.settings import Shuffle
from streamdata.order.stand_ins import Candidates, candidates_for
from streamdata.order.steps import Steps


@dataclass(frozen=True)
class BatchSpec:
    """All that decides a batch, or some rows of one. The random numbers follow from seed, epoch and position."""

    seed: int
    epoch: int
    positions: Ints
    samples: Ints
    by_range: bool  # Whether remote samples are fetched by themselves, and not with their shards.

    def __len__(self) -> int:
        return len(self.samples)

    def rows(self, rows: Any) -> "BatchSpec":
        return replace(self, positions=self.positions[rows], samples=self.samples[rows])


@dataclass(frozen=True)
class Pass:
    """Which pass of which rank. With the dataset, this is all that a schedule is made from."""

    shuffle: Shuffle
    epoch: int
    steps: Steps
    rank: int

    def schedule(self, blend: Blend) -> "Schedule":
        return Schedule(blend, self)

    def after(self, epochs: int) -> "Pass":
        return replace(self, epoch=self.epoch + epochs, steps=replace(self.steps, start=0))


class Schedule:
    """One rank's steps, from where a pass starts to the end of its epoch. It reads no bytes."""

    def __init__(self, blend: Blend, settings: Pass) -> None:
        self.blend = blend
        self.settings = settings
        self.steps = settings.steps
        self.plan = plan_epoch(blend, settings.shuffle, settings.epoch)
        self.by_range = settings.shuffle.kind == "sequential"

    def __len__(self) -> int:
        return len(self.steps)

    def positions(self, step: int) -> Ints:
        """This rank's."""
        rank = self.settings.rank
        return self.plan.positions(self.steps, step, range(rank, rank + 1))

    def global_positions(self, step: int) -> Ints:
        span = self.steps.positions(step)
        return np.arange(span.start, span.stop)

    def spec(self, step: int) -> BatchSpec:
        positions = self.positions(step)
        samples = self.plan.samples(positions)
        return BatchSpec(self.settings.shuffle.seed, self.settings.epoch, positions, samples, self.by_range)

    def delivered_after(self, step: int) -> int:
        """For the state: how many positions of the epoch are done with, over all ranks."""
        if step + 1 == len(self):
            return self.steps.length
        return self.steps.positions(step).stop

    def stand_ins(self, step: int, positions: Ints) -> list[Candidates]:
        """They depend only on the position and the global batch, so not on the layout of ranks."""
        taken = set(self.plan.samples(self.global_positions(step)).tolist())
        return candidates_for(self.plan, positions, taken, self.blend.is_skipped)


class StepSequence:
    """A schedule's steps and, if it is endless, those of all later epochs. They are numbered through as *turns*."""

    def __init__(self, first: Schedule, *, is_endless: bool) -> None:
        self.first = first
        self._is_endless = is_endless
        self._later: dict[int, Schedule] = {}
        self._steps_in_epoch = len(first.settings.after(1).steps)

    def __contains__(self, turn: int) -> bool:
        return turn < len(self.first) or (self._is_endless and self._steps_in_epoch > 0)

    def __getitem__(self, turn: int) -> tuple[Schedule, int]:
        """A turn's schedule, and its step there."""
        if turn < len(self.first):
            return self.first, turn
        whole_epochs, step = divmod(turn - len(self.first), self._steps_in_epoch)
        schedule = self._later.get(whole_epochs)
        if schedule is None:
            schedule = self.first.settings.after(whole_epochs + 1).schedule(self.first.blend)
            neighbours = {number: other for number, other in self._later.items() if abs(number - whole_epochs) < 3}
            self._later = neighbours | {whole_epochs: schedule}  # A new dict, since other threads read it.
        return schedule, step


@dataclass
class Delivery:
    """What a pass gave this rank: the schedule, and where bad samples made it differ."""

    schedule: Schedule
    changes: dict[int, int | None] = field(default_factory=dict)  # By position: the stand-in, or None.
    is_full: bool = False

    def places(self) -> Ints:
        """For each sample in the order delivered, a number that sorts it into dataset order."""
        schedule = self.schedule
        by_step = [schedule.positions(step) for step in range(len(schedule))]
        positions = np.concatenate([np.empty(0, np.int64), *by_step])
        is_shuffled = schedule.settings.shuffle.kind != "sequential"
        places = schedule.plan.samples(positions) if is_shuffled else positions.copy()
        for row in np.flatnonzero(np.isin(positions, list(self.changes))).tolist():
            stand_in = self.changes[int(positions[row])]
            if stand_in is None:
                places[row] = -1
            elif is_shuffled:
                places[row] = stand_in
        return places[places >= 0]


def plan_epoch(blend: Blend, shuffle: Shuffle, epoch: int) -> Plan:
    if shuffle.kind == "quasi_random":
        layouts = [source.layout() for source in blend.sources]
    else:
        layouts = [Layout(np.array([size])) for size in blend.sizes]
    return Plan(layouts, blend.quotas, shuffle, epoch)
