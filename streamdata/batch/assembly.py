"""Making one step's batch: fill its rows, replace or drop the bad ones, and collate."""

import copy
from collections.abc import Iterator, Set
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np
import torch

from streamdata.batch.pools import Pool, Processes, Slots, Worker
from streamdata.batch.stages import Recipe
from streamdata.errors import DataError, MissingFieldError, SampleError
from streamdata.fields.empty import PROBE_LENGTHS, emptied
from streamdata.fields.part import Column, Part
from streamdata.order.stand_ins import Candidates
from streamdata.schedule.schedule import Point, Schedule, ScheduleSettings
from streamdata.schedule.spec import BatchSpec
from streamdata.workers.memory import MemoryPool
from streamdata.workers.messages import SharedValue
from streamdata.workers.usage import Usage

_NEAR_TRIES = 1000  # Saved states rely on this.
_COST_OF_A_CHANCE_FAILURE = 32  # In tries. It cannot be remembered, so each costs the whole work on a sample.
_MOST_REMEMBERED = 200_000
_TRIES_FOR_A_SHAPE = 32
_WORTH_POOLING = 1 << 20


@dataclass
class Batch:
    spec: BatchSpec
    reached: Point  # Where the run is once this batch has been delivered.
    usage: Usage
    failures: list[tuple[str, SampleError]] = field(default_factory=list)  # Each bad sample's key and error.
    bad_positions: list[int] = field(default_factory=list)
    columns: list[Any] = field(default_factory=list)  # As `Stages.collate` returns them.
    event: Any = None  # Of its copy to a device.


class Assembler:
    def __init__(self, pool: Pool, memory: MemoryPool) -> None:
        self._pool = pool
        self._stages = pool.stages
        self._memory = memory
        self._known_bad: set[int] = set()  # Saves work, and changes no result.
        self._found_in_source: set[tuple[int, tuple[str, ...]]] = set()

    def assemble(self, schedule: Schedule, step: int) -> Batch:
        spec = schedule.spec(step)
        part = self._stages.new_part(spec, self._memory.take)
        self._pool.fill(part)

        bad_rows = sorted(part.failures)
        batch = Batch(spec, schedule.point_after(step), part.usage)
        batch.failures = [(part.keys[row], part.failures[row]) for row in bad_rows]
        batch.bad_positions = spec.positions[bad_rows].tolist()
        self._require_sources(part)
        count = len(part)
        if bad_rows and schedule.steps.drop_last:
            self._replace_bad_rows(part, schedule, step)
        elif bad_rows:
            _drop_bad_rows(part)
            count -= len(bad_rows)

        batch.usage["samples"] = count
        batch.usage["bad"] = len(bad_rows)
        if count:
            with batch.usage.timing("collate"):
                batch.columns = self._collate(part)
        else:
            batch.columns = self._empty_columns(schedule, step, spec)
        return batch

    def _load_aside(self, spec: BatchSpec) -> Part:
        part = self._stages.new_part(spec, MemoryPool(spares=0).take)
        self._pool.fill(part)
        return part

    def _require_sources(self, part: Part) -> None:
        """Raises for a source that the dataset does not have at all, which would be one bad sample after another."""
        blend = self._stages.blend
        samples = part.spec.samples
        for row, error in part.failures.items():
            if not isinstance(error, MissingFieldError):
                continue
            number = int(blend.source_of(samples[row]))
            if (number, error.sources) not in self._found_in_source:
                [(bound, _)] = blend.rows(samples[[row]])
                blend.sources[number].require(error.sources, bound)
                self._found_in_source.add((number, error.sources))

    def _replace_bad_rows(self, part: Part, schedule: Schedule, step: int) -> None:
        """Puts a stand-in into each bad row. It gets the random numbers of that row."""
        self._remember_bad(part)
        positions = part.spec.positions
        bad_rows = sorted(part.failures)
        searches = dict(zip(bad_rows, map(_Search, schedule.stand_ins(step, positions[bad_rows]))))
        while searches:
            rows = list(searches)
            samples = []
            for row in rows:
                sample = searches[row].next_candidate(self._known_bad)
                if sample is None:
                    raise DataError(
                        f"{part.keys[row]} is bad ({part.failures[row]}), and so is every sample tried in its place.",
                        "Run `streamdata check` on the data.",
                    )
                samples.append(sample)

            tried = self._load_aside(replace(part.spec, positions=positions[rows], samples=np.array(samples)))
            part.usage.add(tried.usage)
            self._remember_bad(tried)
            for tried_row, row in enumerate(rows):
                if tried_row in tried.chance_failures:
                    searches[row].tries_left -= _COST_OF_A_CHANCE_FAILURE - 1
                if tried_row in tried.failures:
                    continue
                for column, stand_ins in zip(part.columns, tried.columns):
                    column.copy_row(row, stand_ins, tried_row)
                del searches[row]

    def _remember_bad(self, part: Part) -> None:
        if len(self._known_bad) > _MOST_REMEMBERED:
            self._known_bad = set()
        always_bad = list(part.failures.keys() - part.chance_failures)
        self._known_bad.update(part.spec.samples[always_bad].tolist())

    def _collate(self, part: Part) -> list[Any]:
        return self._stages.collate(part, self._pool.seeding, self._stack_tensors)

    def _stack_tensors(self, tensors: list[torch.Tensor]) -> torch.Tensor:
        """Stacks large tensors into memory that is used again, and without waking torch's own threads."""
        first = tensors[0]
        if len(tensors) * first.nbytes < _WORTH_POOLING or not all(_is_like(tensor, first) for tensor in tensors):
            return torch.stack(tensors)
        block = self._memory.take(len(tensors), first.nbytes)
        for row, tensor in zip(block.numpy(), tensors):
            np.copyto(row, tensor.view(-1).view(torch.uint8).numpy())
        return block.view(first.dtype).view(len(tensors), *first.shape)

    def _empty_columns(self, schedule: Schedule, step: int, spec: BatchSpec) -> list[Any]:
        """Returns a batch of no samples. Where its shape depends on the data or the user's code, samples show it."""
        recipe = self._stages.recipe
        good = []
        if not all(output.has_known_shape for output in recipe.outputs):
            good = list(islice(self._good_samples(schedule, step, spec), 2))
        if not good:
            columns = [output.empty_batch(spec) for output in recipe.outputs]
            return [recipe.outputs.arrange(columns)] if recipe.has_hooks else columns

        short, long = PROBE_LENGTHS
        probes = [_copies(good[0], short), _copies(good[0], long), _copies(good[-1], short)]
        return emptied(*map(self._collate, probes), keeps_numbers=recipe.collate_fn is None)

    def _good_samples(self, schedule: Schedule, step: int, spec: BatchSpec) -> Iterator[Part]:
        """Loads single samples, first of this step and then from all over the epoch, and yields the good ones."""
        near = schedule.global_positions(step)[:2]
        far = np.linspace(0, schedule.steps.length - 1, _TRIES_FOR_A_SHAPE).astype(np.int64)
        for position in dict.fromkeys([*near.tolist(), *far.tolist()]):
            positions = np.array([position])
            part = self._load_aside(replace(spec, positions=positions, samples=schedule.plan.samples(positions)))
            if not part.failures:
                yield part


class _BatchWorker(Worker):
    def __init__(self, blend: SharedValue, recipe: Recipe, slots: Slots) -> None:
        super().__init__(blend, recipe, slots)
        self._assembler = Assembler(Pool(self.stages), MemoryPool(spares=0))
        self._schedule: Schedule | None = None

    def assemble(self, settings: ScheduleSettings, step: int) -> Batch:
        if self._schedule is None or self._schedule.settings != settings:
            self._schedule = settings.schedule(self.stages.blend)
        return self._assembler.assemble(self._schedule, step)


class BatchProcesses(Processes):
    """Processes that each assemble whole batches. With a `collate_fn`, no sample then has to travel twice."""

    worker = _BatchWorker

    def assemble(self, schedule: Schedule, step: int) -> Batch:
        return self.processes.call(_BatchWorker.assemble, schedule.settings, step)


class _Search:
    """The search for one stand-in. It takes near candidates while its tries last, and then far ones."""

    def __init__(self, candidates: Candidates) -> None:
        self._candidates = candidates
        self.tries_left = _NEAR_TRIES

    def next_candidate(self, known_bad: Set[int]) -> int | None:
        while self.tries_left > 0:
            self.tries_left -= 1
            sample = next(self._candidates.near, None)
            if sample is None:
                break
            if sample not in known_bad:
                return sample
        for sample in self._candidates.far:
            if sample not in known_bad:
                return sample
        return None


def _drop_bad_rows(part: Part) -> None:
    good_rows = [row for row in range(len(part)) if row not in part.failures]
    for column in part.columns:
        column.keep(good_rows)


def _copies(one: Part, count: int) -> Part:
    """Repeats a single sample. The copies are deep, since a `collate_fn` may change what it is given."""
    columns = []
    for column in one.columns:
        values = [copy.deepcopy(column.values[0]) for _ in range(count)]
        if column.tensor is None:
            columns.append(Column(values))
        else:
            columns.append(Column.in_tensor(values, column.tensor.repeat(count, 1)))
    return Part(one.spec, one.keys * count, columns)


def _is_like(tensor: torch.Tensor, first: torch.Tensor) -> bool:
    is_plain = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout == torch.strided
    return is_plain and tensor.dtype == first.dtype and tensor.is_contiguous() and not tensor.requires_grad
