"""The recipes of docs/scale.md, on real ranks."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import torch

from tests.support.ranks import ROOT, torchrun
from tests.support.shards import write, write_shards

PAGE = (ROOT / "docs/scale.md").read_text()
SRUN = """#!/bin/bash
shift
export SLURM_NTASKS=2 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_ID=0 SLURM_TASKS_PER_NODE=2 SLURM_NODEID=0
SLURM_PROCID=1 SLURM_LOCALID=1 "$@" &
SLURM_PROCID=0 SLURM_LOCALID=0 "$@" && wait $!
"""


def snippet(language):
    return re.search(rf"(?ms)^```{language}\n(.*?)^```", PAGE)[1]


def place_in(folder):
    step, state = torch.load(folder / "checkpoint.pt")
    return step, state["epoch"], state["samples_delivered"]


def test_a_job_runs_under_torchrun_with_tensor_parallel_ranks_and_goes_on_under_slurm(tmp_path):
    write_shards(tmp_path / "data/cc3m/cc3m", [50, 50])
    torchrun(4, "-m", "tests.programs.scale_recipes", tmp_path)
    assert len(list(tmp_path.glob("finished-*"))) == 4
    assert place_in(tmp_path) == (20, 6, 64)

    write(tmp_path / "train.py", snippet("python").replace("steps_done + 1, 21", "steps_done + 1, 26"))
    write(tmp_path / "bin/srun", SRUN).chmod(0o755)
    write(tmp_path / "bin/scontrol", "#!/bin/bash\necho 127.0.0.1\n").chmod(0o755)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    path = os.pathsep.join([str(tmp_path / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "MASTER_PORT": str(port), "PYTHONPATH": str(ROOT)}
    subprocess.run(["bash", "-c", snippet("bash")], cwd=tmp_path, env=environment, check=True, timeout=200)
    assert place_in(tmp_path) == (25, 7, 48)  # Two steps of 16 end the epoch, and three begin the next.
