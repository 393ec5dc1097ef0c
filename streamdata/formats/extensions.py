"""What the extension of a member says about it."""

from functools import lru_cache

IMAGE_EXTENSIONS = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)
CAPTION_EXTENSIONS = (".txt", ".text", ".caption")


def kind_of(name: str) -> str:
    """The extension that says how a member is decoded: `.png` for `.Seg.PNG`, and `.txt` for `.txt.gz`."""
    name = name.lower()
    if name.count(".") > 1:
        name = name.removesuffix(".gz")
    return name[name.rfind(".") :]


@lru_cache(maxsize=1024)
def image_among(extensions: tuple[str, ...]) -> int | None:
    """Which member is the image: the first with a plain image extension, else with a compound one."""
    lowered = [extension.lower() for extension in extensions]
    for number, extension in enumerate(lowered):
        if extension in IMAGE_EXTENSIONS:
            return number
    for number, extension in enumerate(lowered):
        if extension[extension.rfind(".") :] in IMAGE_EXTENSIONS:
            return number
    return None
