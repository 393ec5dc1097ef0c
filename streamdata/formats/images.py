"""Any image as RGB pixels, through Pillow."""

import io

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from streamdata.errors import SampleError

MOST_PIXELS = 178_956_970  # Where Pillow itself refuses, unless a program has lifted its limit.

Pixels = NDArray[np.uint8]  # Height × width × RGB.
StoredImage = bytes | memoryview | Pixels

# Not all that Pillow knows: for some formats, such as EPS, it runs other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")


def decode_image(stored: StoredImage, *, exif_orientation: bool = False, keep_mode: bool = False) -> Image.Image:
    """The image in RGB, or with `keep_mode` in the mode of its file. Raises `SampleError` if it has none."""
    if isinstance(stored, np.ndarray):
        return Image.fromarray(stored)
    try:
        Image.init()
        image: Image.Image = Image.open(io.BytesIO(stored), formats=[f for f in _FORMATS if f in Image.OPEN])
        if image.width * image.height > MOST_PIXELS:
            raise ValueError(f"{image.width}×{image.height} is more than {MOST_PIXELS:,} pixels")
        image.load()
        if exif_orientation:
            ImageOps.exif_transpose(image, in_place=True)
        if keep_mode:
            return image
        return to_rgb(image)
    except UnidentifiedImageError:
        raise SampleError(f"its image {_what_it_is(bytes(stored[:256]))}") from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's parsers raise errors of every type on damaged bytes.
        raise SampleError(f"its image cannot be decoded: {error}") from None


def to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        # Pillow would clip these at 255, which turns nearly all of a 16-bit image white.
        image = Image.fromarray(((np.asarray(image).astype(np.uint32) + 128) // 257).astype(np.uint8))
    if image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")  # The same colours, without Pillow's warning.
    return image if image.mode == "RGB" else image.convert("RGB")


def _what_it_is(start: bytes) -> str:
    if not start:
        return "is empty"
    return "is an HTML or XML page" if start.lstrip().startswith(b"<") else "is damaged or in no known format"
