"""The C kernel. An image is the bytes of a file, or an H×W×3 array of uint8."""

from typing import Any

def bind_libjpeg(library: bytes, /) -> bool:
    """Finds libjpeg-turbo through a shared library that links to it. Until then JPEGs are refused."""

def bind_libwebp(library: bytes, /) -> bool:
    """The same for libwebp."""

def instructions() -> list[str]:
    """The passes that this processor can run, from the slowest to the fastest."""

def measure(images: list[Any], exif_orientation: bool = False, /) -> bytearray:
    """Stored width, height and orientation of each image as int32; zeros for one that `render` would refuse."""

def render(images: list[Any], views: list[tuple[Any, ...]], instruction_set: int, /) -> bytes:
    """Makes every view of every image, and returns for each image whether it could.

    A view is (geometries, operations, out, fill, reducing_gap, layout, patch_size, element, scale, bias):
    see `kernel.h`. `instruction_set` is a place in `instructions()`.
    """
