"""The index that is stored beside the data: all the shards' tables in one file.

    prefix | directory (JSON) | tables

Times are not recorded, since they do not survive copying. A shard is checked by its size.
In version 1, a row of the directory had one count in place of `Counts`.
"""

import json
from collections.abc import Iterable, Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from streamdata.errors import ConfigError
from streamdata.shards.index import load_table, save_table, table_path
from streamdata.shards.table import PREFIX, Counts, SampleRule, Table
from streamdata.storage.files import digest, map_file, write_output
from streamdata.storage.folder import Folder

FILE_NAME = "streamdata.index"  # Other tools glob for .json, .idx and .tar.
VERSION = 2

_MAGIC = b"sd-index"


class Row(NamedTuple):
    counts: Counts
    size: int | None
    is_plain: bool
    table_bytes: int
    table_version: int

    @classmethod
    def of(cls, table: Table) -> "Row":
        return cls(table.counts, table.stamp.size, table.is_plain, len(table.data), table.version)

    @classmethod
    def parse(cls, cells: list[Any], version: int) -> "Row":
        if version == 1:
            samples, size, is_plain, table_bytes = cells
            return cls(Counts(samples, samples, 0, {}), size, is_plain, table_bytes, 1)
        return cls(Counts(*cells[0]), *cells[1:])

    def can_serve(self, rule: SampleRule) -> bool:
        """A table of version 1 has only the groups with a usual image."""
        return self.table_version > 1 or rule.is_usual


def write_index(path: Path, rows: Mapping[str, Row], tables: Iterable[Table]) -> None:
    directory = json.dumps(rows, separators=(",", ":")).encode()
    with write_output(path) as file:
        file.write(PREFIX.pack(_MAGIC, VERSION, len(directory)) + directory)
        for table in tables:
            file.write(table.data)


class StoredIndex:
    """Shards are named relative to `folder`, wherever within it the index is."""

    def __init__(self, folder: Folder, name: str) -> None:
        self._folder, self._name, self.shown = folder, name, folder.show(name)
        self._mapped: memoryview | None = None
        prefix = self._read(0, PREFIX.size)
        if len(prefix) < PREFIX.size or prefix[: len(_MAGIC)] != _MAGIC:
            raise self._damaged()
        _, version, length = PREFIX.unpack(prefix)
        if version > VERSION:
            raise ConfigError(f"{self.shown} has version {version}, from a later release.", "Upgrade streamdata.")
        directory = bytes(self._read(PREFIX.size, PREFIX.size + length))
        within = name.removesuffix(FILE_NAME)
        try:
            self.rows = {within + shard: Row.parse(row, version) for shard, row in json.loads(directory).items()}
            starts = accumulate((row.table_bytes for row in self.rows.values()), initial=PREFIX.size + length)
            self._starts = dict(zip(self.rows, starts))
        except (ValueError, TypeError, AttributeError):
            raise self._damaged() from None
        self._edition = digest(directory, folder.stamp(name)) if folder.is_remote else ""

    def table(self, shard: str) -> Table:
        span = self._starts[shard], self._starts[shard] + self.rows[shard].table_bytes
        try:
            if not self._folder.is_remote:
                return Table(self._read(*span))
            path = table_path(self.shown, self._edition, shard)
            return load_table(path) or save_table(path, bytes(self._read(*span)))
        except ValueError:
            raise self._damaged() from None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_mapped": None}

    def _read(self, start: int, stop: int) -> memoryview:
        if self._folder.is_remote:
            return memoryview(b"".join(self._folder.chunks(self._name, start, stop)))
        if self._mapped is None:
            with open(self._folder.identify(self._name), "rb") as file:
                self._mapped = map_file(file)
        return self._mapped[start:stop]

    def _damaged(self) -> ConfigError:
        return ConfigError(f"{self.shown} is damaged.", "Delete it, or make it again: streamdata index --store.")
