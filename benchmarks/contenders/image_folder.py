"""torchvision's `ImageFolder` and transforms in a `DataLoader`."""

from collections.abc import Iterator
from typing import Any

from torchvision.datasets import ImageFolder

from benchmarks.contenders import Job
from benchmarks.contenders.pillow import epochs_of, transform_for


def epochs(job: Job) -> Iterator[Any]:
    return epochs_of(ImageFolder(job.source, transform_for(job.crop)), job, shuffle=True)
