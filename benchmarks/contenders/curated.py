"""Loading with a filter and a joined caption, keeping a tenth, and Parquet shards: by us and by the peers."""

import json
from collections.abc import Iterator
from typing import Any

from benchmarks.contenders import SIZE, Job
from benchmarks.contenders.pillow import epochs_of, transform_for


def _ours(job: Job) -> Iterator[Any]:
    from streamdata import ImageTransform, Loader, open_dataset

    options = job.options
    data = open_dataset(job.source, text=options.get("text"))
    if "join" in options:
        data = data.join(options["join"], on="uid")
    if "where" in options:
        data = data.where(options["where"])
    fields = ("image", "text", options.get("field", "key"))
    loader = Loader(data, job.batch_size, fields=fields, image_transform=ImageTransform(SIZE), num_workers=job.workers)
    yield (images for images, _, _ in loader.stream())


def _webdataset(job: Job) -> Iterator[Any]:
    """It selects before it decodes, which is its best case."""
    import glob

    import webdataset

    shards = sorted(glob.glob(f"{job.source}/*.tar"))
    samples = webdataset.WebDataset(shards, shardshuffle=len(shards))
    samples = samples.select(lambda sample: json.loads(sample["json"])["similarity"] >= job.options["least"])
    samples = samples.shuffle(1000).decode("pil").to_tuple("jpg", "txt").map_tuple(transform_for(job.crop), str)
    return epochs_of(samples, job)


def _datasets(job: Job) -> Iterator[Any]:
    import glob

    import datasets

    transform = transform_for(job.crop)
    rows = datasets.IterableDataset.from_parquet(sorted(glob.glob(f"{job.source}/*.parquet")))
    rows = rows.shuffle(buffer_size=1000).map(lambda row: {"image": transform(row["image"].convert("RGB"))})
    return epochs_of(rows, job, collate_fn=_images_and_texts)


def _images_and_texts(rows: list[dict[str, Any]]) -> Any:
    from torch.utils.data import default_collate

    return default_collate([(row["image"], row["text"]) for row in rows])


def epochs(job: Job) -> Iterator[Any]:
    loaders = {"streamdata": _ours, "webdataset": _webdataset, "datasets": _datasets}
    return loaders[job.options.get("loader", "streamdata")](job)
