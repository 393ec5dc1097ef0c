"""streamdata inside `Trainer.fit`, with a model that does next to nothing."""

from collections.abc import Callable
from typing import Any

import lightning
import torch

from benchmarks.contenders import Job
from benchmarks.contenders.ours import make_loader


def drive(job: Job, deliver: Callable[[Any], None]) -> None:
    class Idle(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch: Any) -> torch.Tensor:
            deliver(batch[0])
            return self.weight.square()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD(self.parameters(), lr=0.1)

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    lightning.Trainer(accelerator="cpu", max_epochs=-1, enable_checkpointing=False, **quiet).fit(
        Idle(), make_loader(job)
    )
