"""Run under torchrun on 2 ranks: `HfTrainer`, then the documented recipe for Accelerate."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from accelerate import Accelerator

from streamdata import Loader, open_dataset
from tests.recipes.test_hugging_face import check_evaluation, trainer_for

shards, folder = sys.argv[1], Path(sys.argv[2])
trainer = trainer_for(shards, folder / "run", batch_size=4)
trainer.train()
np.save(folder / f"seen{trainer.args.process_index}.npy", trainer.model.seen)
check_evaluation(trainer, shards, batch_size=4)
check_evaluation(trainer, shards, batch_size=1, samples=5)  # One rank's last batch is empty.

accelerator = Accelerator(cpu=True, step_scheduler_with_optimizer=False)
loader = accelerator.prepare(Loader(open_dataset(shards), 4, fields="label", num_workers=0))
optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=len(loader))
optimizer, scheduler = accelerator.prepare(optimizer, scheduler)
rates = []
for _ in loader:
    optimizer.step()
    scheduler.step()
    rates += scheduler.get_last_lr()
assert accelerator.num_processes == 2
assert rates == pytest.approx([1 - step / 7 for step in range(1, 8)])
print("finished")
