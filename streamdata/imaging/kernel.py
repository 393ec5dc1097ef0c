"""Running the C kernel, or doing its work with torch where it could not be compiled."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import PIL._imaging
import torch
from PIL import Image

from streamdata.errors import warn
from streamdata.formats.images import Pixels, StoredImage
from streamdata.imaging.crops import Geometry, Sizes

try:
    from streamdata.imaging import _kernel
except ImportError:
    _kernel = None  # type: ignore[assignment]

ELEMENTS = (torch.uint8, torch.float16, torch.bfloat16, torch.float32)  # In the order of `kernel.h`.

_has_libjpeg = bool(_kernel) and _kernel.bind_libjpeg(os.fsencode(PIL._imaging.__file__))


@dataclass(frozen=True)
class Format:
    """A square image whose elements are `level * scale + bias`, or the levels themselves for uint8."""

    size: int
    bicubic: bool = True
    channels_last: bool = True
    dtype: torch.dtype = torch.uint8
    scale: tuple[float, ...] = (1.0, 1.0, 1.0)
    bias: tuple[float, ...] = (0.0, 0.0, 0.0)

    @property
    def image_bytes(self) -> int:
        return 3 * self.size**2 * self.dtype.itemsize

    def as_images(self, memory: torch.Tensor) -> torch.Tensor:
        """N×3×S×S over rows of bytes, one row for each image."""
        values, size = memory.view(self.dtype), self.size
        if self.channels_last:
            return values.view(len(memory), size, size, 3).permute(0, 3, 1, 2)
        return values.view(len(memory), 3, size, size)

    def normalise(self, levels: torch.Tensor) -> torch.Tensor:
        """What the kernel makes of uint8 images, on whichever device they are."""
        if self.dtype == torch.uint8:
            return levels
        both = torch.tensor([self.scale, self.bias], dtype=torch.float32, device="cpu")
        scale, bias = both.to(levels.device, non_blocking=True)[..., None, None]
        return levels.float().mul_(scale).add_(bias).to(self.dtype)


# Where to put one view of some images: their geometry, and a row of bytes for each.
Target = tuple[Format, Geometry, Pixels]


def describe() -> str:
    """Which image path is active."""
    if not _kernel:
        return "Pillow and torch (the C kernel is not built)"
    return f"{'libjpeg-turbo' if _has_libjpeg else 'Pillow'} and the C kernel ({_kernel.instructions()})"


def is_fully_native() -> bool:
    return _has_libjpeg


def warn_if_slow() -> None:
    if not _kernel:
        remedy = "Install a C compiler and the Python headers, then reinstall streamdata."
        warn(f"The C kernel is not built, so images take a slower path through torch. {remedy}", once_for="kernel")
    elif not _has_libjpeg:
        remedy = "Pillow's own wheel has it: pip install --force-reinstall pillow"
        warn(f"This Pillow has no libjpeg-turbo that we can call, so JPEGs decode slowly. {remedy}", once_for="kernel")


def measure(images: list[StoredImage]) -> Sizes:
    """Width and height of each image; zeros for one that has to be decoded before `render`."""
    if _kernel:
        return np.frombuffer(_kernel.measure(images), np.int32).reshape(-1, 2)
    shapes = [image.shape[1::-1] if isinstance(image, np.ndarray) else (0, 0) for image in images]
    return np.array(shapes, np.int32).reshape(-1, 2)


def render(images: list[StoredImage], targets: Sequence[Target], *, portable: bool = False) -> Sequence[int]:
    """Makes every view of every image. Returns, for each image, whether it could."""
    if _kernel:
        views = [
            (geometry, out, (f.size, f.size), f.bicubic, f.channels_last, ELEMENTS.index(f.dtype), f.scale, f.bias)
            for f, geometry, out in targets
        ]
        return _kernel.render(images, views, portable)
    for row, image in enumerate(images):
        for format, geometry, out in targets if isinstance(image, np.ndarray) else ():
            levels = _resize_with_torch(image, geometry[row].tolist(), format)
            format.as_images(torch.from_numpy(out[row : row + 1])).copy_(format.normalise(levels))
    return [isinstance(image, np.ndarray) for image in images]


def resize(image: StoredImage, size: tuple[int, int], new_size: tuple[int, int]) -> Pixels | None:
    """A whole image at another width and height, bicubically. None if it has to be decoded first."""
    if not _kernel:
        is_decoded = isinstance(image, np.ndarray)
        return np.asarray(Image.fromarray(np.asarray(image)).resize(new_size)) if is_decoded else None
    geometry = np.array([0, size[0], new_size[0], 0, 0, size[1], new_size[1], 0, 0], np.int32)
    out = np.empty((*new_size[::-1], 3), np.uint8)
    [done] = _kernel.render([image], [(geometry, out, new_size, True, True, 0, (1, 1, 1), (0, 0, 0))])
    return out if done else None


def _resize_with_torch(image: Any, geometry: list[int], format: Format) -> torch.Tensor:
    left, width, new_width, x, top, height, new_height, y, flip = geometry
    box, size = image[top : top + height, left : left + width].copy(), format.size
    if max(new_width, new_height) > 16 * size:
        # torch would make all of a very long image, to keep a speck of it. Pillow can make just that.
        across, down = width / new_width, height / new_height
        window = (x * across, y * down, min(width, (x + size) * across), min(height, (y + size) * down))
        method = Image.Resampling.BICUBIC if format.bicubic else Image.Resampling.BILINEAR
        levels = torch.from_numpy(np.array(Image.fromarray(box).resize((size, size), method, window))).permute(2, 0, 1)
    else:
        batch = torch.from_numpy(box)[None].permute(0, 3, 1, 2)
        shorter, mode = height - new_height, "bicubic" if format.bicubic else "bilinear"
        is_down_first = shorter > 0 and shorter > 2 * (width - new_width)  # As in `resample.c`.
        for shape in [(new_height, width)] * is_down_first + [(new_height, new_width)]:
            batch = torch.nn.functional.interpolate(batch, shape, mode=mode, antialias=True)
        levels = batch[0, :, y : y + size, x : x + size]
    return levels.flip(2) if flip else levels
