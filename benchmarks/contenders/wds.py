"""webdataset, with Pillow and torchvision in a `DataLoader`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import webdataset

from benchmarks.contenders import Job
from benchmarks.contenders.pillow import epochs_of, transform_for


def pipeline(job: Job) -> Any:
    shards = job.source if "://" in job.source else sorted(map(str, Path(job.source).glob("*.tar")))
    samples = webdataset.WebDataset(shards, shardshuffle=100 * job.shuffle).shuffle(1000 * job.shuffle)
    return samples.decode("pil").to_tuple("jpg", "txt", "__key__").map_tuple(transform_for(job.crop), None, None)


def epochs(job: Job) -> Iterator[Any]:
    return epochs_of(pipeline(job), job)
