"""Making one step's batch: load it, replace or drop the bad rows, and collate."""

from collections.abc import Set
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from streamdata.batch.pools import Caller, Crew, Worker
from streamdata.batch.stages import WHOLE_SAMPLES, Memory, Part, add_note
from streamdata.batch.usage import Usage
from streamdata.errors import DataError, MissingFieldError, SampleError
from streamdata.fields.collate import emptied, stack
from streamdata.fields.output import Output
from streamdata.formats.sources import Source
from streamdata.order.hashing import Ints, Purpose, hash_words
from streamdata.order.stand_ins import Candidates
from streamdata.schedule.buckets.schedule import schedule_for
from streamdata.schedule.schedule import BatchSpec, Pass, Schedule
from streamdata.workers.memory import MemoryPool

_NEAR_TRIES = 1000  # Saved states rely on this.
_COST_OF_A_CHANCE_FAILURE = 32  # In tries. It cannot be remembered, so each costs the whole work on a sample.
_MOST_REMEMBERED = 200_000
_TRIES_FOR_A_SHAPE = 32
_ODD_LENGTH = 37  # Of a batch in which the rows can be told from any other list or dimension.
_WORTH_POOLING = 1 << 20
_EMPTY_SHAPES = {"label": (0,), "index": (0,), "crop": (0, 7)}


@dataclass
class Batch:
    spec: BatchSpec
    usage: Usage
    columns: list[Any] = field(default_factory=list)  # One for each output; or with a hook, the whole batch.
    failures: list[tuple[str, SampleError]] = field(default_factory=list)
    changes: dict[int, int | None] = field(default_factory=dict)  # By position: the stand-in, or None.
    sources_seen: set[Source] = field(default_factory=set)
    event: Any = None  # Of its copy to a device.


class Assembler:
    def __init__(self, crew: Crew, memory: MemoryPool) -> None:
        self._crew = crew
        self._job = crew.job
        self._memory = memory
        self._known_bad: set[int] = set()  # Saves work, and changes no result.
        self._found_in_source: set[tuple[int, tuple[str, ...]]] = set()

    def assemble(self, schedule: Schedule, step: int) -> Batch:
        spec = schedule.spec(step)
        blocks = {}
        for number, format in self._job.formats(spec).items():
            blocks[number] = self._memory.take(len(spec), format.image_bytes)
        memory = {number: block.numpy() for number, block in blocks.items()}
        part = self._crew.load(spec, memory)

        batch = Batch(spec, part.usage, sources_seen=part.sources_seen)
        batch.failures = [(part.keys[row], part.failures[row]) for row in sorted(part.failures)]
        self._require_sources(part, spec.samples)
        count = len(spec)
        if part.failures and schedule.steps.drop_last:
            batch.changes.update(self._replace(schedule, step, spec, part, memory))
        elif part.failures:
            batch.changes = dict.fromkeys(spec.positions[sorted(part.failures)].tolist())
            count = _leave_out(part, memory)

        batch.usage["samples"] = count
        batch.usage["bad"] = len(batch.failures)
        if count:
            with batch.usage.timing("collate"):
                batch.columns = self._collate(spec, part, {number: block[:count] for number, block in blocks.items()})
        else:
            batch.columns = self._empty_columns(schedule, step, spec)
        return batch

    def _load_aside(self, spec: BatchSpec) -> tuple[Part, Memory]:
        memory = {}
        for number, format in self._job.formats(spec).items():
            memory[number] = np.empty((len(spec), format.image_bytes), np.uint8)
        return self._crew.load(spec, memory), memory

    def _require_sources(self, part: Part, samples: Ints) -> None:
        """What the dataset does not have at all is an error, and not one bad sample after another."""
        blend = self._job.blend
        for row, error in part.failures.items():
            if not isinstance(error, MissingFieldError):
                continue
            number = int(blend.source_of(samples[row]))
            if (number, error.sources) not in self._found_in_source:
                [(bound, _)] = blend.rows(samples[[row]])
                blend.sources[number].require(error.sources, bound)
                self._found_in_source.add((number, error.sources))

    def _replace(self, schedule: Schedule, step: int, spec: BatchSpec, part: Part, memory: Memory) -> dict[int, int]:
        """Puts a stand-in into each bad row, with that row's random numbers. Returns them by position."""
        self._remember_bad(part, spec.samples)
        bad_rows = sorted(part.failures)
        searches = dict(zip(bad_rows, map(_Search, schedule.stand_ins(step, spec.positions[bad_rows]))))
        chosen = {}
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

            tried = replace(spec, positions=spec.positions[rows], samples=np.array(samples))
            found, pixels = self._load_aside(tried)
            part.usage.add(found.usage)
            self._remember_bad(found, tried.samples)
            for place, row in enumerate(rows):
                if place in found.chance_failures:
                    searches[row].tries_left -= _COST_OF_A_CHANCE_FAILURE - 1
                if place in found.failures:
                    continue
                for number, values in part.columns.items():
                    values[row] = found.columns[number][place]
                for number, block in memory.items():
                    block[row] = pixels[number][place]
                chosen[int(spec.positions[row])] = samples[place]
                del searches[row]
        return chosen

    def _remember_bad(self, part: Part, samples: Ints) -> None:
        if len(self._known_bad) > _MOST_REMEMBERED:
            self._known_bad = set()
        self._known_bad.update(samples[list(part.failures.keys() - part.chance_failures)].tolist())

    def _collate(self, spec: BatchSpec, part: Part, blocks: dict[int, torch.Tensor]) -> list[Any]:
        if self._job.recipe.has_hooks:
            return [self._collate_whole_samples(spec, part.columns[WHOLE_SAMPLES])]
        columns = []
        for number, output in enumerate(self._job.outputs):
            if number in blocks:
                columns.append(self._job.view(number, spec).as_batch(blocks[number], part.columns.get(number, [])))
            else:
                columns.append(stack(part.columns[number], output.stacking, self._stack_tensors))
        return columns

    def _collate_whole_samples(self, spec: BatchSpec, samples: list[Any]) -> Any:
        collate_fn = self._job.recipe.collate_fn
        if collate_fn is None:
            return self._job.outputs.collate(samples, self._stack_tensors)
        key = hash_words(Purpose.COLLATE, spec.seed, spec.epoch, spec.positions[0])
        try:
            with self._crew.seeding.session():
                return self._crew.seeding.call(key, collate_fn, samples)
        except Exception as error:
            add_note(error, "Raised by collate_fn.")
            raise

    def _stack_tensors(self, tensors: list[torch.Tensor]) -> torch.Tensor:
        """Large ones go into memory that is used again, and without waking torch's own threads."""
        first = tensors[0]
        if len(tensors) * first.nbytes < _WORTH_POOLING or not all(_is_like(tensor, first) for tensor in tensors):
            return torch.stack(tensors)
        block = self._memory.take(len(tensors), first.nbytes)
        for row, tensor in zip(block.numpy(), tensors):
            np.copyto(row, tensor.view(-1).view(torch.uint8).numpy())
        return block.view(first.dtype).view(len(tensors), *first.shape)

    def _empty_columns(self, schedule: Schedule, step: int, spec: BatchSpec) -> list[Any]:
        """What the user's code and the data would give can only be learnt from a sample. So one is loaded."""
        job = self._job
        if job.python_outputs or not all(map(_has_known_shape, job.outputs)):
            first = schedule.global_positions(step)[:1]
            others = np.linspace(0, schedule.steps.length - 1, _TRIES_FOR_A_SHAPE).astype(np.int64)
            for position in dict.fromkeys([*first.tolist(), *others.tolist()]):
                positions = np.array([position])
                one = replace(spec, positions=positions, samples=schedule.plan.samples(positions))
                part, memory = self._load_aside(one)
                if not part.failures:
                    part.columns = {number: values * _ODD_LENGTH for number, values in part.columns.items()}
                    blocks = {number: torch.from_numpy(block)[:0] for number, block in memory.items()}
                    return [emptied(column, _ODD_LENGTH) for column in self._collate(one, part, blocks)]

        columns: list[Any] = []
        for number, output in enumerate(job.outputs):
            shape = _EMPTY_SHAPES.get(output.sources[0])  # type: ignore[arg-type]
            if output.image_transform:
                view = job.view(number, spec)
                columns.append(view.as_batch(self._memory.take(0, view.format.image_bytes), []))
            else:
                columns.append([] if shape is None else torch.empty(shape, dtype=torch.int64, device="cpu"))
        return [job.outputs.arrange(columns)] if job.recipe.has_hooks else columns


def assemble_in_worker(worker: Worker, settings: Pass, step: int) -> Batch:
    """With a `collate_fn`, one process makes the whole batch, so that no sample travels twice."""
    if worker.assembler is None:
        worker.assembler = Assembler(Caller(worker.job), MemoryPool(spares=0))
    if worker.schedule is None or worker.schedule.settings != settings:
        worker.schedule = schedule_for(worker.job.blend, settings)
    return worker.assembler.assemble(worker.schedule, step)


class _Search:
    """For one stand-in: near candidates while its tries last, and then far ones."""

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


def _leave_out(part: Part, memory: Memory) -> int:
    """Returns how many rows are left."""
    kept = [row for row in range(len(part.keys)) if row not in part.failures]
    for number, values in part.columns.items():
        part.columns[number] = [values[row] for row in kept]
    for block in memory.values():
        for new_row, row in enumerate(kept):
            if new_row != row:
                block[new_row] = block[row]
    return len(kept)


def _has_known_shape(output: Output) -> bool:
    is_named = output.sources[0] in ("image", "text", "texts", "key", *_EMPTY_SHAPES)
    return output.image_transform is not None or (is_named and not output.weights)


def _is_like(tensor: torch.Tensor, first: torch.Tensor) -> bool:
    is_plain = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout == torch.strided
    return is_plain and tensor.dtype == first.dtype and tensor.is_contiguous() and not tensor.requires_grad
