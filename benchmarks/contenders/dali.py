"""NVIDIA DALI's CPU pipeline, with its fused crop-and-decode for training."""

from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from nvidia.dali import fn, pipeline_def, types

from benchmarks.contenders import MEAN, SIZE, STD, Job


@pipeline_def
def _pipeline(job: Job) -> Any:
    shards = sorted(map(str, Path(job.source).glob("*.tar")))
    data, _ = fn.readers.webdataset(paths=shards, ext=["jpg", "txt"], random_shuffle=job.shuffle, initial_fill=1000)
    resizing = {"interp_type": types.INTERP_CUBIC, "antialias": True}
    if job.crop == "random":
        images = fn.decoders.image_random_crop(data, random_area=[0.08, 1.0], num_attempts=10)
        images, mirror = fn.resize(images, size=[SIZE, SIZE], **resizing), fn.random.coin_flip()
    else:
        images, mirror = fn.resize(fn.decoders.image(data), resize_shorter=SIZE, **resizing), 0
    mean, std = ([255 * value for value in values] for values in (MEAN, STD))
    return fn.crop_mirror_normalize(images, crop=[SIZE, SIZE], mirror=mirror, mean=mean, std=std, dtype=types.FLOAT)


def epochs(job: Job) -> Iterator[Any]:
    pipeline = _pipeline(job, batch_size=job.batch_size, num_threads=job.workers, device_id=None)
    pipeline.build()
    # A view of DALI's own buffer, which spares it the copy that its PyTorch iterator makes.
    yield (np.asarray(pipeline.run()[0].as_tensor()) for _ in count())
