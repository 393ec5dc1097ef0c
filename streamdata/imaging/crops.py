"""Which part of an image becomes the output, for many images at once.

A geometry row is (start, length, resized, offset) along x, the same along y, and whether to flip:
`length` pixels from `start` are resized to `resized`, and the output begins at `offset` among those.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamdata.order.hashing import Ints, Words, uniform

Geometry = NDArray[np.int32]
Sizes = NDArray[np.int32]  # A row of width and height for each image.

FLIP = 8
# The streams of random numbers that one key gives.
CROP_STREAM, FLIP_STREAM, AUGMENT_STREAM = range(3)

_TRIES = 10


@dataclass(frozen=True)
class CenterCrop:
    """Resizes the short side to `size / ratio`, and keeps the central square. Rounds as torchvision does."""

    ratio: float = 1.0

    def __post_init__(self) -> None:
        if not 0 < self.ratio <= 1:
            raise ValueError(f"A centre crop's ratio is above 0 and at most 1, such as 224 / 256, not {self.ratio}.")

    def _geometry(self, sizes: Sizes, size: int, keys: Words) -> Geometry:
        resized = round(size / self.ratio) * sizes.astype(np.int64) // sizes.min(axis=1, keepdims=True)
        resized = np.minimum(resized, 2**31 - 1)
        return _rows(0, sizes, resized, np.rint((resized - size) / 2))


@dataclass(frozen=True)
class RandomResizedCrop:
    """A box with a uniform share of the area and a log-uniform aspect, drawn by torchvision's rule."""

    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)

    def __post_init__(self) -> None:
        for name in ("scale", "ratio"):
            bounds = tuple(map(float, getattr(self, name)))
            if len(bounds) != 2 or not 0 < bounds[0] <= bounds[1] < math.inf:
                raise ValueError(f"{name} is (least, most), both above 0, not {bounds}.")
            object.__setattr__(self, name, bounds)

    def _geometry(self, sizes: Sizes, size: int, keys: Words) -> Geometry:
        draws = uniform(keys, 2 * _TRIES + 2, stream=CROP_STREAM)
        (least, most), (narrowest, widest) = self.scale, self.ratio
        area = sizes.prod(axis=1, dtype=float)[:, None] * (least + (most - least) * draws[:, :_TRIES])
        aspect = narrowest * (widest / narrowest) ** draws[:, _TRIES:-2]
        tries = np.rint(np.sqrt(np.stack([area * aspect, area / aspect], axis=2)))
        fits = ((tries > 0) & (tries <= sizes[:, None])).all(axis=2)
        box = tries[np.arange(len(sizes)), fits.argmax(axis=1)]
        start = np.floor(draws[:, -2:] * (sizes - box + 1))
        if (failed := ~fits.any(axis=1)).any():  # Then the largest central box of an allowed aspect.
            whole = sizes[failed]
            box[failed] = np.clip(np.rint(whole[:, ::-1] * [widest, 1 / narrowest]), 1, whole)
            start[failed] = (whole - box[failed]) // 2
        return _rows(start, box, size, 0)


def source_boxes(geometry: Geometry, sizes: Sizes, size: int) -> Ints:
    """The `crop` field: top, left, height and width in the image, its own height and width, and the flip."""
    start, length, resized, offset = (geometry[:, column:FLIP:4].astype(np.int64) for column in range(4))
    first = np.rint(offset * length / resized)
    first = np.minimum(first, length - 1)
    extent = np.clip(np.rint(size * length / resized), 1, length - first)
    columns = [(start + first)[:, ::-1], extent[:, ::-1], sizes[:, ::-1], geometry[:, FLIP:]]
    return np.concatenate(columns, axis=1).astype(np.int64)


def uncropped(size: int, count: int) -> Geometry:
    return _rows(0, np.full((count, 2), size), size, 0)


def _rows(start: Any, length: Any, resized: Any, offset: Any) -> Geometry:
    rows = np.zeros((len(length), 9), np.int32)
    for column, pairs in enumerate((start, length, resized, offset)):
        rows[:, column:FLIP:4] = pairs
    return rows
