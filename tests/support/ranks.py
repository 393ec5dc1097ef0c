"""Several ranks: as loaders side by side in this process, or as real processes under torchrun."""

import subprocess
import sys
from itertools import islice
from pathlib import Path

import torch

from streamdata import ImageTransform, Loader, RandomResizedCrop

ROOT = Path(__file__).parents[2]
AUGMENT = ImageTransform(8, crop=RandomResizedCrop(), flip=0.5)


def loaders(data, batch_size, world_size, **options):
    options = {"fields": ("label",), "num_workers": 0, **options}
    return [Loader(data, batch_size, rank=rank, world_size=world_size, **options) for rank in range(world_size)]


def global_batches(ranks, steps=None):
    """For each step, the ranks' tensors end to end, as lists."""
    passes = [list(islice(loader, steps)) for loader in ranks]
    return [[torch.cat(column).tolist() for column in zip(*step)] for step in zip(*passes, strict=True)]


def labels(ranks, steps=None):
    return [label for batch in global_batches(ranks, steps) for label in batch[0]]


def torchrun(processes, *arguments, check=True):
    command = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command += ["--local-addr=127.0.0.1", f"--nproc-per-node={processes}", *map(str, arguments)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=240)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result
