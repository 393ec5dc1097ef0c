"""The recipes in the operators of DALI's CPU pipeline."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from nvidia.dali import fn, pipeline_def, types
from nvidia.dali.auto_aug import rand_augment

from benchmarks.contenders import MEAN, SIZE, STD, Job, recipes

_RESIZING = {"interp_type": types.INTERP_CUBIC, "antialias": True}


def _coin(chance: float) -> Any:
    return fn.random.coin_flip(probability=chance, dtype=types.BOOL)


def _decoded_random_crop(data: Any, least_area: float) -> Any:
    images = fn.decoders.image_random_crop(data, random_area=[least_area, 1.0], num_attempts=10)
    return fn.resize(images, size=[SIZE, SIZE], **_RESIZING)


def _jitter_and_grey(images: Any, brightness: float, contrast: float, saturation: float, hue: float) -> Any:
    if _coin(0.8):
        images = fn.color_twist(
            images,
            brightness=fn.random.uniform(range=[1 - brightness, 1 + brightness]),
            contrast=fn.random.uniform(range=[1 - contrast, 1 + contrast]),
            saturation=fn.random.uniform(range=[1 - saturation, 1 + saturation]),
            hue=fn.random.uniform(range=[-360 * hue, 360 * hue]),
        )
    if _coin(0.2):
        images = fn.saturation(images, saturation=0)
    return images


def _contrastive(images: Any, size: int, area: list[float], kernel_size: int) -> Any:
    images = fn.random_resized_crop(images, size=[size, size], random_area=area, **_RESIZING)
    images = _jitter_and_grey(images, 0.4, 0.4, 0.2, 0.1)
    if _coin(0.5):
        images = fn.gaussian_blur(images, window_size=kernel_size, sigma=fn.random.uniform(range=[0.1, 2]))
    if _coin(0.2):
        solarized = [min(level, 255 - level) for level in range(256)]
        images = fn.lookup_table(images, keys=list(range(256)), values=solarized, dtype=types.UINT8)
    return _normalised(images, size, mirror=fn.random.coin_flip())


def _normalised(images: Any, size: int = SIZE, mirror: Any = 0) -> Any:
    mean, std = ([255 * value for value in values] for values in (MEAN, STD))
    return fn.crop_mirror_normalize(images, crop=[size, size], mirror=mirror, mean=mean, std=std, dtype=types.FLOAT)


def _views(recipe: str, data: Any) -> list[Any]:
    if recipe == "bare":
        return [_normalised(fn.resize(fn.decoders.image(data), resize_shorter=SIZE, **_RESIZING))]
    if recipe == "open_clip":
        return [_normalised(_decoded_random_crop(data, 0.9))]
    if recipe == "jitter":
        return [_normalised(_jitter_and_grey(_decoded_random_crop(data, 0.9), 0.32, 0.32, 0.32, 0.08))]
    if recipe == "siglip":
        return [_normalised(fn.resize(fn.decoders.image(data), size=[SIZE, SIZE], **_RESIZING))]
    if recipe == "randaugment":
        images = _decoded_random_crop(data, 0.08)
        images = rand_augment.rand_augment(images, 2, 10, shape=[SIZE, SIZE], interp_type=types.INTERP_NN)
        return [_normalised(images, mirror=fn.random.coin_flip())]
    images = fn.decoders.image(data)
    return [_contrastive(images, SIZE, [0.4, 1.0], 23), _contrastive(images, 96, [0.05, 0.4], 9)]


@pipeline_def(enable_conditionals=True)
def _pipeline(job: Job) -> Any:
    shards = sorted(map(str, Path(job.source).glob("*.tar")))
    data, captions = fn.readers.webdataset(paths=shards, ext=["jpg", "txt"], random_shuffle=True, initial_fill=1000)
    return (*_views(job.options["recipe"], data), captions)


def _batches(job: Job) -> Iterator[Any]:
    tokenizer = recipes.tokenizer_of(job.options["recipe"])
    pipeline = _pipeline(job, batch_size=job.batch_size, num_threads=job.workers, device_id=None)
    pipeline.build()
    while True:
        images, *_, captions = pipeline.run()
        if tokenizer:
            tokenizer([captions.at(row).tobytes().decode() for row in range(job.batch_size)])
        yield np.asarray(images.as_tensor())


def epochs(job: Job) -> Iterator[Any]:
    yield _batches(job)
