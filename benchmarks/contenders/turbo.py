"""TurboLoader's fused path. It reads one tar, gives no captions, and squeezes where others crop the centre."""

from collections.abc import Iterator
from itertools import count
from typing import Any

import turboloader

from benchmarks.contenders import MEAN, SIZE, STD, Job


def epochs(job: Job) -> Iterator[Any]:
    loader = turboloader.DataLoader(
        job.source,
        batch_size=job.batch_size,
        num_workers=job.workers,
        image_size=SIZE,
        output_format="pytorch",
        transform=turboloader.Normalize(list(MEAN), list(STD)),
        shuffle=job.shuffle,
        train_aug=job.crop == "random",
        antialias=job.options["antialias"],
    )
    for epoch in count():
        loader.set_epoch(epoch)
        yield (images for images, _ in loader)
