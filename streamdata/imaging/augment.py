"""RandAugment, with torchvision's operations and strengths but our own random numbers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil

from PIL import Image, ImageEnhance, ImageOps

from streamdata.errors import whole_number

_STRONGEST = 30

# Each takes an image and a strength from -1 to 1.
Operation = Callable[[Image.Image, float], Image.Image]


def _affine(image: Image.Image, *matrix: float) -> Image.Image:
    return image.transform(image.size, Image.Transform.AFFINE, matrix)


def _shift(side: int, strength: float) -> int:
    return -int(150 / 331 * side * strength)


OPERATIONS: dict[str, Operation] = {
    "Identity": lambda image, _: image,
    "ShearX": lambda image, strength: _affine(image, 1, 0.3 * strength, 0, 0, 1, 0),
    "ShearY": lambda image, strength: _affine(image, 1, 0, 0, 0.3 * strength, 1, 0),
    "TranslateX": lambda image, strength: _affine(image, 1, 0, _shift(image.width, strength), 0, 1, 0),
    "TranslateY": lambda image, strength: _affine(image, 1, 0, 0, 0, 1, _shift(image.height, strength)),
    "Rotate": lambda image, strength: image.rotate(30 * strength),
    "Brightness": lambda image, strength: ImageEnhance.Brightness(image).enhance(1 + 0.9 * strength),
    "Color": lambda image, strength: ImageEnhance.Color(image).enhance(1 + 0.9 * strength),
    "Contrast": lambda image, strength: ImageEnhance.Contrast(image).enhance(1 + 0.9 * strength),
    "Sharpness": lambda image, strength: ImageEnhance.Sharpness(image).enhance(1 + 0.9 * strength),
    "Posterize": lambda image, strength: ImageOps.posterize(image, 8 - round(4 * abs(strength))),
    "Solarize": lambda image, strength: ImageOps.solarize(image, ceil(255 * (1 - abs(strength)) - 1e-9)),
    "AutoContrast": lambda image, _: ImageOps.autocontrast(image),
    "Equalize": lambda image, _: ImageOps.equalize(image),
}
_IN_ORDER = list(OPERATIONS.values())


@dataclass(frozen=True)
class RandAugment:
    """`depth` operations, each drawn from fourteen, at a `severity` from 0 to 30."""

    depth: int = 2
    severity: float = 10

    def __post_init__(self) -> None:
        whole_number("depth", self.depth)
        if not 0 <= self.severity <= _STRONGEST:
            raise ValueError(f"severity is from 0 to {_STRONGEST}, not {self.severity}.")

    def _apply(self, image: Image.Image, draws: Sequence[float]) -> Image.Image:
        """Each draw picks an operation and its direction."""
        for draw in draws:
            choice, backwards = divmod(int(draw * 2 * len(_IN_ORDER)), 2)
            image = _IN_ORDER[choice](image, (-1 if backwards else 1) * self.severity / _STRONGEST)
        return image
