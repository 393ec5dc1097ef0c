"""streamdata with squares, patches or buckets."""

from collections.abc import Iterator
from typing import Any

from benchmarks.contenders import Job
from streamdata import AspectBuckets, CenterCrop, ImageTransform, Loader, Patches, RandomResizedCrop, open_dataset


def epochs(job: Job) -> Iterator[Any]:
    options = job.options
    size: Any = options.get("side")
    if "patches" in options:
        size = Patches(16, options["patches"])
    elif "area" in options:
        size = AspectBuckets(options["area"])
    crop = RandomResizedCrop(scale=(0.9, 1)) if job.crop == "random" else CenterCrop()
    transform = ImageTransform(size, crop=crop)
    data = open_dataset(job.source)
    loader = Loader(data, job.batch_size, image_transform=transform, fields=("image", "text"), num_workers=job.workers)
    yield (images["patches"] if "patches" in options else images for images, _ in loader.stream())
