"""From an item of the chain to (image, text, key)."""

from collections.abc import Callable, Mapping
from typing import Any

from streamdata.datasets.reading import Record
from streamdata.formats.sources import Places, look_up


def apply_transform(
    item: Mapping[str, Any],
    image_transform: Callable[[Any], Any] | None = None,
    text_transform: Callable[[str], Any] | None = None,
    *,
    exif_orientation: bool = False,
) -> tuple[Any, Any, str]:
    """An RGB PIL image and a str, each through its transform, and the key.

    Example:
        >>> item = next(iter(FileOpener(FileLister("data/cc3m/cc3m", "*.tar"), "b").load_from_tar().webdataset()))
        >>> image, text, key = apply_transform(item, build_preprocess(224))

    Returns:
        The image, the text and the key.

    Raises:
        SampleError: For a bad sample. The chain's `map` logs that, and goes on.
    """
    key = item["__key__"]
    extensions = tuple(name for name in item if name.startswith("."))
    lookup = look_up(("image", "text"), extensions, getattr(item, "places", Places()))
    members = [_bytes_of(item[extensions[member]]) for member in lookup.members]
    record = Record(key, extensions, lookup, members)
    image = record.decoded_value(0, "image", exif_orientation=exif_orientation)
    text = record.value(1, "text")
    return (
        image if image_transform is None else image_transform(image),
        text if text_transform is None else text_transform(text),
        key,
    )


def _bytes_of(member: Any) -> memoryview:
    """The whole member, even if a filter has already read it."""
    if hasattr(member, "read"):
        if member.seekable():
            member.seek(0)
        member = member.read()
    return memoryview(member.encode() if isinstance(member, str) else member)
