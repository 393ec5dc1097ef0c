"""The plain recipe: torchdata 0.9's datapipes, Pillow and torchvision in a `DataLoader`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from PIL import Image
from torchdata.datapipes.iter import FileLister, FileOpener

from benchmarks.contenders import Job
from benchmarks.contenders.pillow import epochs_of, transform_for


def _triple(transform: Any, item: dict[str, Any]) -> tuple[Any, str, str]:
    return transform(Image.open(item[".jpg"]).convert("RGB")), item[".txt"].read().decode(), item["__key__"]


def epochs(job: Job) -> Iterator[Any]:
    samples = FileOpener(FileLister(job.source, "*.tar"), mode="b").load_from_tar().webdataset()
    pipe = samples.shuffle(buffer_size=1000).sharding_filter().map(partial(_triple, transform_for(job.crop)))
    return epochs_of(pipe, job, shuffle=job.shuffle)
