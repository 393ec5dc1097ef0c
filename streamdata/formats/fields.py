"""Which member holds each field of a sample, and how it is read."""

import json
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

from streamdata.errors import MissingFieldError, SampleError
from streamdata.formats.extensions import CAPTION_EXTENSIONS, image_among
from streamdata.formats.text import decode_text, filled_lines

Parser = Callable[[memoryview, str], Any]  # Takes a member's bytes and the sample's key.

NAMED_FIELDS = ("image", "text", "texts", "label")
EVERY_MEMBER = ("*",)  # In place of fields: gives (extension, bytes) for each member.
_JSON_KEYS = {"text": ("caption", "text", "txt"), "label": ("label",)}
_EXTENSIONS = {"text": (*CAPTION_EXTENSIONS, ".json"), "label": (".cls", ".json")}


class Places(NamedTuple):
    """Where a dataset keeps its fields, if not in the usual members: `.ext`, or `.json:some.key`."""

    image: str | None = None
    text: str | None = None
    label: str | None = None


@lru_cache(maxsize=4096)
def find_fields(fields: tuple[str, ...], extensions: tuple[str, ...], places: Places) -> tuple[list[int], list[Parser]]:
    """For each field, the position of the member that holds it, and its parser."""
    if fields == EVERY_MEMBER:
        return list(range(len(extensions))), [partial(_named, extension) for extension in extensions]
    found = [_find(field, extensions, places) for field in fields]
    return [at for at, _ in found], [parser for _, parser in found]


def _find(field: str, extensions: tuple[str, ...], places: Places) -> tuple[int, Parser]:
    lowered = [extension.lower() for extension in extensions]
    if field.startswith("."):
        if field.lower() not in lowered:
            raise MissingFieldError(field)
        return lowered.index(field.lower()), _json if field.lower().endswith(".json") else _bytes
    if field not in NAMED_FIELDS:
        raise MissingFieldError(field)

    kind = field.removesuffix("s")
    chosen, _, json_key = (getattr(places, kind) or "").partition(":")
    candidates = ["." + chosen.lower().lstrip(".")] if chosen else _EXTENSIONS.get(kind, ())
    at = next((lowered.index(extension) for extension in candidates if extension in lowered), None)
    if kind == "image" and not chosen:
        at = image_among(extensions)
    if at is None:
        raise MissingFieldError(field)
    if kind == "image":
        return at, _image
    if lowered[at].endswith(".json"):
        return at, partial(_from_json, field, (json_key,) if json_key else _JSON_KEYS[kind])
    return at, {"text": caption, "texts": _captions, "label": _label}[field]


def caption(data: bytes | memoryview, key: str) -> str:
    try:
        return str(data, "utf-8").removeprefix("\ufeff")
    except UnicodeDecodeError:
        dataset = key.partition(".tar")[0].rpartition("/")[0]
        return decode_text(data, f"The caption of {key}", once_for=f"cp1252 {dataset}")


def _image(data: memoryview, key: str) -> memoryview:
    return data


def _bytes(data: memoryview, key: str) -> bytes:
    return bytes(data)


def _named(extension: str, data: memoryview, key: str) -> tuple[str, bytes]:
    return extension, bytes(data)


def _captions(data: memoryview, key: str) -> list[str]:
    return filled_lines(caption(data, key))


def _label(data: memoryview, key: str) -> int:
    return as_label(caption(data, key))


def _json(data: memoryview, key: str) -> Any:
    try:
        return json.loads(caption(data, key))
    except (ValueError, RecursionError) as error:
        raise SampleError(f"its JSON is malformed: {error}") from None


def _from_json(field: str, paths: tuple[str, ...], data: memoryview, key: str) -> Any:
    document = _json(data, key)
    value = next((found for path in paths if (found := _look_up(document, path)) is not None), None)
    if value is None or value == []:
        raise MissingFieldError(field)
    if field == "label":
        return as_label(value)
    texts = value if isinstance(value, list) else [value]
    if not all(isinstance(text, str) for text in texts):
        raise SampleError(f"its caption is not text: {value!r:.60}")
    return texts[0] if field == "text" else [text for text in texts if text.strip()]


def _look_up(document: Any, path: str) -> Any:
    if isinstance(document, dict) and path in document:
        return document[path]
    for name in path.split("."):
        document = document.get(name) if isinstance(document, dict) else None
    return document


def as_label(value: Any) -> int:
    try:
        label = int(value)
        if -(2**63) <= label < 2**63 and (isinstance(value, str) or label == value):
            return label
    except (TypeError, ValueError, OverflowError):
        pass
    raise SampleError(f"its label is not a whole number: {value!r:.60}")
