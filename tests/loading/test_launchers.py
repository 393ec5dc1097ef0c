"""A process's place in the job, from what each launcher sets."""

import os

import pytest

from streamdata.cluster import host, launchers
from tests.support.shards import write

SRUN = "SLURM_PROCID=5 SLURM_NTASKS=8 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=8"
STEP = "SLURM_STEP_ID=0 SLURM_PROCID=0"
SBATCH = "SLURM_PROCID=0 SLURM_NTASKS=16 SLURM_TASKS_PER_NODE=16"
SALLOC = "SLURM_PROCID=0 SLURM_STEP_ID=4294967290 SLURM_STEP_NUM_TASKS=1 SLURM_STEP_TASKS_PER_NODE=1"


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
        (f"{SALLOC} SLURM_NTASKS=8", (0, 1)),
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


@pytest.fixture
def node(tmp_path, monkeypatch):
    """Makes this a machine of 128 cores, where the process has a mask of some size and a control group's files."""

    def set_up(mask, files=()):
        monkeypatch.setattr(os, "cpu_count", lambda: 128)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(mask)), raising=False)
        monkeypatch.setattr(host, "_CGROUPS", tmp_path)
        monkeypatch.setattr(host, "_MEMBERSHIP", write(tmp_path / "membership", "3:cpuset:/job\n0::/job/step"))
        for name, text in dict(files).items():
            write(tmp_path / name, text)

    return set_up


@pytest.mark.parametrize(
    ("variables", "ranks"),
    [
        ("", 1),
        ("LOCAL_WORLD_SIZE=8", 8),
        (f"{STEP} SLURM_TASKS_PER_NODE=8(x4)", 8),
        (f"{STEP} SLURM_TASKS_PER_NODE=8(x2),4 SLURM_NODEID=2", 4),
        (f"{STEP} SLURM_NTASKS_PER_NODE=1 LOCAL_WORLD_SIZE=8", 8),
        ("OMPI_COMM_WORLD_LOCAL_SIZE=4 SLURM_TASKS_PER_NODE=1(x8)", 4),
    ],
)
def test_the_launcher_tells_how_many_ranks_a_node_has(launch, variables, ranks):
    launch(variables)
    assert host.ranks_per_node(64) == ranks


@pytest.mark.parametrize(
    ("variables", "mask", "cores"),
    [
        ("", 128, 128),
        ("", 6, 6),
        ("LOCAL_WORLD_SIZE=8", 128, 16),
        ("LOCAL_WORLD_SIZE=8", 64, 16),  # Four ranks to a socket.
        ("LOCAL_WORLD_SIZE=8", 32, 16),  # Two ranks to a NUMA node.
        ("LOCAL_WORLD_SIZE=8", 12, 12),  # Each on its own cores.
        ("OMPI_COMM_WORLD_LOCAL_SIZE=4 SLURM_TASKS_PER_NODE=1(x8)", 64, 32),
        (f"{STEP} SLURM_TASKS_PER_NODE=8(x4)", 128, 16),
        (f"{STEP} SLURM_TASKS_PER_NODE=8(x2),4 SLURM_NODEID=2", 128, 32),
        (f"{STEP} SLURM_TASKS_PER_NODE=8 SLURM_CPUS_ON_NODE=16", 16, 2),
        (f"{STEP} SLURM_NTASKS_PER_NODE=8 SLURM_CPUS_PER_TASK=6", 128, 6),
        (f"{STEP} SLURM_STEP_TASKS_PER_NODE=8 SLURM_CPUS_PER_TASK=11 SLURM_CPUS_ON_NODE=96", 12, 11),
        (f"{STEP} SLURM_STEP_TASKS_PER_NODE=8 SLURM_CPUS_PER_TASK=6 WORLD_SIZE=1", 48, 6),  # Separate runs.
        (f"{STEP} SLURM_NTASKS_PER_NODE=1 SLURM_CPUS_PER_TASK=48 LOCAL_WORLD_SIZE=8", 48, 6),
        (f"{STEP} SLURM_NTASKS_PER_NODE=2 SLURM_CPUS_PER_TASK=48 LOCAL_WORLD_SIZE=4 TORCHELASTIC_RUN_ID=a", 48, 12),
        (f"{SBATCH} SLURM_CPUS_ON_NODE=16", 16, 16),  # Plain `python train.py` in a batch script.
        (f"{SBATCH} SLURM_CPUS_PER_TASK=2", 32, 32),
        (f"{SBATCH} SLURM_CPUS_ON_NODE=16 WORLD_SIZE=4", 16, 4),  # Lightning starts four ranks there.
        (f"{SBATCH} SLURM_CPUS_ON_NODE=16 LOCAL_WORLD_SIZE=2 TORCHELASTIC_RUN_ID=a", 16, 8),
        ("SLURM_PROCID=0 SLURM_TASKS_PER_NODE=128 SLURM_CPUS_ON_NODE=128", 128, 128),  # sbatch --exclusive
        (f"{SALLOC} SLURM_TASKS_PER_NODE=8 SLURM_CPUS_PER_TASK=4 SLURM_CPUS_ON_NODE=32", 32, 32),
    ],
)
def test_the_ranks_of_a_node_share_its_cores(launch, node, variables, mask, cores):
    launch(variables)
    node(mask)
    assert host.allotted_cpus() == cores


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"job/cpuset.cpus.effective": "0-15,64-78,80\n"}, 4),
        ({"cpuset/job/cpuset.effective_cpus": "0-63\n"}, 8),
        ({"job/cpu.max": "2400000 100000", "job/step/cpu.max": "max 100000"}, 3),
    ],
)
def test_the_ranks_of_a_container_share_only_its_cores(launch, node, files, cores):
    launch("LOCAL_WORLD_SIZE=8")
    node(32, files)
    assert host.allotted_cpus() == cores


def test_a_cut_in_workers_is_logged_once(node, caplog):
    node(6)
    host._log_cut.cache_clear()
    assert [host.workers_allowed(asked) for asked in (0, 6, 8, 8)] == [0, 6, 6, 6]
    assert len(caplog.records) == 1
    assert "num_workers is cut from 8 to 6" in caplog.text
