"""One pass: starts the workers, keeps batches ready ahead of the caller, and leaves nothing behind."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

import torch

from streamdata.datasets.blend import Blend
from streamdata.imaging import kernel
from streamdata.loading import host
from streamdata.loading.assembly import Assembler, Batch
from streamdata.loading.capacity import check_cache, choose_horizon
from streamdata.loading.device import Transfer
from streamdata.loading.downloads import Downloads
from streamdata.loading.job import Job
from streamdata.loading.memory import BatchMemory
from streamdata.loading.outputs import Outputs
from streamdata.loading.processes import Processes
from streamdata.loading.workers import Caller, Threads, Workers
from streamdata.order.plan import Plan
from streamdata.order.steps import Steps
from streamdata.storage import cancellation

# The tuned path holds the GIL for up to 5% of a worker's time, so more threads than this would queue for it.
MOST_THREADS = 16
_MOST_THREADS_THROUGH_PILLOW = 4


@dataclass(frozen=True)
class Pipeline:
    """The settings of a loader that say how batches are made, but not of which samples."""

    outputs: Outputs
    num_workers: int
    batches_ahead: int
    pin_memory: bool
    device: torch.device | None
    exif_orientation: bool

    def run(self, blend: Blend, plan: Plan, steps: Steps, rank: int) -> Generator[Batch, None, None]:
        by_range = plan.shuffle.kind == "sequential"
        job = Job(
            blend,
            self.outputs,
            plan.shuffle.seed,
            plan.epoch,
            by_range=by_range,
            exif_orientation=self.exif_orientation,
            as_levels=self.device is not None,
        )
        if job.views:
            kernel.warn_if_slow()
        if uses_cache := any(source.uses_cache for source in blend.sources):
            horizon = choose_horizon(blend, plan, steps, self.batches_ahead)
            check_cache(blend, plan, steps, rank, horizon + self.batches_ahead, by_range=by_range)

        stopped = cancellation.new_signal()
        with ExitStack() as stack:
            # Closed in reverse: the assemblers last, once nothing that they wait for is left.
            assemblers = ThreadPoolExecutor(self.batches_ahead or 1, "streamdata-batch", cancellation.watch, (stopped,))
            stack.callback(assemblers.shutdown, cancel_futures=True)
            workers = stack.enter_context(closing(self._start_workers(job, steps.batch_size)))
            transfer = Transfer(self.device, self.pin_memory)
            memory = {
                at: stack.enter_context(
                    closing(BatchMemory(steps.batch_size, f.image_bytes, self.batches_ahead + 2, pinned=transfer.pins))
                )
                for at, f in job.formats.items()
            }
            downloads = None
            if uses_cache:
                downloads = stack.enter_context(
                    closing(Downloads(blend, plan, steps, rank, horizon, by_range=by_range))
                )
            stack.callback(stopped.set)
            assembler = Assembler(blend, plan, steps, rank, job, workers, memory, transfer)

            def make(step: int) -> Batch:
                if downloads:
                    downloads.wait_for(step)
                return assembler.assemble(step)

            count = len(steps)
            if self.num_workers:
                batches = _ahead(assemblers, make, count, self.batches_ahead)
            else:  # Not `map`, which would take a transform's StopIteration for the end of the epoch.
                batches = (make(step) for step in range(count))
            for step, batch in enumerate(batches):
                transfer.receive(batch.columns, batch.event)
                if downloads:
                    downloads.release_through(step)
                with _cleaned_up_safely(stack):
                    yield batch

    def _start_workers(self, job: Job, batch_size: int) -> Workers:
        if not self.num_workers:
            return Caller(job)
        count = min(self.num_workers, host.usable_cpus())
        most_threads = MOST_THREADS if kernel.is_fully_native() else _MOST_THREADS_THROUGH_PILLOW
        if job.runs_python or (job.views and count > most_threads):
            return Processes(job, count, batch_size)
        return Threads(job, count)


@contextmanager
def _cleaned_up_safely(stack: ExitStack) -> Iterator[None]:
    """The garbage collector may close an abandoned pass in any thread, even one that closing waits for."""
    process, thread = os.getpid(), threading.get_ident()
    try:
        yield
    except GeneratorExit:
        if os.getpid() != process:  # A forked worker's copy. The pass is not its to end.
            stack.pop_all()
        elif threading.get_ident() != thread:
            threading.Thread(target=stack.pop_all().close, name="streamdata-close").start()
        raise


def _ahead(pool: ThreadPoolExecutor, make: Callable[[int], Batch], count: int, ahead: int) -> Iterator[Batch]:
    pending: deque[Future[Batch]] = deque()
    for step in range(count):
        # The first batch is made alone, so that it comes as early as it can.
        batch = (pending.popleft() if pending else pool.submit(make, step)).result()
        pending.extend(
            pool.submit(make, later) for later in range(step + 1 + len(pending), min(count, step + 1 + ahead))
        )
        yield batch
