"""Who does a job: the caller, threads, processes, or threads with processes for the user's code."""

import queue
from abc import ABC, abstractmethod
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from streamdata.batch.stages import Job, Memory, Part, Recipe
from streamdata.batch.usage import Usage
from streamdata.datasets.reading import Record
from streamdata.schedule.schedule import BatchSpec, Schedule
from streamdata.workers.children import start_context
from streamdata.workers.memory import MemoryPool, shared_tensor
from streamdata.workers.messages import SharedValue, compacted
from streamdata.workers.processes import ProcessPool
from streamdata.workers.seeding import Seeding, SharedSeeding
from streamdata.workers.threads import ThreadPool, results_of

# Parts are large enough that the Python around a kernel call hardly counts, and small enough to share out evenly.
_SMALLEST_PART = 4
_LARGEST_PART = 64
_LARGEST_PART_FOR_A_PROCESS = 32
_SLOTS_FOR_A_PROCESS = 2  # One is filled while the other is emptied.


class Crew(ABC):
    def __init__(self, job: Job) -> None:
        self.job = job
        self.seeding = Seeding()

    @abstractmethod
    def load(self, spec: BatchSpec, memory: Memory) -> Part:
        """Does the job, in parts. May be called from several threads."""

    def busy_with(self) -> list[int]:
        """The samples that the user's code is working on."""
        return []

    def stop(self) -> None:  # noqa: B027
        """Ends all work, so that every `load` returns soon."""

    def join(self, deadline: float) -> None:  # noqa: B027
        """Frees everything, after `stop`. A thread that is still busy at the deadline is left behind."""


class Caller(Crew):
    def load(self, spec: BatchSpec, memory: Memory) -> Part:
        whole = Part([])
        for rows in _cut(len(spec), 1, _LARGEST_PART):
            whole.extend(self.job.run(spec.rows(rows), _rows_of(memory, rows), self.seeding))
        return whole


class Threads(Crew):
    def __init__(self, job: Job, count: int) -> None:
        super().__init__(job)
        self._count = count
        self._threads = ThreadPool(count, "streamdata-decode")
        if job.recipe.users_code:
            self.seeding = SharedSeeding()

    def load(self, spec: BatchSpec, memory: Memory) -> Part:
        # The whole batch is read here: the disk gets a deep queue, and no decoding thread waits for it.
        usage = Usage()
        records = self.job.read(spec, usage)
        futures = []
        for rows in _cut(len(spec), self._count, _LARGEST_PART):
            futures.append(self._threads.submit(self._work, spec.rows(rows), records[rows], _rows_of(memory, rows)))
        whole = _joined(futures)
        whole.usage.add(usage)
        return whole

    def busy_with(self) -> list[int]:
        return self._threads.busy_with()

    def stop(self) -> None:
        self._threads.stop()

    def join(self, deadline: float) -> None:
        self._threads.join(deadline)

    def _work(self, spec: BatchSpec, records: list[Record], memory: Memory) -> Part:
        return self.job.transform(spec, self.job.decode(spec, records, memory), self.seeding)


class Processes(Crew):
    """The kernel's output comes back through a few slots of shared memory that live as long as the workers."""

    def __init__(self, job: Job, count: int, batch_size: int, *, needs_slots: bool = True) -> None:
        super().__init__(job)
        self._count = count
        self._part_size = next(_cut(batch_size, count, _LARGEST_PART_FOR_A_PROCESS)).stop
        slot_count = count * _SLOTS_FOR_A_PROCESS
        self._slots = {}
        if needs_slots:
            for number, format in job.formats(None).items():
                self._slots[number] = shared_tensor((slot_count, self._part_size * format.image_bytes), torch.uint8)
        self._free_slots: queue.SimpleQueue[int] = queue.SimpleQueue()
        for slot in range(slot_count):
            self._free_slots.put(slot)

        self._memory = MemoryPool(spares=slot_count + -(-batch_size // self._part_size))
        self._result_threads = ThreadPool(slot_count, "streamdata-result")
        context = start_context(job.recipe.users_code)
        with closing(SharedValue(job.blend)) as blend:
            self.pool = ProcessPool(count, context, self._memory, Worker.start, blend, job.recipe, self._slots)

    def load(self, spec: BatchSpec, memory: Memory) -> Part:
        futures = []
        for rows in _cut(len(spec), self._count, self._part_size):
            futures.append(self._result_threads.submit(self._fetch, spec.rows(rows), _rows_of(memory, rows)))
        return _joined(futures)

    def transform(self, spec: BatchSpec, part: Part) -> Part:
        """Only the last stage, of a part that is decoded already."""
        futures = []
        for rows in _cut(len(spec), self._count, 2 * _LARGEST_PART):
            inputs = Part(part.keys[rows], {number: part.columns[number][rows] for number in self.job.python_outputs})
            for row, error in part.failures.items():
                if rows.start <= row < rows.stop:
                    inputs.fail(row - rows.start, error)
            futures.append(self._result_threads.submit(self.pool.call, Worker.transform, spec.rows(rows), inputs))
        transformed = _joined(futures)
        part.columns |= transformed.columns
        part.failures = transformed.failures | part.failures
        part.chance_failures |= transformed.chance_failures
        part.usage.add(transformed.usage)
        return part

    def busy_with(self) -> list[int]:
        return self.pool.busy_with()

    def stop(self) -> None:
        self._result_threads.stop()
        self.pool.close()

    def join(self, deadline: float) -> None:
        self._result_threads.join(deadline)
        self.pool.release()
        self._memory.close()
        self._slots.clear()

    def _fetch(self, spec: BatchSpec, memory: Memory) -> Part:
        slot = self._free_slots.get()
        try:
            part = self.pool.call(Worker.run, spec, slot)
            for number, rows in _slot_memory(self.job, spec, self._slots, slot).items():
                np.copyto(memory[number], rows)
        finally:
            self._free_slots.put(slot)
        return part


class ThreadsAndProcesses(Threads):
    """Images stay in threads. A tokenizer runs in processes, since only there can it be seeded at no risk."""

    def __init__(self, job: Job, count: int, batch_size: int) -> None:
        super().__init__(job, count)
        self.seeding = Seeding()
        self._processes = Processes(job, count, batch_size, needs_slots=False)

    def load(self, spec: BatchSpec, memory: Memory) -> Part:
        return self._processes.transform(spec, super().load(spec, memory))

    def busy_with(self) -> list[int]:
        return self._processes.busy_with()

    def stop(self) -> None:
        super().stop()
        self._processes.stop()

    def join(self, deadline: float) -> None:
        super().join(deadline)
        self._processes.join(deadline)

    def _work(self, spec: BatchSpec, records: list[Record], memory: Memory) -> Part:
        return self.job.decode(spec, records, memory)


@dataclass
class Worker:
    """What a worker process holds, and can be asked to do."""

    job: Job
    slots: dict[int, torch.Tensor]
    assembler: Any = None  # These two are for `assembly.assemble_in_worker`.
    schedule: Schedule | None = None

    @classmethod
    def start(cls, blend: SharedValue, recipe: Recipe, slots: dict[int, torch.Tensor]) -> "Worker":
        return cls(Job(blend.value, recipe), slots)

    def run(self, spec: BatchSpec, slot: int) -> Part:
        return _fit_to_send(self.job.run(spec, _slot_memory(self.job, spec, self.slots, slot), Seeding()))

    def transform(self, spec: BatchSpec, part: Part) -> Part:
        return _fit_to_send(self.job.transform(spec, part, Seeding()))


def _fit_to_send(part: Part) -> Part:
    for number, values in part.columns.items():
        part.columns[number] = compacted([None if row in part.failures else value for row, value in enumerate(values)])
    return part


def _slot_memory(job: Job, spec: BatchSpec, slots: dict[int, torch.Tensor], slot: int) -> Memory:
    memory = {}
    for number, format in job.formats(spec).items():
        used = slots[number].numpy()[slot, : len(spec) * format.image_bytes]
        memory[number] = used.reshape(len(spec), format.image_bytes)
    return memory


def _cut(count: int, workers: int, largest: int) -> Iterator[slice]:
    size = max(_SMALLEST_PART, min(largest, -(-count // workers)))
    for start in range(0, count, size):
        yield slice(start, start + size)


def _rows_of(memory: Memory, rows: slice) -> Memory:
    return {number: block[rows] for number, block in memory.items()}


def _joined(futures: list[Future[Part]]) -> Part:
    whole = Part([])
    for part in results_of(futures):
        whole.extend(part)
    return whole
