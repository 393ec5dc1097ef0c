"""Run under torchrun with a rank for each GPU. Any failed assertion fails the job."""

import os
import sys

import pytest
import torch
import torch.distributed as dist

from streamdata import ImageTransform, Loader, open_dataset

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
data = open_dataset(sys.argv[1])
everything = list(range(len(data)))

# `set_device` has not been called, so a collective that took the current device would put every rank on GPU 0.
loader = Loader(data, 4, image_transform=ImageTransform(8), fields=("image", "label"), shuffle=False, device=device)
images, labels = (torch.cat(column) for column in zip(*loader))
gathered = loader.gather(labels)
assert (gathered.device, gathered.tolist()) == (device, everything)

torch.cuda.set_device(device)
loader.verify_ranks()
alone = Loader(data, len(data), image_transform=ImageTransform(8), fields="image", shuffle=False, rank=0, world_size=1)
torch.testing.assert_close(loader.gather(images).cpu(), next(iter(alone)))
assert loader.gather(labels.cpu()).tolist() == everything
assert loader.gather(labels.tolist()) == everything

is_last = dist.get_rank() == dist.get_world_size() - 1
with pytest.raises(ValueError, match="rows"):
    loader.gather(labels[1:] if is_last else labels)
dist.destroy_process_group()
