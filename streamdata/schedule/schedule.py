"""`Schedule`: the pure function from a step to what its batch is made of. A new batching rule is one subclass."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from streamdata.datasets.blend import Blend
from streamdata.formats.sources import Source, name_of
from streamdata.imaging.buckets import AspectBuckets
from streamdata.imaging.transform import StepChoice
from streamdata.order.cycles import Layout
from streamdata.order.hashing import Ints, Purpose, hash_words
from streamdata.order.plan import Plan
from streamdata.order.settings import Shuffle
from streamdata.order.stand_ins import Candidates, candidates_for
from streamdata.order.steps import Steps
from streamdata.schedule.buckets.sorted_steps import Stretch
from streamdata.shards.shard import Shard


class Sorting(NamedTuple):
    """How the samples of an epoch so far were sorted into buckets, which decides which of them are done with."""

    by: str
    stretches: tuple[Stretch, ...]


class Point(NamedTuple):
    epoch: int
    samples_delivered: int  # Over all ranks. The epoch's length means that it is over.
    sorting: Sorting | None = None  # Only within an epoch of `AspectBuckets`.


@dataclass(frozen=True)
class BatchSpec:
    """All that decides a batch, or some rows of one. The random numbers follow from seed, epoch and position."""

    seed: int
    epoch: int
    positions: Ints
    samples: Ints
    by_range: bool  # Whether remote samples are fetched by themselves, and not with their shards.
    choice: StepChoice = StepChoice()  # noqa: RUF009

    def __len__(self) -> int:
        return len(self.samples)

    def rows(self, rows: Any) -> "BatchSpec":
        return replace(self, positions=self.positions[rows], samples=self.samples[rows])


@dataclass(frozen=True)
class Bucketing:
    """Which images a pass is sorted by, and the shapes that they can get."""

    buckets: AspectBuckets
    source: Source
    exif_orientation: bool

    @property
    def name(self) -> str:
        """Of all that the order depends on, for a state. The shapes are no part of that."""
        return f"{name_of(self.source)!r} with exif_orientation={self.exif_orientation}"


@dataclass(frozen=True)
class Pass:
    """Which pass of which rank. With the dataset, this is all that a schedule is made from."""

    shuffle: Shuffle
    epoch: int
    steps: Steps
    rank: int
    bucketing: Bucketing | None = None
    sorting: Sorting | None = None  # Of the steps before `steps.start`.

    def after(self, epochs: int) -> "Pass":
        return replace(self, epoch=self.epoch + epochs, steps=replace(self.steps, start=0), sorting=None)


class Schedule:
    """One rank's steps, from where a pass starts to the end of its epoch. It loads no sample."""

    reach = 0  # By how many steps it may move a sample from where the plan has it.
    sorting: Sorting | None = None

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

    def samples_in_plan(self, step: int) -> Ints:
        """This rank's, before any subclass moves them by up to its `reach`. It never waits for storage."""
        return self.plan.samples(Schedule.positions(self, step))

    def global_positions(self, step: int) -> Ints:
        span = self.steps.positions(step)
        return np.arange(span.start, span.stop)

    def spec(self, step: int) -> BatchSpec:
        positions = self.positions(step)
        samples = self.plan.samples(positions)
        seed = self.settings.shuffle.seed
        return BatchSpec(seed, self.settings.epoch, positions, samples, self.by_range, StepChoice(self._draw(step)))

    def shards_to_plan(self, step: int) -> list[Shard]:
        """Those that `spec` would fetch one by one, unless they are here already."""
        return []

    def point_after(self, step: int) -> Point:
        """For the state: how many positions of the epoch are done with, over all ranks."""
        if step + 1 == len(self):
            return Point(self.settings.epoch, self.steps.length)
        return Point(self.settings.epoch, self.steps.positions(step).stop, self.sorting)

    def stand_ins(self, step: int, positions: Ints) -> list[Candidates]:
        """They depend only on the position and the global batch, so not on the layout of ranks."""
        taken = set(self.plan.samples(self.global_positions(step)).tolist())
        return candidates_for(self.plan, positions, taken, self.blend.is_skipped)

    def _draw(self, step: int) -> float:
        """The tail has the draw of the step before it, since a short tail borrows from that."""
        steps = self.steps
        last_full_step = max(steps.length // steps.global_batch - 1, 0)
        number = min(steps.positions(step).start // steps.global_batch, last_full_step)
        return (hash_words(Purpose.STEP, self.settings.shuffle.seed, self.settings.epoch, number) >> 11) * 2.0**-53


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
            schedule = type(self.first)(self.first.blend, self.first.settings.after(whole_epochs + 1))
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
