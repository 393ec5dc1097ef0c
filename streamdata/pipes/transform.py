"""From an item of the chain to (image, text, key)."""

from collections.abc import Callable, Mapping
from typing import Any

from streamdata.formats.fields import Places, find_fields
from streamdata.formats.images import decode_image


def apply_transform(
    item: Mapping[str, Any],
    image_transform: Callable[[Any], Any] | None = None,
    text_transform: Callable[[str], Any] | None = None,
    *,
    exif_orientation: bool = False,
) -> tuple[Any, Any, str]:
    """An RGB PIL image and a str, each through its transform, and the key.

    A bad sample raises a `DataError`, which the chain's `map` logs before it goes on.
    """
    key, extensions = item["__key__"], tuple(name for name in item if name.startswith("."))
    members, parsers = find_fields(("image", "text"), extensions, getattr(item, "places", Places()))
    stored, text = (parse(_bytes_of(item[extensions[at]]), key) for at, parse in zip(members, parsers))
    image = decode_image(stored, exif_orientation=exif_orientation)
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
