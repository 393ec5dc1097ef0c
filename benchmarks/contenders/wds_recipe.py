"""webdataset on a recipe, with Pillow and torchvision in a `DataLoader`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import webdataset

from benchmarks.contenders import Job, recipes
from benchmarks.contenders.pillow import epochs_of


def epochs(job: Job) -> Iterator[Any]:
    recipe = job.options["recipe"]
    prepare = recipes.Preparation(recipe, recipes.for_pillow(recipe))
    shards = sorted(map(str, Path(job.source).glob("*.tar")))
    samples = webdataset.WebDataset(shards, shardshuffle=100).shuffle(1000).decode("pil")
    return epochs_of(samples.map(lambda sample: prepare(sample["jpg"], sample["txt"])), job)
