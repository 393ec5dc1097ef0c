"""An FFCV file, as one shard whose pages are its blocks."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from streamdata.errors import MissingFieldError, ShardError
from streamdata.formats.fields import Places
from streamdata.formats.images import decode_image
from streamdata.order.cycles import Layout
from streamdata.order.hashing import Ints
from streamdata.shards.ffcv import FfcvFile, Kind
from streamdata.storage.files import map_file
from streamdata.storage.spans import Span
from streamdata.storage.stored_file import StoredFile

_USUAL_KINDS = {"image": Kind.IMAGE, "label": Kind.INT}


class FfcvShard:
    has_offsets = False

    def __init__(self, file: StoredFile, places: Places) -> None:
        self.file, self._places = file, places
        self._parsed: FfcvFile | None = None
        self._names: dict[str, str] = {}
        self.count = self._contents().samples

    @property
    def size(self) -> int | None:
        return self.file.stamp.size

    def layout(self) -> Layout:
        pointers = self._contents().pointers()
        _, counts = np.unique(pointers // self._contents().page_size, return_counts=True)
        return Layout(counts, np.argsort(pointers, kind="stable"))

    def stems(self) -> Iterator[str]:
        return map(str, range(self.count))

    def key(self, row: int) -> str:
        return f"{self.file.shown}/{row}"

    def fields(self, row: int) -> list[str]:
        return list(self._contents().fields)

    def locate(self, row: int, fields: tuple[str, ...]) -> tuple[str, list[Span], Any]:
        contents, spans, makers = self._contents(), [], []
        for field in fields:
            name = self._names.get(field) or self._stored_name(field)
            offset, size, make = contents.locate(name, row)
            spans.append((self.file, offset, size))
            makers.append((make, field != "image" and contents.fields[name].kind == Kind.IMAGE))
        return self.key(row), spans, makers

    def unpack(self, key: str, blobs: list[memoryview], recipe: Any) -> list[Any]:
        return [
            decode_image(make(blob)) if is_other_image else make(blob)
            for blob, (make, is_other_image) in zip(blobs, recipe)
        ]

    def labels(self) -> Ints:
        return np.array(self._contents().fields[self._stored_name("label")].cells)

    def check_unchanged(self) -> None:
        """Raw pixels from the wrong file would pass for an image, so a new export must be noticed."""
        file = self.file
        with file.with_shard_context():
            if not file.folder.is_remote and file.folder.stamp(file.name) != file.stamp:
                raise ShardError(f"{file.shown} changed while it was in use.", "Open it again.")

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_parsed": None}

    def _contents(self) -> FfcvFile:
        if self._parsed is None:
            self.check_unchanged()
            with self.file.open() as local:
                self._parsed = FfcvFile(map_file(local), self.file.shown)
        return self._parsed

    def _stored_name(self, field: str) -> str:
        """The field of that name, or for `image` and `label` else the first of the fitting type."""
        stored = self._contents().fields
        name = (self._places._asdict().get(field) or field).lstrip(".")
        fitting = (other for other in stored if stored[other].kind == _USUAL_KINDS.get(name))
        if not (found := name if name in stored else next(fitting, None)):
            raise MissingFieldError(field)
        self._names[field] = found
        return found
