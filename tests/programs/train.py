"""Trains with a global batch of 6, and checkpoints every step. Rank 1 can be made to die at a step."""

import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from streamdata import Loader, open_dataset
from tests.support.ranks import AUGMENT

shards, run, fatal_step = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3 * 8 * 8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.002, momentum=0.9)
loader = Loader(open_dataset(shards), 6 // world, image_transform=AUGMENT, fields=("image", "label"), num_workers=2)
parts, history = {"model": model, "optimizer": optimizer, "loader": loader}, []
if (run / "checkpoint.pt").exists():
    checkpoint = torch.load(run / "checkpoint.pt", weights_only=True)
    history = checkpoint["history"]
    for name, part in parts.items():
        part.load_state_dict(checkpoint[name])

for epoch in range(loader.state_dict()["epoch"], 2):
    loader.set_epoch(epoch)
    for images, labels in loader:
        if rank == 1 and len(history) == fatal_step:
            os.kill(os.getpid(), signal.SIGKILL)
        loss = (model(images.flatten(1))[:, 0] - labels / 62).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        everyone = [torch.empty_like(labels) for _ in range(world)]
        dist.all_gather(everyone, labels)
        dist.all_reduce(loss := loss.detach() / world)
        history.append({"samples": torch.cat(everyone).tolist(), "loss": loss.item(), "world": world})
        if rank == 0:
            torch.save({"history": history} | {name: part.state_dict() for name, part in parts.items()}, run / "new.pt")
            os.replace(run / "new.pt", run / "checkpoint.pt")
        dist.barrier()
if rank == 0:
    (run / "history.json").write_text(json.dumps(history))
dist.destroy_process_group()
