"""`Executor`: turns a schedule's steps into batches, ahead of the caller, and leaves nothing behind.

It knows nothing of epochs or state. A `Run` is one sequence of steps in progress. It has its own workers,
or borrows the executor's if those are persistent.
"""

import logging
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np
import torch
from PIL import Image

from streamdata.batch.assembly import Assembler, Batch, assemble_in_worker
from streamdata.batch.pools import Caller, Crew, Processes, Threads, ThreadsAndProcesses
from streamdata.batch.stages import Job
from streamdata.batch.usage import Usage
from streamdata.cluster import host
from streamdata.datasets.blend import Blend
from streamdata.errors import BatchTimeoutError, printable
from streamdata.imaging import kernel
from streamdata.prefetch.capacity import check_cache, choose_horizon
from streamdata.prefetch.device import Transfer
from streamdata.prefetch.downloads import Downloads
from streamdata.schedule.schedule import Pass, Schedule, StepSequence
from streamdata.storage import descriptors
from streamdata.workers import activity
from streamdata.workers.memory import MemoryPool
from streamdata.workers.processes import WorkerDiedError
from streamdata.workers.threads import ThreadPool

# The kernel's path holds the GIL for about 9% of a worker's time, so more threads than this would queue for it.
MOST_THREADS = 12
_MOST_THREADS_THROUGH_PILLOW = 4
_SECONDS_TO_END = 5.0
_SECONDS_TO_END_IF_STUCK = 0.5

_log = logging.getLogger("streamdata")


class Staffing(Enum):
    """The values are for `repr(loader)`."""

    CALLER = "no workers"
    THREADS = "{} thread(s)"
    PROCESSES = "{} process(es)"
    THREADS_AND_PROCESSES = "{0} thread(s) for images and {0} process(es) for the rest"


@dataclass(frozen=True)
class ExecutorSettings:
    batch_size: int
    num_workers: int
    worker_type: str
    persistent_workers: bool
    batches_ahead: int
    timeout: float | None
    pin_memory: bool
    device: torch.device | None


class Executor:
    def __init__(self, job: Job, settings: ExecutorSettings, count_download: Callable[[int], None]) -> None:
        self.job = job
        self.settings = settings
        self.count_download = count_download
        self._persistent: _Workshop | None = None
        self._parked: Run | None = None  # A run that has finished an epoch, and is making the next one's batches.
        self._runs: weakref.WeakSet[Run] = weakref.WeakSet()

    def start(self, schedule: Schedule, *, is_endless: bool) -> "Run":
        parked = self._parked
        self._parked = None
        if parked and parked.is_about_to_begin(schedule.settings):
            return parked
        if parked:
            parked.close()

        if not self.settings.persistent_workers:
            run = Run(self, None, StepSequence(schedule, is_endless=is_endless))
        else:
            if self._persistent is None or self._persistent.is_closed:
                self._persistent = _Workshop(self.job, self.settings)
            run = Run(self, self._persistent, StepSequence(schedule, is_endless=True))
        self._runs.add(run)
        return run

    def finish(self, run: "Run") -> None:
        """For a run that has delivered the last batch of its pass."""
        if self.settings.persistent_workers and self._parked is None:
            self._parked = run
        else:
            run.close()

    def close(self) -> None:
        for run in list(self._runs):
            run.close()
        if self._persistent:
            self._persistent.close()
        self._parked = None
        self._persistent = None

    def with_blend(self, blend: Blend) -> "Executor":
        """Persistent workers hold the data, so other data needs new ones."""
        if self.settings.persistent_workers:
            self.close()
        return Executor(Job(blend, self.job.recipe), self.settings, self.count_download)

    def describe(self) -> str:
        staffing, count = _choose_staffing(self.job, self.settings)
        description = staffing.value.format(count)
        return f"{description}, persistent" if self.settings.persistent_workers and count else description

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has no workers yet."""
        return Executor, (self.job, self.settings, self.count_download)


def _choose_staffing(job: Job, settings: ExecutorSettings) -> tuple[Staffing, int]:
    count = min(settings.num_workers, host.allotted_cpus())
    if not count:
        return Staffing.CALLER, 0
    if settings.worker_type != "auto":
        return Staffing.THREADS if settings.worker_type == "thread" else Staffing.PROCESSES, count

    most_threads = MOST_THREADS if kernel.is_fully_native() else _MOST_THREADS_THROUGH_PILLOW
    if job.kernel_outputs and count > most_threads:
        return Staffing.PROCESSES, count
    if not job.python_outputs:
        return Staffing.THREADS, count
    has_images_in_python = any(job.outputs[number].holds_images for number in job.python_outputs)
    if job.direct_outputs and not has_images_in_python:
        return Staffing.THREADS_AND_PROCESSES, count
    return Staffing.PROCESSES, count


class _Workshop:
    """Workers, and the memory that they fill. It closes when it is dropped, and when the program ends."""

    def __init__(self, job: Job, settings: ExecutorSettings) -> None:
        if job.kernel_outputs:
            kernel.warn_if_slow()
        Image.init()  # Its imports must not be under way in a thread when some other loader forks.
        self.staffing, count = _choose_staffing(job, settings)
        self.batches_ahead = settings.batches_ahead if count else 0
        self.transfer = Transfer(settings.device, settings.pin_memory)
        self._batch_pool = None  # Processes that each make whole batches.
        match self.staffing:
            case Staffing.CALLER:
                self.crew: Crew = Caller(job)
            case Staffing.THREADS:
                self.crew = Threads(job, count)
            case Staffing.THREADS_AND_PROCESSES:
                self.crew = ThreadsAndProcesses(job, count, settings.batch_size)
            case Staffing.PROCESSES:
                self.crew = processes = Processes(job, count, settings.batch_size)
                if job.recipe.collate_fn is not None:
                    self._batch_pool = processes.pool
                    self.batches_ahead = self.batches_ahead and max(self.batches_ahead, count)
        memory = MemoryPool((self.batches_ahead + 2) * len(job.outputs), pinned=self.transfer.pins)
        self._assembler = Assembler(self.crew, memory)
        self._closer = _Closer(self, _close_workshop, self.crew, memory)

    @property
    def is_closed(self) -> bool:
        return self._closer.has_run

    def assemble(self, schedule: Schedule, step: int) -> Batch:
        if self._batch_pool:
            return self._batch_pool.call(assemble_in_worker, schedule.settings, step)
        return self._assembler.assemble(schedule, step)

    def close(self, seconds: float = _SECONDS_TO_END) -> None:
        self._closer.run(seconds)


def _close_workshop(crew: Crew, memory: MemoryPool, seconds: float) -> None:
    crew.stop()
    crew.join(time.monotonic() + seconds)
    memory.close()


class Run:
    def __init__(self, executor: Executor, borrowed: _Workshop | None, turns: StepSequence) -> None:
        self._job = executor.job
        self._timeout = executor.settings.timeout
        self._turns = turns
        self._turn = 0  # The next to be delivered.
        self._pending: deque[Future[Batch]] = deque()
        self._has_warned_of_draws = False

        ahead = executor.settings.batches_ahead
        horizon = choose_horizon(turns.first, ahead) if self._job.blend.uses_cache else None
        if horizon is not None:
            check_cache(turns.first, horizon + ahead + turns.first.reach)
        self._workshop = borrowed or _Workshop(self._job, executor.settings)  # Forks, before we have threads.
        self._downloads = None if horizon is None else Downloads(turns, horizon, executor.count_download)
        self._threads = ThreadPool(max(1, self._workshop.batches_ahead), "streamdata-batch")
        own_workshop = None if borrowed else self._workshop
        self._closer = _Closer(self, _close_run, self._threads, self._downloads, own_workshop, self._pending)

    def next_batch(self) -> tuple[Schedule, int, Batch]:
        """With its schedule and step."""
        if self._closer.has_run:
            raise RuntimeError("The loader was closed in the middle of this pass.\nStart a new one.")
        try:
            batch = self._wait_for_batch()
        except (BatchTimeoutError, BrokenProcessPool, KeyboardInterrupt):
            self._closer.run(_SECONDS_TO_END_IF_STUCK)
            self._workshop.close(_SECONDS_TO_END_IF_STUCK)
            raise
        schedule, step = self._turns[self._turn]
        if self._downloads:
            self._downloads.release_through(self._turn)
        self._turn += 1
        self._submit_ahead()
        if self._job.recipe.normalizes_on_device:
            with batch.usage.timing("device"):
                formats = self._job.formats_on_device(batch.spec)
                batch.columns = self._workshop.transfer.receive(batch.columns, formats, batch.event)
        return schedule, step, batch

    def is_about_to_begin(self, settings: Pass) -> bool:
        if self._closer.has_run or self._workshop.is_closed or self._turn not in self._turns:
            return False
        schedule, step = self._turns[self._turn]
        return step == 0 and schedule.settings == settings

    def close(self) -> None:
        self._closer.run(_SECONDS_TO_END)

    def _wait_for_batch(self) -> Batch:
        if self._workshop.staffing == Staffing.CALLER:
            return _make_batch(self._workshop, self._downloads, self._turns, self._turn)
        if not self._pending:  # The first batch is made alone, so that it comes as early as it can.
            self._submit(self._turn)
        future = self._pending.popleft()
        if wait([future], self._timeout).not_done:
            raise self._timeout_error()
        try:
            return future.result()
        except WorkerDiedError as error:
            raise self._death_error(error) from None

    def _submit(self, turn: int) -> None:
        self._pending.append(self._threads.submit(_make_batch, self._workshop, self._downloads, self._turns, turn))

    def _submit_ahead(self) -> None:
        seeding = self._workshop.crew.seeding
        seeding.review()
        if seeding.has_drawn and not self._has_warned_of_draws:
            self._has_warned_of_draws = True
            _log.warning(
                "A transform draws from a global random generator, which threads share with your loop. To keep both "
                "repeatable, batches are not made ahead. worker_type='process' or 'auto' has no such cost."
            )
        if seeding.needs_idle_caller:
            return
        for turn in range(self._turn + len(self._pending), self._turn + self._workshop.batches_ahead):
            if turn in self._turns:
                self._submit(turn)

    def _key_of(self, sample: int) -> str:
        [(bound, row)] = self._job.blend.rows(np.array([sample]))
        return printable(bound.shard.key(row))

    def _timeout_error(self) -> BatchTimeoutError:
        schedule, step = self._turns[self._turn]
        samples = schedule.samples_in_plan(step)
        busy_with = self._workshop.crew.busy_with()
        in_this_batch = [sample for sample in busy_with if sample in samples]
        problem = f"No batch came within timeout={self._timeout:g} s."
        if busy_with:
            keys = " and ".join(self._key_of(sample) for sample in (in_this_batch or busy_with)[:4])
            return BatchTimeoutError(f"{problem} A transform is busy with {keys}.", "Mend that, or raise the timeout.")
        shards = " and ".join(shard.file.shown for shard in self._job.blend.shards_of(samples)[:4])
        return BatchTimeoutError(
            f"{problem} No transform is running on a sample; the batch reads from shards such as {shards}.",
            "Check the storage and any collate_fn, or raise the timeout.",
        )

    def _death_error(self, error: WorkerDiedError) -> BrokenProcessPool:
        where = "" if error.sample == activity.IDLE else f" while it transformed {self._key_of(error.sample)}"
        remedy = "To see why, run with num_workers=0."
        if "SIGKILL" in error.how:
            remedy = "That is how the system ends a process when memory runs out: try fewer workers or batches_ahead."
        return BrokenProcessPool(f"A worker process {error.how}{where}.\n{remedy}")


def _make_batch(workshop: _Workshop, downloads: Downloads | None, turns: StepSequence, turn: int) -> Batch:
    """No method of `Run`, so that its threads do not keep a run alive that the caller has dropped."""
    usage = Usage()
    if downloads:
        with usage.timing("download"):
            downloads.wait_for(turn)
    transfer = workshop.transfer
    with transfer.in_this_thread():
        batch = workshop.assemble(*turns[turn])
        with usage.timing("device"):
            batch.columns, batch.event = transfer.send(batch.columns, workshop.crew.job.formats_on_device(batch.spec))
    batch.usage.add(usage)
    return batch


def _close_run(
    threads: ThreadPool,
    downloads: Downloads | None,
    workshop: _Workshop | None,
    pending: deque[Future[Batch]],
    seconds: float,
) -> None:
    """The batch threads are waited for last, once nothing that they wait for is left."""
    threads.stop()
    if workshop:
        workshop.crew.stop()
    if downloads:
        downloads.close(waits=seconds >= _SECONDS_TO_END)
    threads.join(time.monotonic() + seconds)
    if workshop:
        workshop.close(seconds)
    pending.clear()
    descriptors.forget_all()


class _Closer:
    """Calls `close(*arguments, seconds)` once: when told, when its owner is collected, or when the program ends."""

    def __init__(self, owner: object, close: Callable[..., None], *arguments: Any) -> None:
        self._close = [lambda seconds: close(*arguments, seconds)]
        self._process = os.getpid()
        self._finalizer = weakref.finalize(owner, self.run, _SECONDS_TO_END)

    @property
    def has_run(self) -> bool:
        return not self._close or os.getpid() != self._process

    def run(self, seconds: float) -> None:
        if self.has_run:  # Also true of a forked worker's copy, whose threads and processes are not its own.
            return
        close = self._close.pop()
        self._finalizer.detach()
        # The garbage collector may call this in any thread, even in one that closing waits for.
        if threading.current_thread().name.startswith("streamdata-"):
            threading.Thread(target=close, args=(seconds,), name="closing-streamdata").start()
        else:
            close(seconds)
