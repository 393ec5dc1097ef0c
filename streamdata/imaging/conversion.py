"""Reading a torchvision pipeline as the settings of an `ImageTransform`."""

from collections.abc import Iterator
from typing import Any

import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from streamdata.imaging.augment import RandAugment
from streamdata.imaging.crops import CenterCrop, RandomResizedCrop

# Steps that change nothing here: the first three are CLIP's, open_clip's and timm's ways to RGB.
_TO_RGB = ("_convert_image_to_rgb", "_convert_to_rgb", "MaybeConvertMode", "RGB")
_WRAPPING = ("ToImage", "PILToTensor", "ToPureTensor")


def settings_of(transform: Any) -> dict[str, Any]:
    steps = _Steps(transform)
    settings: dict[str, Any] = {"mean": 0.0, "std": 1.0, "dtype": torch.uint8}
    if crop := steps.take("RandomResizedCrop"):
        settings |= {"size": _side(crop), "crop": RandomResizedCrop(crop.scale, crop.ratio), **_filter(crop)}
    else:
        resize = steps.need("Resize", "the pipeline must start with Resize and CenterCrop, or RandomResizedCrop")
        if (not isinstance(resize.size, int) and len(resize.size) != 1) or resize.max_size:
            raise _cannot(resize, "only the short side can be resized, by giving one size")
        crop = steps.need("CenterCrop", "Resize must be followed by CenterCrop")
        if _side(crop) > _side(resize):
            raise _cannot(crop, "it would pad the image")
        settings |= {"size": _side(crop), "crop": CenterCrop(_side(crop) / _side(resize)), **_filter(resize)}

    if flip := steps.take("RandomHorizontalFlip"):
        settings["flip"] = flip.p
    if augment := steps.take("RandAugment"):
        if augment.num_magnitude_bins != 31 or _name_of(augment.interpolation) != "nearest" or augment.fill:
            raise _cannot(augment, "only its default bins, interpolation and fill are supported")
        settings["augment"] = RandAugment(augment.num_ops, augment.magnitude)

    if steps.take("ToTensor", "MaybeToTensor"):
        settings["dtype"] = torch.float32
    elif not steps.has_tensor:
        steps.need("ToTensor", "an ImageTransform only crops, flips and augments, and then gives a tensor")
    if convert := steps.take("ToDtype", "ConvertImageDtype"):
        if settings["dtype"] == torch.uint8 != convert.dtype and not getattr(convert, "scale", True):
            raise _cannot(convert, "it needs scale=True")
        settings["dtype"] = convert.dtype
    if normalize := steps.take("Normalize"):
        settings |= {"mean": normalize.mean, "std": normalize.std}
    if steps.rest:
        raise _cannot(steps.rest[0], "the kernel has no such step there; one that takes a tensor can go in then=")
    return settings


def makes_a_tensor(transform: Any) -> bool:
    """Whether a pipeline starts from a PIL image, going by its having a step that ends that."""
    return any(_kind(step) in ("ToTensor", "MaybeToTensor", *_WRAPPING) for step in _flattened(transform))


class _Steps:
    def __init__(self, transform: Any) -> None:
        steps = list(_flattened(transform))
        self.has_tensor = any(_kind(step) in _WRAPPING for step in steps)
        self.rest = [
            step for step in steps if _kind(step) not in _TO_RGB + _WRAPPING or getattr(step, "mode", "RGB") != "RGB"
        ]

    def take(self, *kinds: str) -> Any:
        return self.rest.pop(0) if self.rest and _kind(self.rest[0]) in kinds else None

    def need(self, kind: str, rule: str) -> Any:
        if step := self.take(kind):
            return step
        raise _cannot(self.rest[0] if self.rest else "a pipeline that ends so early", rule)


def _flattened(transform: Any) -> Iterator[Any]:
    if isinstance(transform, v1.Compose | v2.Compose):
        for step in transform.transforms:
            yield from _flattened(step)
    else:
        yield transform


def _kind(step: Any) -> str:
    """A step's name, if a library that we know defines it. A user's class of that name may do anything."""
    owner = step if hasattr(step, "__name__") else type(step)
    known = str(getattr(owner, "__module__", "")).partition(".")[0] in ("torchvision", "open_clip", "clip", "timm")
    return owner.__name__ if known else ""


def _side(step: Any) -> int:
    sides = {step.size} if isinstance(step.size, int) else set(step.size)
    if len(sides) != 1:
        raise _cannot(step, "the output must be square")
    return int(sides.pop())


def _name_of(interpolation: Any) -> str:
    """From torchvision's enum, its value, or Pillow's constant."""
    value = getattr(interpolation, "value", interpolation)
    return {0: "nearest", 2: "bilinear", 3: "bicubic"}.get(value, value)


def _filter(step: Any) -> dict[str, str]:
    if (name := _name_of(step.interpolation)) not in ("bicubic", "bilinear"):
        raise _cannot(step, "the kernel resizes with bicubic or bilinear interpolation")
    if getattr(step, "antialias", True) is False:
        raise _cannot(step, "the kernel always antialiases")
    return {"interpolation": name}


def _cannot(step: Any, reason: str) -> ValueError:
    return ValueError(
        f"Cannot convert {step}: {reason}.\nPass the pipeline to Loader as it is; it then runs in worker processes."
    )
