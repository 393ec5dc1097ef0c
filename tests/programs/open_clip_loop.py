"""Trains an epoch with the loop of whichever open_clip is on the path, and prints its version and the steps."""

import sys

import open_clip
import torch
from open_clip_train import params, train

from streamdata import Loader, open_clip_data, open_dataset

args = params.parse_args(["--precision", "fp32", "--batch-size", "8", "--device", "cpu", "--skip-scheduler"])
vars(args).update(distributed=False, distill=False, world_size=1, rank=0, local_rank=0, wandb=False, trackio=False)
tiny = {"layers": 1, "width": 64}
model = open_clip.CLIP(16, {**tiny, "image_size": 16, "patch_size": 8}, {**tiny, "heads": 1}, output_dict=True)
optimizer = torch.optim.Adam(model.parameters())
takes_dicts = hasattr(train, "TrainState")
loader = Loader(
    open_dataset(sys.argv[1]),
    8,
    image_transform=open_clip.image_transform(16, is_train=True),
    text_transform=open_clip.SimpleTokenizer(),
    **({"fields": {"image": "image", "text": "text"}} if takes_dicts else {}),
)
data = {"train": open_clip_data(loader)}
if takes_dicts:
    train.train_one_epoch(train.TrainState(open_clip.create_task(args, model=model), optimizer, epoch=3), data, args)
else:
    train.train_one_epoch(model, data, open_clip.ClipLoss(), 3, optimizer, None, None, None, args)
print(takes_dicts, int(optimizer.state[model.logit_scale]["step"]), loader.state_dict()["epoch"])
