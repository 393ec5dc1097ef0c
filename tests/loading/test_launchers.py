"""A process's place in the job, from what each launcher sets."""

import os
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from streamdata.cluster import exchange, host, launchers

SRUN = "SLURM_PROCID=5 SLURM_NTASKS=8 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=8"


@pytest.fixture
def launch(monkeypatch):
    def set_variables(variables):
        for name, _, value in (variable.partition("=") for variable in variables.split()):
            monkeypatch.setenv(name, value)

    return set_variables


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ("", (0, 1)),
        (f"RANK=13 WORLD_SIZE=64 {SRUN}", (13, 64)),  # A torchrun on each node.
        (SRUN, (5, 8)),
        (f"WORLD_SIZE=8 {SRUN}", (5, 8)),
        (f"WORLD_SIZE=1 {SRUN}", (0, 1)),
        ("SLURM_PROCID=0 SLURM_NTASKS=8", (0, 1)),  # The batch script itself.
        ("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_STEP_ID=3 SLURM_STEP_NUM_TASKS=1", (0, 1)),
        (f"OMPI_COMM_WORLD_RANK=20 OMPI_COMM_WORLD_SIZE=32 {SRUN}", (20, 32)),
        ("PMI_RANK=1 PMI_SIZE=2", (1, 2)),
        ("WORLD_SIZE=4 NODE_RANK=0 LOCAL_RANK=3", (3, 4)),  # Lightning's own launcher.
    ],
)
def test_the_rank_is_the_innermost_launchers(launch, variables, place):
    launch(variables)
    assert host.rank_and_world(None, None) == place
    assert host.rank_and_world(None, 1) == (0, 1)
    assert host.rank_and_world(2, 3) == (2, 3)


@pytest.mark.parametrize(
    ("variables", "world_size"),
    [
        ("WORLD_SIZE=4", None),
        ("RANK=2", None),
        (f"WORLD_SIZE=64 {SRUN}", None),
        ("WORLD_SIZE=16 NODE_RANK=1 LOCAL_RANK=3", None),
        ("", 4),
        ("RANK=1 WORLD_SIZE=8", 4),
    ],
)
def test_a_rank_in_doubt_is_never_guessed(launch, variables, world_size):
    launch(variables)
    with pytest.raises(ValueError, match="rank="):
        host.rank_and_world(None, world_size)


def test_a_share_that_only_the_launcher_implies_is_announced_once(launch, caplog):
    launch(SRUN)
    launchers._announce.cache_clear()
    for _ in range(2):
        host.rank_and_world(None, None)
    assert caplog.text.count("Slurm started this process as rank 5 of 8") == 1


@pytest.mark.parametrize(
    ("variables", "affinity", "ranks", "cores"),
    [
        ("", 96, 1, 96),
        ("LOCAL_WORLD_SIZE=8", 96, 8, 12),
        ("SLURM_TASKS_PER_NODE=8(x4)", 96, 8, 12),
        ("SLURM_TASKS_PER_NODE=8(x4)", 12, 8, 12),  # Each task is bound to its own cores.
        ("SLURM_TASKS_PER_NODE=8(x2),4 SLURM_NODEID=2", 96, 4, 24),
        ("SLURM_TASKS_PER_NODE=8 SLURM_CPUS_ON_NODE=16", 16, 8, 2),
        ("SLURM_NTASKS_PER_NODE=8 SLURM_CPUS_PER_TASK=6", 96, 8, 6),
        ("SLURM_NTASKS_PER_NODE=1 SLURM_CPUS_PER_TASK=48 LOCAL_WORLD_SIZE=8", 48, 8, 6),
        ("OMPI_COMM_WORLD_LOCAL_SIZE=4 SLURM_TASKS_PER_NODE=1(x8)", 96, 4, 24),
    ],
)
def test_the_ranks_of_a_node_share_its_cores(launch, monkeypatch, variables, affinity, ranks, cores):
    launch(variables)
    monkeypatch.setattr(host, "_affinity", lambda: affinity)
    monkeypatch.setattr(host, "_quotas", list)
    monkeypatch.setattr(os, "cpu_count", lambda: 96)
    assert (host.ranks_per_node(64), host.allotted_cpus()) == (ranks, cores)


@pytest.mark.parametrize(
    ("values_on", "group_on", "current", "chosen"),
    [("cuda:2", "cuda:1", 0, "cuda:2"), (None, "cuda:1", 0, "cuda:1"), (None, None, 0, "3"), (None, None, 5, "None")],
)
def test_nccl_is_given_this_ranks_gpu(launch, monkeypatch, values_on, group_on, current, chosen):
    """Only the choice: CUDA is stood in for."""
    launch("LOCAL_RANK=3")
    monkeypatch.setattr(torch.distributed, "get_backend", lambda group: "nccl")
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    group = SimpleNamespace(bound_device_id=group_on)
    with exchange._on_own_gpu(group, values_on and torch.device(values_on)) as device:
        assert str(device) == chosen
