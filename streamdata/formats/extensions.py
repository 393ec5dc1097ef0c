"""What the extension of a member says about it."""

from functools import lru_cache

IMAGE_EXTENSIONS = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)
CAPTION_EXTENSIONS = (".txt", ".text", ".caption")


@lru_cache(maxsize=1024)
def image_among(extensions: tuple[str, ...]) -> int | None:
    """Which member is the image: the first with a plain image extension, else with a compound one."""
    lowered = [extension.lower() for extension in extensions]
    plain = (at for at, extension in enumerate(lowered) if extension in IMAGE_EXTENSIONS)
    compound = (at for at, extension in enumerate(lowered) if extension[extension.rfind(".") :] in IMAGE_EXTENSIONS)
    return next(plain, next(compound, None))
