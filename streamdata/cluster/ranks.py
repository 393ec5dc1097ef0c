"""Splitting a command's shards over the ranks that torchrun, Slurm or MPI has started.

Each rank works on every n-th shard, and keeps each result in its cache, so that a killed job goes on.
Rank 0 then gets all the results and reports them, in one of two ways:

- With MASTER_ADDR set, the ranks send them over a process group. Caches may be local to the nodes.
- Without, rank 0 goes over all the shards. Where the cache is shared it finds their results there, and
  it does itself whatever it does not find. So nobody waits for a rank that will never come.
"""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist
from torch.distributed import PrefixStore  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous
from tqdm import tqdm

from streamdata.cluster import host
from streamdata.errors import DataError, warn
from streamdata.export.parallel import map_in_order
from streamdata.shards.shard import Shard
from streamdata.storage.files import digest
from streamdata.workers.children import prepare_worker, start_context

R = TypeVar("R")

_ROLL_CALL_SECONDS = 120
_LONGEST_LEAD = timedelta(days=30)  # Of one rank over another.


@dataclass(frozen=True)
class Team:
    rank: int
    size: int
    has_group: bool
    workers: int

    def map(self, work: Callable[[Shard], R], shards: Sequence[Shard]) -> dict[Shard, R]:
        """The results in the shards' order: all on rank 0, and at least its own on any other.

        `work` must be cheap for a shard that another rank with the same cache has done.
        """
        if self.has_group:
            self._check_same(shards)
        own = shards[self.rank :: self.size]
        results = dict(zip(own, self._run(work, own)))
        if self.has_group:
            for rank, theirs in enumerate(self.exchange(list(results.values()))):
                results.update(zip(shards[rank :: self.size], theirs))
        elif self.rank == 0:
            others = [shard for shard in reversed(shards) if shard not in results]  # Their ranks come from the front.
            results.update(zip(others, self._run(work, others)))
        return {shard: results[shard] for shard in shards if shard in results}

    def exchange(self, message: Any) -> list[Any]:
        """Every rank's message. It needs the group."""
        messages = [None] * self.size
        with _blaming_other_rank():
            dist.all_gather_object(messages, message)
        return messages

    def send_to_first(self, message: Any) -> None:
        with _blaming_other_rank():
            dist.send_object_list([message], 0)

    def receive(self, rank: int) -> Any:
        messages = [None]
        with _blaming_other_rank():
            dist.recv_object_list(messages, rank)
        return messages[0]

    def _run(self, work: Callable[[Shard], R], shards: Sequence[Shard]) -> list[R]:
        if not shards:
            return []
        workers = min(self.workers, len(shards))
        pool = ProcessPoolExecutor(workers, start_context({}), prepare_worker)
        results = map_in_order(pool, work, shards, 4 * workers)
        return list(tqdm(results, total=len(shards), unit=" shards", disable=True if self.rank else None))

    def _check_same(self, shards: Sequence[Shard]) -> None:
        seen = self.exchange((len(shards), digest(*(shard.file.name for shard in shards))))
        for rank, theirs in enumerate(seen):
            if theirs != seen[0]:
                raise DataError(
                    f"Rank {rank} sees other shards than rank 0: {theirs[0]:,} there, and {seen[0][0]:,} here.",
                    "Give every node the same files.",
                )


@contextmanager
def team_for(workers: int | None) -> Iterator[Team]:
    rank, size = host.rank_and_world(None, None)
    can_meet = size > 1 and "MASTER_ADDR" in os.environ and "MASTER_PORT" in os.environ
    has_group = can_meet and not dist.is_initialized() and _form_group(rank, size)
    try:
        yield Team(rank, size, has_group, workers or host.allotted_cpus())
    finally:
        if has_group:
            dist.destroy_process_group()


def _form_group(rank: int, size: int) -> bool:
    """False if not all ranks come, as when one rank of a training job runs the command by itself."""
    try:
        store, _, _ = next(rendezvous("env://", rank, size, timeout=timedelta(seconds=_ROLL_CALL_SECONDS)))
        # torchrun's store outlives a command, and a restart.
        store = PrefixStore(f"streamdata/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        store = PrefixStore(str(store.add(f"commands of {rank}", 1)), store)
        are_all_here = _call_roll(store, size)
    except RuntimeError:
        are_all_here = False
    if not are_all_here:
        warn(
            f"Not all {size} ranks came within {_ROLL_CALL_SECONDS} s, so rank 0 does what the others have not. "
            "To run the command alone within a job, set WORLD_SIZE=1 and RANK=0."
        )
        return False
    with _blaming_other_rank():
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=_LONGEST_LEAD)
    return True


def _call_roll(store: Any, size: int) -> bool:
    deadline = time.monotonic() + _ROLL_CALL_SECONDS
    present = store.add("present", 1)
    while present < size and time.monotonic() < deadline:
        time.sleep(0.1)
        present = store.add("present", 0)
    return store.compare_set("all came", "", str(present >= size)) == b"True"  # The first to say decides for all.


@contextmanager
def _blaming_other_rank() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise DataError(
            f"Another rank did not answer: {error}", "Look for its error. Run the command again, and it goes on."
        ) from None
