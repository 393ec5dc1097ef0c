"""One output of a batch, with nothing left to work out: how a sample's value for it is found and transformed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from streamdata.errors import MissingFieldError, SampleError
from streamdata.fields.collate import Stacking, squeezed, stack
from streamdata.fields.field import Transform
from streamdata.formats.decoders import EncodedImage
from streamdata.formats.extensions import IMAGE_EXTENSIONS, kind_of
from streamdata.formats.sources import Source, name_of
from streamdata.imaging.transform import ImageTransform
from streamdata.order.hashing import Ints, Purpose, Words, hash_words, uniform


@dataclass(frozen=True)
class Output:
    name: str  # For messages, and for `like`.
    sources: tuple[Source, ...]
    weights: tuple[float, ...] | None  # Those of a `OneOf`.
    transform: Transform | None
    stream: tuple[Purpose, int]  # Of its random numbers.
    stacking: Stacking

    @property
    def image_transform(self) -> ImageTransform | None:
        """The transform, if the kernel can run it. A subclass that overrides the call is a user's callable."""
        transform = self.transform
        if isinstance(transform, ImageTransform) and type(transform).__call__ is ImageTransform.__call__:
            return transform
        return None

    @property
    def python_transform(self) -> Transform | None:
        """The user's own code."""
        if self.image_transform:
            return self.image_transform.then
        return self.transform

    @property
    def holds_images(self) -> bool:
        """As far as can be told before reading."""
        return self.image_transform is not None or any(is_image_source(name_of(source)) for source in self.sources)

    def keys(self, seed: int, epoch: int, positions: Ints) -> Words:
        """Of the random numbers at each position."""
        purpose, number = self.stream
        return hash_words(purpose, seed, epoch, number, positions)

    def choice_draws(self, keys: Words) -> list[list[float]]:
        """For each position, what `choose` needs."""
        return uniform(hash_words(Purpose.CHOICE, keys), 2).tolist()

    def choose(self, values: Sequence[Any], draws: Sequence[float]) -> Any:
        """Takes the value of each source of a `OneOf`, or None where the sample lacks it."""
        assert self.weights
        usable = []
        for value, weight in zip(values, self.weights):
            if _is_captions(value):
                value = _one_caption(value, draws[1])
            if not _is_empty(value):
                usable.append((value, weight))
        if not usable:
            names = [name_of(source) for source in self.sources]
            if all(value is None for value in values):
                raise MissingFieldError(*names)
            raise SampleError(f"its {' or '.join(names)} is empty")

        remaining = draws[0] * sum(weight for _, weight in usable)
        for value, weight in usable:
            remaining -= weight
            if remaining < 0:
                return value
        return usable[int(draws[0] * len(usable))][0]  # All have the weight 0.

    def apply(self, transform: Callable[[Any], Any], value: Any) -> Any:
        """A tokenizer is called on each caption, and gives a batch of one."""
        if isinstance(value, str):
            return squeezed(transform(value))
        if self.sources == ("texts",) and self.weights is None:
            results = [squeezed(transform(caption)) for caption in value]
            return stack(results, Stacking(dicts=True))
        return transform(value)

    def as_image(self, value: Any) -> Any:
        """What the kernel takes."""
        if isinstance(value, EncodedImage):
            return value.stored
        if isinstance(value, bytes):  # A member whose extension we do not know.
            return value
        if isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.shape[2:] == (3,) and value.size:
            return np.ascontiguousarray(value)
        kind = type(value).__name__
        if isinstance(value, np.ndarray | torch.Tensor):
            kind = f"{value.dtype} array of shape {tuple(value.shape)}"
        raise TypeError(
            f"The field {self.name!r} has an ImageTransform, and its value is a {kind}.\n"
            "That takes an image file, or uint8 pixels of height × width × 3."
        )


def is_image_source(name: str) -> bool:
    return name == "image" or (name.startswith(".") and ":" not in name and kind_of(name) in IMAGE_EXTENSIONS)


def _is_captions(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _one_caption(captions: list[str], draw: float) -> str:
    filled = [caption for caption in captions if caption.strip()]
    return filled[int(draw * len(filled))] if filled else ""


def _is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, EncodedImage):
        return not len(value.stored)
    if isinstance(value, bytes | list | dict):
        return not value
    return value is None
