"""A shard that the user has given up on. It keeps its positions, and is never opened."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from streamdata.errors import SampleError
from streamdata.shards import index
from streamdata.shards.beside import ABSENT, ParquetBeside
from streamdata.shards.shard import Entry, Shard
from streamdata.shards.stored_index import StoredIndex
from streamdata.shards.table import SampleRule, Table
from streamdata.storage.stored_file import StoredFile


class SkippedError(SampleError):
    def __init__(self, problem: str = "its shard is in skip_shards") -> None:
        super().__init__(problem)


@dataclass(eq=False)
class SkippedShard(Shard):
    file: StoredFile
    count: int
    stored: StoredIndex | None
    rule: SampleRule
    beside: ParquetBeside = ABSENT
    is_counted: bool = True  # If not, the count is 0 until a loaded state tells it.

    is_skipped = True

    @property
    def size(self) -> None:
        return None

    @property
    def has_offsets(self) -> bool:
        return True

    @property
    def fingerprint(self) -> str:
        return ""

    @property
    def columns_version(self) -> object:
        table = self._table()
        return "skipped", table and table.counts, self.beside.stamp, self.rule, self.is_counted

    def entry(self, row: int) -> Entry:
        return Entry(f"{self.file.shown}/#{row}", (), row)

    def locate(self, entry: Entry, members: Sequence[int]) -> NoReturn:
        raise SkippedError

    def unpack(self, entry: Entry, members: Sequence[int], blobs: list[memoryview]) -> NoReturn:
        raise SkippedError

    def stems(self) -> Iterator[str]:
        """From when the shard was whole, so that a keep-list selects what it did then. None if that is lost."""
        table = self._table()
        if table is None:
            return
        for row in range(self.count):
            yield table.sample(row)[0]

    def read_columns(self, names: Sequence[str]) -> Any:
        """Its stems may be in an index, and its other columns in the Parquet file beside it."""
        from streamdata.shards import tar_columns

        table = self._table()
        if table is None or (self.beside.file is None and set(names) != {"stem"}):
            return None
        return tar_columns.read_columns(table, self.beside.file, names, self)

    def with_grouping(self, version: int) -> "SkippedShard":
        return replace(self, rule=replace(self.rule, grouping=version))

    def with_count(self, count: int) -> "SkippedShard":
        return replace(self, count=count, is_counted=True)

    def _table(self) -> Table | None:
        table = self.stored.table(self.file.name) if self.stored else index.last_table(self.file)
        if table is None or table.under(self.rule).samples != self.count:
            return None
        return table.under(self.rule)
