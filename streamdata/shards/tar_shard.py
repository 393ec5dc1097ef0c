"""A tar shard, read through its table."""

from collections.abc import Iterator, Sequence
from typing import Any

from streamdata.errors import SampleError, ShardError
from streamdata.shards.beside import ParquetBeside
from streamdata.shards.shard import RowEntry, Shard
from streamdata.shards.tar import BLOCK, UNREADABLE, declared_size, is_named_in
from streamdata.shards.tar_index import TarIndex
from streamdata.storage.spans import Span


class TarShard(Shard):
    index: TarIndex

    def __init__(self, index: TarIndex, beside: ParquetBeside, encoding: str | None = None) -> None:
        self.index = index
        self.encoding = encoding
        self._beside = beside

    @property
    def has_offsets(self) -> bool:
        stored = self.index.stored
        return stored is not None and stored.rows[self.file.name].is_plain

    @property
    def columns_version(self) -> object:
        index = self.index
        beside = self._beside.stamp
        stems = index.fingerprint if beside and index.stored else None  # Which spares a request.
        version = (stems or self.file.stamp, beside, index.rule, index.grouping)
        return (version, self.encoding) if self.encoding else version

    def entry(self, row: int) -> RowEntry:
        stem, extensions, first_member = self.index.table().sample(row)
        return RowEntry(f"{self.index.file.shown}/{stem}", extensions, first_member)

    def locate(self, entry: RowEntry, members: Sequence[int]) -> list[Span]:
        """Each member is read with its header, which shows at no cost that the table still holds."""
        table = self.index.table()
        spans = []
        for member in members:
            offset, size = table.member(entry.address + member)
            if offset < BLOCK:
                raise SampleError(f"its member {entry.members[member]} {UNREADABLE[offset]}")
            spans.append((self.index.file, offset - BLOCK, BLOCK + size))
        return spans

    def unpack(self, entry: RowEntry, members: Sequence[int], blobs: list[memoryview]) -> list[Any]:
        contents = []
        for blob in blobs:
            if declared_size(blob) != len(blob) - BLOCK or not blob[0]:
                raise self._moved(entry)
            contents.append(blob[BLOCK:])
        can_check_name = blobs and self.index.table().has_plain_names
        if can_check_name and not is_named_in(blobs[0], entry.key + entry.members[members[0]]):
            raise self._moved(entry)
        return contents

    def locate_contents(self, entry: RowEntry, members: Sequence[int]) -> list[Span]:
        return [(file, offset + BLOCK, size - BLOCK) for file, offset, size in self.locate(entry, members)]

    def stems(self) -> Iterator[str]:
        table = self.index.known_table()
        for row in range(self.count):
            yield table.sample(row)[0]

    @property
    def has_stored_columns(self) -> bool:
        return self._beside.file is not None

    def column_names(self) -> list[str]:
        from streamdata.shards import tar_columns
        from streamdata.shards.json_columns import JsonColumns

        if self._beside.file:
            return tar_columns.names_beside(self._beside.file)
        return JsonColumns(self).names

    def read_columns(self, names: Sequence[str]) -> Any:
        from streamdata.shards import tar_columns

        return tar_columns.read_columns(self.index.known_table(), self._beside.file, names, self)

    def read_field(self, name: str) -> Any:
        from streamdata.shards.json_columns import JsonColumns

        if self._beside.file:
            return self.read_columns([name])
        return JsonColumns(self).as_written(name)

    def _moved(self, entry: RowEntry) -> ShardError:
        return self.index.stale_error(f"is damaged or has changed: {entry.key} is not where it was")
