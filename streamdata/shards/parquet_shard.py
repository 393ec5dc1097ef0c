"""A Parquet file with a column of images, as Hugging Face's `datasets` and img2dataset write them."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from streamdata.errors import ShardError
from streamdata.formats import arrow
from streamdata.formats.decoders import EncodedImage
from streamdata.formats.sources import Places
from streamdata.shards import parquet
from streamdata.shards.oddities import Oddities
from streamdata.shards.parquet import NO_VALUE, ROW, Footer, UnpackedBlobs
from streamdata.shards.shard import UNCOUNTED, Effort, Entry, Inspection, Shard
from streamdata.shards.table import SampleRule
from streamdata.storage.spans import Span
from streamdata.storage.stored_file import StoredFile

_USUAL_TEXTS = ("txt", "text", "caption", "captions")
_USUAL_LABELS = ("label", "cls")
_USUAL_KEYS = ("key", "__key__")


class _Rows:
    """A row table, taken apart for quick look-ups. Its samples are the rows that have an image."""

    def __init__(self, table: pa.Table, footer: Footer, image: str | None) -> None:
        self.columns = {name: table[name].combine_chunks() for name in table.column_names}
        self.offsets = {name: self.columns[name].field("offset").to_numpy() for name in footer.blobs}
        self.sizes = {name: self.columns[name].field("size").to_numpy() for name in footer.blobs}
        self.samples = np.flatnonzero(self.offsets[image] != NO_VALUE) if image else np.arange(len(table))
        self.stems = self.columns[ROW]
        for name in _USUAL_KEYS:
            if name in self.columns and not self.columns[name].null_count and name not in footer.blobs:
                self.stems = self.columns[name]
                break


class ParquetShard(Shard):
    def __init__(self, file: StoredFile, rule: SampleRule) -> None:
        self.file = file
        self.count = UNCOUNTED
        self._original = file
        self.rule = rule
        self._footer: Footer | None = None
        self._image: str | None = None  # The column without which a row is no sample.
        self._loaded: _Rows | None = None

    @property
    def is_count_certain(self) -> bool:
        return self.count != UNCOUNTED

    @property
    def class_names(self) -> list[str] | None:
        assert self._footer
        return self._footer.class_names.get(self.usual_places.label or "")

    def find_count(self, effort: Effort, oddities: Oddities) -> None:
        """The footer is enough, if it says how many rows lack their image."""
        footer = self._footer = Footer.read(self._original)
        if not footer.is_plain:
            self.file = UnpackedBlobs(self._original, footer.blobs)
        self.typed_members = footer.columns
        self.usual_places = Places(
            image=next(iter(footer.images), None),
            text=_first_among(_USUAL_TEXTS, footer.columns),
            label=_first_among((*_USUAL_LABELS, *footer.class_names), footer.columns),
        )
        self.count = footer.rows
        if not self.rule.needs_image:
            return
        self._image = self._image_column(footer)
        nulls = footer.nulls[self._image]
        self.count = len(self._rows().samples) if nulls is None else footer.rows - nulls
        if "status" not in footer.columns:  # With it, they are img2dataset's failed downloads, which it has reported.
            oddities.add_rows_without_image(self.file.shown, footer.rows - self.count)

    def entry(self, row: int) -> Entry:
        rows = self._rows()
        address = int(rows.samples[row])
        return Entry(f"{self.file.shown}/{rows.stems[address].as_py()}", self.typed_members, address)

    def locate(self, entry: Entry, members: Sequence[int]) -> list[Span]:
        """A small value is in the row table, and has no span."""
        rows = self._rows()
        spans: list[Span] = []
        for member in members:
            name = entry.members[member]
            if name in rows.offsets and rows.sizes[name][entry.address]:
                spans.append((self.file, int(rows.offsets[name][entry.address]), int(rows.sizes[name][entry.address])))
        return spans

    def unpack(self, entry: Entry, members: Sequence[int], blobs: list[memoryview]) -> list[Any]:
        assert self._footer
        rows = self._rows()
        unused = iter(blobs)
        values = []
        for member in members:
            name = entry.members[member]
            if name not in rows.offsets:
                values.append(rows.columns[name][entry.address].as_py())
            elif rows.offsets[name][entry.address] == NO_VALUE:
                values.append(None)
            else:
                blob = next(unused) if rows.sizes[name][entry.address] else memoryview(b"")
                values.append(EncodedImage(blob) if name in self._footer.images else bytes(blob))
        return values

    def stems(self) -> Iterator[str]:
        rows = self._rows()
        return map(str, rows.stems.take(rows.samples).to_pylist())

    @property
    def has_stored_columns(self) -> bool:
        return True

    def column_names(self) -> list[str]:
        assert self._footer
        return [name for name in self._footer.columns if name not in self._footer.blobs]

    def read_columns(self, names: Sequence[str]) -> pa.Table:
        rows = self._rows()
        columns = {name: rows.columns[name] for name in names if name in self.column_names()}
        if "stem" in names:
            columns["stem"] = rows.stems.cast(pa.string())
        return pa.table(columns).take(rows.samples) if columns else arrow.no_columns(self.count)

    def confirm_unchanged(self) -> None:
        self._original.confirm_unchanged()

    def inspect(self) -> Inspection:
        self.scan()
        self._rows()
        return Inspection()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_loaded": None}

    def _rows(self) -> _Rows:
        if self._loaded is None:
            assert self._footer
            self._original.confirm_unchanged()
            self._loaded = _Rows(parquet.row_table(self._original, self._footer), self._footer, self._image)
            if not self.file.uses_cache:
                with self.file.open():  # Learns its path, so that the first reads are fast too.
                    pass
        return self._loaded

    def _image_column(self, footer: Footer) -> str:
        for name in footer.blobs:
            if f".{name.lower()}" == self.rule.named_image:
                return name
        if footer.images:
            return footer.images[0]
        raise ShardError(
            f"{self.file.shown} has no column of images. Its columns are {', '.join(footer.columns)}.",
            "If it describes a tar, open that. Otherwise name the column with image=, or pass image=False.",
        )


def _first_among(names: Sequence[str], columns: Sequence[str]) -> str | None:
    for name in names:
        if name in columns:
            return name
    return None
