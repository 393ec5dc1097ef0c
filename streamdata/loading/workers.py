"""Who does a job: the caller, threads or processes."""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

from streamdata.formats.images import Pixels
from streamdata.loading.job import Job, Part
from streamdata.order.hashing import Ints

Memory = dict[int, Pixels]

# Large enough that the Python around a kernel call hardly counts, and small enough to share out evenly.
_SMALLEST_PART, LARGEST_PART = 4, 64


class Workers(Protocol):
    def load(self, positions: Ints, samples: Ints, memory: Memory) -> list[Part]:
        """Does the job on some samples, in parts. May be called from several threads."""

    def close(self) -> None:
        """Drops the work that has not begun, and waits for the rest."""


def cut(count: int, workers: int, largest: int = LARGEST_PART) -> Iterator[slice]:
    size = max(_SMALLEST_PART, min(largest, -(-count // workers)))
    return (slice(start, start + size) for start in range(0, count, size))


def rows_of(memory: Memory, rows: slice) -> Memory:
    return {column: block[rows] for column, block in memory.items()}


class Caller:
    def __init__(self, job: Job) -> None:
        self._job = job

    def load(self, positions: Ints, samples: Ints, memory: Memory) -> list[Part]:
        job = self._job
        return [
            job.make(job.read(samples[rows]), positions[rows], samples[rows], rows_of(memory, rows))
            for rows in cut(len(samples), 1)
        ]

    def close(self) -> None:
        pass


class Threads:
    def __init__(self, job: Job, count: int) -> None:
        self._job, self._count = job, count
        self._pool = ThreadPoolExecutor(count, "streamdata-decode")

    def load(self, positions: Ints, samples: Ints, memory: Memory) -> list[Part]:
        # The whole batch is read here: the disk gets a deep queue, and no decoding thread waits for it.
        records = self._job.read(samples)
        futures: list[Future[Part]] = [
            self._pool.submit(self._job.make, records[rows], positions[rows], samples[rows], rows_of(memory, rows))
            for rows in cut(len(samples), self._count)
        ]
        return [future.result() for future in futures]

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
