"""A shard that the user has given up on. It keeps its positions, and is never opened."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from streamdata.errors import SampleError
from streamdata.shards import index
from streamdata.shards.stored_index import StoredIndex
from streamdata.shards.table import Table
from streamdata.storage.stored_file import StoredFile


class SkippedError(SampleError):
    pass


@dataclass
class SkippedShard:
    file: StoredFile
    count: int
    is_counted: bool  # If not, the count is 0 until a loaded state tells it.
    stored: StoredIndex | None

    size = None
    has_offsets = True

    def layout(self) -> None:
        return None

    def stems(self) -> Iterator[str]:
        """From when the shard was whole, so that a keep-list selects what it did then."""
        table: Table | None = self.stored.table(self.file.name) if self.stored else index.last_table(self.file)
        if table and table.samples == self.count:
            yield from (table.sample(row)[0] for row in range(self.count))

    def key(self, row: int) -> str:
        return f"{self.file.shown}/#{row}"

    def fields(self, row: int) -> tuple[()]:
        return ()

    def locate(self, row: int, fields: tuple[str, ...]) -> NoReturn:
        raise SkippedError("its shard is in skip_shards")

    def unpack(self, key: str, blobs: list[memoryview], recipe: Any) -> NoReturn:
        raise AssertionError("nothing is ever located in a skipped shard")
