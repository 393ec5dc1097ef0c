"""What this process has to work with: cores, memory, and its place in the job."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist

from streamdata.errors import whole_number

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def usable_cpus() -> int:
    """The least of the affinity and of any container's quota."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for quota, period in (*_cgroup("", "cpu.max"), *_cgroup("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")):
        if quota.isdigit():
            limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)


def allotted_cpus() -> int:
    """This rank's part of the usable cores."""
    if (per_task := os.environ.get("SLURM_CPUS_PER_TASK", "")).isdigit():
        return min(int(per_task), usable_cpus())
    return max(1, usable_cpus() // ranks_per_node(rank_and_world(None, None)[1]))


def memory_bytes() -> int:
    limits = [*_cgroup("", "memory.max"), *_cgroup("memory", "memory.limit_in_bytes")]
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(int(limit) for [limit] in limits if limit.isdigit())])


def rank_and_world(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        found = dist.get_rank(), dist.get_world_size()
    else:
        found = int(os.environ.get("RANK") or 0), int(os.environ.get("WORLD_SIZE") or 1)
    world_size = whole_number("world_size", found[1] if world_size is None else world_size, 1)
    rank = whole_number("rank", (0 if world_size == 1 else found[0]) if rank is None else rank)
    if rank >= world_size:
        raise ValueError(f"rank must be below world_size, and {rank} is not below {world_size}.")
    return rank, world_size


def ranks_per_node(world_size: int) -> int:
    """As torchrun, Slurm or Open MPI tell it. Otherwise each rank is taken for a node."""
    names = ("LOCAL_WORLD_SIZE", "SLURM_NTASKS_PER_NODE", "OMPI_COMM_WORLD_LOCAL_SIZE")
    told = (int(value) for name in names if (value := os.environ.get(name, "")).isdigit())
    return max(1, min(next(told, 1), world_size))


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
