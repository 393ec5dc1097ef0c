"""What the loaders that are built on Pillow and torchvision share."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader
from torchvision import transforms as T

from benchmarks.contenders import MEAN, SIZE, STD, Job

BICUBIC = T.InterpolationMode.BICUBIC


def transform_for(crop: str) -> T.Compose:
    if crop == "random":
        steps = [T.RandomResizedCrop(SIZE, interpolation=BICUBIC), T.RandomHorizontalFlip()]
    else:
        steps = [T.Resize(SIZE, BICUBIC), T.CenterCrop(SIZE)]
    return T.Compose([*steps, T.ToTensor(), T.Normalize(MEAN, STD)])


def epochs_of(dataset: Any, job: Job, **options: Any) -> Iterator[Any]:
    loader = DataLoader(dataset, job.batch_size, num_workers=job.workers, persistent_workers=True, **options)
    while True:
        yield (batch[0] for batch in loader)
