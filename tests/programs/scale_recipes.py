"""Run under torchrun on 4 ranks, in a folder with the data: the first two snippets of docs/scale.md."""

import os
import re
import sys
from pathlib import Path

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from tests.support.ranks import AUGMENT, ROOT

training, parallel, *_ = re.findall(r"(?ms)^```python\n(.*?)^```", (ROOT / "docs/scale.md").read_text())
os.chdir(sys.argv[1])
page = {}
exec(training + parallel, page)

mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
data = page["loader"].dataset
loader = page["loader_for"](data, mesh, fields=("label", "image"), image_transform=AUGMENT, drop_last=False)
own = [(labels.tolist(), images.sum().item()) for labels, images in loader]
dist.all_gather_object(partners := [None, None], own, mesh.get_group("tp"))
assert partners[0] == partners[1]
seen = [label for labels, _ in own for label in labels]
assert loader.gather(seen, mesh.get_group("dp")) == list(range(len(data)))
Path(f"finished-{dist.get_rank()}").touch()
dist.barrier()
dist.destroy_process_group()
