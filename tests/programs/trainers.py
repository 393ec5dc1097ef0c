"""Run under torchrun on 2 ranks: Lightning's DDP, then Accelerate."""

import sys

import torch.distributed as dist
from accelerate import Accelerator

from streamdata import Loader
from streamdata.recipes import lightning
from tests.recipes.test_lightning import Recorder, module, trainer

export = lightning.write_ffcv_dataset
lightning.write_ffcv_dataset = lambda *arguments, **options: print("exporting") or export(*arguments, **options)
data, model = module(sys.argv[1]), Recorder()
trainer(max_epochs=1, devices=2, strategy="ddp").fit(model, datamodule=data)
dist.all_gather_object(seen := [None, None], model.labels("train"))
assert sorted(seen[0] + seen[1]) == [0] * 8 + [1] * 8 + [2] * 8

accelerator = Accelerator(cpu=True)
loader = accelerator.prepare(Loader(data.train_dataloader().dataset, 4, fields="index"))
indices = [index for batch in loader for index in accelerator.gather(batch).tolist()]
assert (accelerator.num_processes, len(loader), sorted(indices)) == (2, 3, list(range(24)))
accelerator.register_for_checkpointing(loader)
accelerator.save_state(f"{sys.argv[1]}/checkpoint")
accelerator.wait_for_everyone()
loader.set_epoch(5)
accelerator.load_state(f"{sys.argv[1]}/checkpoint")
assert (loader.state_dict()["epoch"], loader.state_dict()["samples_delivered"]) == (0, 24)
print("finished")
