"""FFCV 1.0.2. Run as a script, this writes a file with FFCV's own writer, and prints the seconds taken."""

import json
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
from ffcv import DatasetWriter, Loader, transforms
from ffcv.fields import IntField, RGBImageField, decoders
from ffcv.loader import OrderOption
from torchvision.datasets import ImageFolder

from benchmarks.contenders import MEAN, SIZE, STD, Job


def epochs(job: Job) -> Iterator[Any]:
    if job.crop == "random":
        crop = [decoders.RandomResizedCropRGBImageDecoder((SIZE, SIZE)), transforms.RandomHorizontalFlip()]
    else:
        crop = [decoders.CenterCropRGBImageDecoder((SIZE, SIZE), ratio=1)]
    dtype = np.dtype(job.options.get("dtype", "float32")).type
    normalise = transforms.NormalizeImage(255 * np.array(MEAN), 255 * np.array(STD), dtype)
    pipelines = {
        "image": [*crop, normalise, transforms.ToTensor(), transforms.ToTorchImage()],
        "label": [decoders.IntDecoder(), transforms.ToTensor()],
    }
    order = OrderOption.RANDOM if job.shuffle else OrderOption.SEQUENTIAL
    loader = Loader(job.source, job.batch_size, job.workers, os_cache=True, order=order, pipelines=pipelines)
    while True:
        yield (images for images, _ in loader)


if __name__ == "__main__":
    folder, path, workers, settings = sys.argv[1:]
    dataset, start = ImageFolder(folder), time.perf_counter()
    fields = {"image": RGBImageField(**json.loads(settings)), "label": IntField()}
    DatasetWriter(path, fields, page_size=1 << 25, num_workers=int(workers)).from_indexed_dataset(dataset)
    print(time.perf_counter() - start)
