"""The published recipes, as torchvision pipelines. Every loader is built from these, or restates them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from benchmarks.contenders import MEAN, SIZE, STD

BICUBIC = v1.InterpolationMode.BICUBIC
WITH_TOKENIZER = ("open_clip", "jitter", "siglip")


@dataclass
class View:
    crop: list[Any]
    augment: list[Any]


def views_of(recipe: str, api: Any) -> list[View]:
    """`api` is torchvision's first or second."""

    def random_crop(size: int, scale: tuple[float, float]) -> list[Any]:
        return [api.RandomResizedCrop(size, scale, interpolation=BICUBIC)]

    def jitter_and_grey(*amounts: float) -> list[Any]:
        return [api.RandomApply([api.ColorJitter(*amounts)], p=0.8), api.RandomGrayscale(0.2)]

    def contrastive(size: int, scale: tuple[float, float], kernel_size: int) -> View:
        blur = api.RandomApply([api.GaussianBlur(kernel_size)], p=0.5)
        colour = [*jitter_and_grey(0.4, 0.4, 0.2, 0.1), blur, api.RandomSolarize(128, p=0.2)]
        return View(random_crop(size, scale), [api.RandomHorizontalFlip(), *colour])

    recipes = {
        "bare": [View([api.Resize(SIZE, BICUBIC), api.CenterCrop(SIZE)], [])],
        "open_clip": [View(random_crop(SIZE, (0.9, 1)), [])],
        "jitter": [View(random_crop(SIZE, (0.9, 1)), jitter_and_grey(0.32, 0.32, 0.32, 0.08))],
        "siglip": [View([api.Resize((SIZE, SIZE), BICUBIC)], [])],
        "randaugment": [View(random_crop(SIZE, (0.08, 1)), [api.RandomHorizontalFlip(), api.RandAugment(2, 10)])],
        "two_views": [contrastive(SIZE, (0.4, 1), 23), contrastive(96, (0.05, 0.4), 9)],  # A tenth of the side.
    }
    return recipes[recipe]


def for_pillow(recipe: str) -> list[v1.Compose]:
    ending = [v1.ToTensor(), v1.Normalize(MEAN, STD)]
    return [v1.Compose([*view.crop, *view.augment, *ending]) for view in views_of(recipe, v1)]


def for_tensors(recipe: str, *, is_cropped: bool = False) -> list[v2.Compose]:
    ending = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD, inplace=True)]
    pipelines = []
    for view in views_of(recipe, v2):
        crop = [] if is_cropped else view.crop
        pipelines.append(v2.Compose([*crop, *view.augment, *ending]))
    return pipelines


def tokenizer_of(recipe: str) -> Callable[[Any], Any] | None:
    """CLIP's, also in SigLIP's recipe, since it needs no download."""
    if recipe not in WITH_TOKENIZER:
        return None
    from open_clip.tokenizer import SimpleTokenizer

    return SimpleTokenizer()


class Preparation:
    """A decoded image and its caption, to a tuple of the views and the text."""

    def __init__(self, recipe: str, pipelines: list[Any]) -> None:
        self._pipelines = pipelines
        self._tokenizer = tokenizer_of(recipe)

    def __call__(self, image: Any, caption: str) -> tuple[Any, ...]:
        views = [pipeline(image) for pipeline in self._pipelines]
        if self._tokenizer is None:
            return (*views, caption)
        return (*views, self._tokenizer(caption)[0])
