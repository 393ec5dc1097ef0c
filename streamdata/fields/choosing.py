"""How a `OneOf` draws one of a sample's values."""

from collections.abc import Sequence
from typing import Any

from streamdata.errors import MissingFieldError, SampleError
from streamdata.formats.decoders import EncodedImage, ImageList
from streamdata.formats.sources import FieldSource, name_of
from streamdata.formats.values import is_empty


def choose(
    sources: Sequence[FieldSource], values: Sequence[Any], weights: Sequence[float], draws: Sequence[float]
) -> Any:
    """Returns one of `values`, which has None for a source that is empty in the sample.

    The first of the two `draws` picks the source, and the second a caption or an image from a list.
    """
    usable = []
    for value, weight in zip(values, weights):
        if isinstance(value, ImageList) or _is_captions(value):
            value = _one_item(value, draws[1])
        if not _is_blank(value):
            usable.append((value, weight))
    if not usable:
        names = [name_of(source) for source in sources]
        if all(value is None for value in values):
            raise MissingFieldError(*names)
        raise SampleError(f"its {' or '.join(names)} is empty")

    remaining = draws[0] * sum(weight for _, weight in usable)
    for value, weight in usable:
        remaining -= weight
        if remaining < 0:
            return value
    return usable[int(draws[0] * len(usable))][0]  # All have the weight 0.


def _is_captions(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) or is_empty(item) for item in value)


def _one_item(items: list[Any], draw: float) -> Any:
    filled = [item for item in items if not _is_blank(item)]
    return filled[int(draw * len(filled))] if filled else ""


def _is_blank(value: Any) -> bool:
    """Tells whether a value is empty, or is there and holds nothing."""
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, EncodedImage):
        return not len(value.stored)
    if isinstance(value, bytes | list | dict):
        return not value
    return is_empty(value)
