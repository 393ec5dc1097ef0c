"""`ImageTransform`: a description of preprocessing that the kernel can run."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from streamdata.errors import whole_number
from streamdata.formats.images import to_rgb
from streamdata.imaging import kernel
from streamdata.imaging.augment import RandAugment
from streamdata.imaging.crops import CenterCrop, RandomResizedCrop
from streamdata.imaging.ramp import ResolutionRamp
from streamdata.imaging.views import View, ViewJob, render_views

CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)
LARGEST_SIZE = 16_384


@dataclass(frozen=True)
class ImageTransform:
    """Crop and resize, flip, augment, normalise. The defaults are CLIP's.

    A `Loader` runs it without the GIL, straight into the batch. It can also be called on a PIL image.

    Args:
        size: The side of the square output, or a ramp of it over the epochs.
        flip: The chance of a horizontal flip.
        mean, std: For each channel, on the scale from 0 to 1. Not applied if `dtype` is uint8.
        dtype: float32, float16, bfloat16 or uint8.
        channels_last: The layout in memory. The shape is 3×S×S either way.
        interpolation: "bicubic" or "bilinear", both antialiased as in Pillow.
        then: Called on each resulting tensor.
    """

    size: int | ResolutionRamp = 224
    _: KW_ONLY
    crop: CenterCrop | RandomResizedCrop = CenterCrop()  # noqa: RUF009
    flip: float = 0.0
    augment: RandAugment | None = None
    mean: Sequence[float] = CLIP_MEAN
    std: Sequence[float] = CLIP_STD
    dtype: torch.dtype = torch.float32
    channels_last: bool = False
    interpolation: str = "bicubic"
    then: Callable[[torch.Tensor], Any] | None = None

    def __post_init__(self) -> None:
        if whole_number("size", _size_in(self, None), 1) > LARGEST_SIZE:
            raise ValueError(f"size is at most {LARGEST_SIZE:,}, not {self.size}.")
        if not isinstance(self.crop, CenterCrop | RandomResizedCrop) or not isinstance(
            self.augment, RandAugment | None
        ):
            raise TypeError(
                "crop and augment take streamdata's own classes. Convert torchvision's with from_torchvision."
            )
        if not 0 <= self.flip <= 1:
            raise ValueError(f"flip is a chance from 0 to 1, not {self.flip}.")
        if self.dtype not in kernel.ELEMENTS:
            raise ValueError(f"dtype is one of {', '.join(map(str, kernel.ELEMENTS))}, not {self.dtype!r}.")
        if self.interpolation not in ("bicubic", "bilinear"):
            raise ValueError(f"interpolation is 'bicubic' or 'bilinear', not {self.interpolation!r}.")
        for name in ("mean", "std"):
            values = np.ravel(np.asarray(getattr(self, name), float))
            if len(values) not in (1, 3) or not np.isfinite(values).all() or (name == "std" and not values.all()):
                raise ValueError(f"{name} is one finite number or three, and no std is zero: {values.tolist()}.")
            object.__setattr__(self, name, tuple(np.resize(values, 3).tolist()))

    @classmethod
    def from_torchvision(cls, transform: Any) -> "ImageTransform":
        """The equivalent of a torchvision `Compose`. Raises `ValueError` with the step that has none."""
        from streamdata.imaging.conversion import settings_of

        return cls(**settings_of(transform))

    def __call__(self, image: Image.Image) -> Any:
        """Random choices follow torch's generator. A ramp gives its largest size."""
        if not isinstance(image, Image.Image):
            raise TypeError(f"An ImageTransform takes a PIL image, not {type(image).__name__}.")
        kernel.warn_if_slow()
        view = view_of(self, None)
        is_random = self.flip or self.augment or isinstance(self.crop, RandomResizedCrop)
        key = np.array([torch.randint(2**62, ()).item() if is_random else 0], np.uint64)
        memory = torch.empty((1, view.format.image_bytes), dtype=torch.uint8, device="cpu")
        render_views([np.asarray(to_rgb(image))], [ViewJob(view, key, memory.numpy())])
        tensor = view.format.as_images(memory)[0]
        return self.then(tensor) if self.then else tensor


def view_of(transform: ImageTransform, epoch: int | None) -> View:
    """What the kernel runs for a transform in one epoch. Without an epoch, a ramp gives its largest size."""
    format = kernel.Format(
        size=int(_size_in(transform, epoch)),
        bicubic=transform.interpolation == "bicubic",
        channels_last=transform.channels_last,
        dtype=transform.dtype,
        scale=tuple(1 / (255 * std) for std in transform.std),
        bias=tuple(-mean / std for mean, std in zip(transform.mean, transform.std)),
    )
    return View(format, transform.crop, transform.flip, transform.augment)


def _size_in(transform: ImageTransform, epoch: int | None) -> int:
    if isinstance(transform.size, ResolutionRamp):
        return transform.size.max_res if epoch is None else transform.size(epoch)
    return transform.size
