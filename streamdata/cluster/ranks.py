"""Splitting work on shards over the ranks that torchrun, Slurm or MPI has started.

Each rank works on every n-th shard, and keeps each result in its cache, so that a killed job goes on.
Rank 0 then gets all the results and reports them, in one of two ways:

- With MASTER_ADDR set, the ranks send them over a process group. Caches may be local to the nodes.
- Without, rank 0 goes over all the shards. Where the cache is shared it finds their results there, and
  it does itself whatever it does not find. So nobody waits for a rank that will never come.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from tqdm import tqdm

from streamdata.cluster import host
from streamdata.cluster.exchange import exchange
from streamdata.cluster.process_group import temporary_group
from streamdata.errors import DataError
from streamdata.shards.shard import Shard
from streamdata.storage.files import digest
from streamdata.workers.children import prepare_worker, start_context
from streamdata.workers.inherited import Inherited

R = TypeVar("R")


@dataclass(frozen=True)
class Ranks:
    """The ranks that share a piece of work, as one of them sees them. `workers` counts that rank's processes."""

    rank: int
    world_size: int
    has_group: bool
    workers: int

    def map(self, work: Callable[[Shard], R], shards: Sequence[Shard]) -> dict[Shard, R]:
        """Returns the results in the shards' order: all of them on rank 0, and at least its own on any other rank.

        `work` must be cheap for a shard that another rank with the same cache has done.
        """
        if self.has_group:
            self._check_same_shards(shards)
        own = shards[self.rank :: self.world_size]
        results = dict(zip(own, self._run(work, own)))
        if self.has_group:
            for rank, theirs in enumerate(exchange(list(results.values()), self.world_size)):
                results.update(zip(shards[rank :: self.world_size], theirs))
        elif self.rank == 0:
            others = [shard for shard in reversed(shards) if shard not in results]  # Their ranks come from the front.
            results.update(zip(others, self._run(work, others)))
        return {shard: results[shard] for shard in shards if shard in results}

    def _run(self, work: Callable[[Shard], R], shards: Sequence[Shard]) -> list[R]:
        if not shards:
            return []
        workers = min(self.workers, len(shards))
        pool = ProcessPoolExecutor(workers, start_context({}), prepare_worker, (Inherited.from_this_process(),))
        try:
            results = pool.map(work, shards)
            return list(tqdm(results, total=len(shards), unit=" shards", disable=True if self.rank else None))
        finally:
            pool.shutdown(cancel_futures=True)

    def _check_same_shards(self, shards: Sequence[Shard]) -> None:
        names = digest(*(shard.file.name for shard in shards))
        seen = exchange((len(shards), names), self.world_size)
        for rank, theirs in enumerate(seen):
            if theirs != seen[0]:
                raise DataError(
                    f"Rank {rank} sees other shards than rank 0: {theirs[0]:,} there, and {seen[0][0]:,} here.",
                    "Give every node the same files.",
                )


@contextmanager
def join_ranks(workers: int | None) -> Iterator[Ranks]:
    """Connects this process to the job's other ranks. By default it gets a worker for each of its cores."""
    rank, world_size = host.rank_and_world(None, None)
    with temporary_group(rank, world_size) as has_group:
        yield Ranks(rank, world_size, has_group, workers or host.allotted_cpus())
