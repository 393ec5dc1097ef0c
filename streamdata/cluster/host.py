"""What this process has to work with: cores, memory, and its place in the job."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist

from streamdata.cluster import launchers
from streamdata.errors import whole_number

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def usable_cpus() -> int:
    """The least of the affinity and of any container's quota."""
    return min([_affinity(), *_quotas()])


def allotted_cpus() -> int:
    """This rank's part of the usable cores, which it shares with the node's other ranks."""
    ranks = launchers.processes_on_node()
    cores = _affinity()
    on_node = launchers.slurm_cpus_on_node() or os.cpu_count() or cores
    is_bound_to_its_own = cores * ranks <= on_node
    if not is_bound_to_its_own:
        cores = min(cores, launchers.slurm_cpus_on_node() or cores) // ranks
    for quota in _quotas():
        cores = min(cores, quota // ranks)
    return max(1, cores)


def memory_bytes() -> int:
    limits = [*_cgroup("", "memory.max"), *_cgroup("memory", "memory.limit_in_bytes")]
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(int(limit) for [limit] in limits if limit.isdigit())])


def rank_and_world(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """What is left open comes from the process group, else from the launcher. A rank is never guessed."""
    if world_size is not None:
        world_size = whole_number("world_size", world_size, 1)
    if rank is None and world_size == 1:
        rank = 0
    if rank is None or world_size is None:
        found = _place_in_job()
        if world_size is None:
            world_size = whole_number("world_size", found.world_size, 1)
        if rank is None and world_size != found.world_size:
            raise ValueError(
                f"world_size is {world_size}, but the job has {found.world_size} rank(s), so this process's rank "
                "among them is not known.\nPass rank= too."
            )
        if rank is None:
            rank = found.rank
    rank = whole_number("rank", rank)
    if rank >= world_size:
        raise ValueError(f"rank must be below world_size, and {rank} is not below {world_size}.")
    return rank, world_size


def ranks_per_node(world_size: int) -> int:
    """As the launcher tells it. Otherwise each rank is taken for a node."""
    return min(launchers.processes_on_node(), world_size)


def _place_in_job() -> launchers.Place:
    if dist.is_available() and dist.is_initialized():
        return launchers.Place(dist.get_rank(), dist.get_world_size())
    return launchers.place_in_job()


def _affinity() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _quotas() -> Iterator[int]:
    """In cores."""
    for quota, period in (*_cgroup("", "cpu.max"), *_cgroup("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")):
        if quota.isdigit():
            yield math.ceil(int(quota) / int(period))


def _cgroup(controller: str, *names: str) -> Iterator[list[str]]:
    """The words of some files, for this process's control group and each above it. "" is version 2."""
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                group = Path(path.lstrip("/"))
                for level in (group, *group.parents):
                    with suppress(OSError):
                        folder = _CGROUPS / controller / level
                        yield [word for name in names for word in (folder / name).read_text().split()]
