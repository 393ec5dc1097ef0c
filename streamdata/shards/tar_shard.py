"""A tar shard, read through its table."""

import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from streamdata.errors import SampleError, ShardError, warn
from streamdata.formats.fields import Parser, Places, find_fields
from streamdata.shards import index
from streamdata.shards.stored_index import StoredIndex
from streamdata.shards.table import Table
from streamdata.shards.tar import BLOCK, UNREADABLE, declared_size
from streamdata.storage.spans import Span
from streamdata.storage.stored_file import StoredFile

# Linux allows a process 65,530 mappings.
_MOST_TABLES = 20_000
_with_tables: "deque[weakref.ref[TarShard]]" = deque()


class Claim(NamedTuple):
    """A count that a shard's writer left, and the side file that it is in."""

    samples: int
    side_file: str


class TarShard:
    __slots__ = ("__weakref__", "_table", "claim", "count", "file", "places", "stored")

    def __init__(self, file: StoredFile, places: Places, stored: StoredIndex | None, claim: Claim | None) -> None:
        self.file, self.places, self.stored, self.claim = file, places, stored, claim
        # Negative until the shard is counted.
        self.count = stored.rows[file.name].samples if stored else claim.samples if claim else -1
        self._table: Table | None = None

    @property
    def size(self) -> int | None:
        return self.stored.rows[self.file.name].size if self.stored else self.file.stamp.size

    @property
    def has_offsets(self) -> bool:
        return self.stored is not None and self.stored.rows[self.file.name].is_plain

    def layout(self) -> None:
        return None

    def stems(self) -> Iterator[str]:
        table = self.stored.table(self.file.name) if self.stored else self.table()
        return (table.sample(row)[0] for row in range(self.count))

    def key(self, row: int) -> str:
        return f"{self.file.shown}/{self.table().sample(row)[0]}"

    def fields(self, row: int) -> Sequence[str]:
        return self.table().sample(row)[1]

    def locate(self, row: int, fields: tuple[str, ...]) -> tuple[str, list[Span], list[Parser]]:
        table, file = self._table or self.table(), self.file
        stem, extensions, first = table.sample(row)
        members, parsers = find_fields(fields, extensions, self.places)
        spans = []
        for member in members:
            offset, size = table.member(first + member)
            if offset < BLOCK:
                raise SampleError(f"its member {extensions[member]} {UNREADABLE[offset]}")
            spans.append((file, offset - BLOCK, BLOCK + size))
        return f"{file.shown}/{stem}", spans, parsers

    def unpack(self, key: str, blobs: list[memoryview], recipe: list[Parser]) -> list[Any]:
        values = []
        for blob, parse in zip(blobs, recipe):
            # Each member is read with its header, which shows at no cost that the table still holds.
            if declared_size(blob) != len(blob) - BLOCK or not blob[0]:
                raise self._stale(f"is damaged or has changed: {key} is not where it was")
            values.append(parse(blob[BLOCK:], key))
        return values

    def table(self) -> Table:
        """Loads the table, and on first use checks the shard against what was assumed of it."""
        if table := self._table:
            return table
        if self.stored:
            table = self.stored.table(self.file.name)
            if None not in (size := self.file.stamp.size, self.size) and size != self.size:
                raise self._stale(f"has {size:,} bytes, but {self.size:,} in {self.stored.shown}")
        else:
            table = index.ensure_table(self.file, self._check_table)
            assert table
            self._check_table(table)
            if self.claim:  # Opening the dataset may not have seen this table, and so not warned.
                self._warn_of_oddities(table)
        if not self.file.folder.is_remote:
            with self.file.open():  # Learns its path, so that the first reads are fast too.
                pass
        self._table = table
        _with_tables.append(weakref.ref(self))
        if len(_with_tables) > _MOST_TABLES and (oldest := _with_tables.popleft()()):
            oldest._table = None
        return table

    def count_by_scanning(self) -> Table:
        """Makes sure that the cached index has the shard, and takes the count from there."""
        table = index.ensure_table(self.file, self.check_ending)
        assert table
        self.check_ending(table)
        self.count, self.stored = table.samples, None
        return table

    def check_ending(self, table: Table) -> None:
        """A cut between two members looks like a tar that was written without its closing blocks."""
        if self.claim and not table.is_terminated and table.samples != self.claim.samples:
            counts = f"it holds {table.samples:,} samples, and {self.claim.side_file} says {self.claim.samples:,}"
            raise ShardError.of(self.file.shown, f"is cut off: it has no end-of-archive blocks, {counts}")

    def check_count(self, found: int) -> None:
        if found != self.count:
            source = self.stored.shown if self.stored else self.claim.side_file if self.claim else "its index"
            raise self._stale(f"holds {found:,} samples, but {source} says {self.count:,}")

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        return None, {name: getattr(self, name) for name in self.__slots__[2:]} | {"_table": None}

    def _check_table(self, table: Table) -> None:
        self.check_ending(table)
        self.check_count(table.samples)

    def _stale(self, problem: str) -> ShardError:
        command = f"streamdata index {'--store ' if self.stored else ''}{self.file.folder.show()}"
        remedy = f"If the shard is as it should be, run `{command}`. Otherwise download it again"
        return ShardError.of(self.file.shown, problem, remedy)

    def _warn_of_oddities(self, table: Table) -> None:
        folder = self.file.folder.identify()
        if table.strays:
            warn(strays_warning(table.strays, self.file.shown), once_for=f"strays {folder}")
        if not table.is_terminated:
            warn(unterminated_warning([self.file.shown]), once_for=f"unterminated {folder}")


def strays_warning(count: int, where: str) -> str:
    return (
        f"{where} has {count:,} group(s) of files with no image, which are not samples. `streamdata check` lists them."
    )


def unterminated_warning(shards: list[str]) -> str:
    others = f" (nor do {len(shards) - 1:,} more shards)" if len(shards) > 1 else ""
    return f"{shards[0]} has no end-of-archive blocks{others}. It is read, but may have been cut off between members."
