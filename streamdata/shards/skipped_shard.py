"""A shard that the user has given up on. It keeps its positions, and is never opened."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

from streamdata.errors import SampleError
from streamdata.shards import index
from streamdata.shards.shard import Entry, Shard
from streamdata.shards.stored_index import StoredIndex
from streamdata.shards.table import SampleRule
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
    is_counted: bool = True  # If not, the count is 0 until a loaded state tells it.

    is_skipped = True

    @property
    def size(self) -> None:
        return None

    @property
    def has_offsets(self) -> bool:
        return True

    def entry(self, row: int) -> Entry:
        return Entry(f"{self.file.shown}/#{row}", (), row)

    def locate(self, entry: Entry, members: Sequence[int]) -> NoReturn:
        raise SkippedError

    def unpack(self, entry: Entry, members: Sequence[int], blobs: list[memoryview]) -> NoReturn:
        raise SkippedError

    def stems(self) -> Iterator[str]:
        """From when the shard was whole, so that a keep-list selects what it did then. None if that is lost."""
        table = self.stored.table(self.file.name) if self.stored else index.last_table(self.file)
        if table is None:
            return
        table = table.under(self.rule)
        if table.samples == self.count:
            for row in range(self.count):
                yield table.sample(row)[0]

    def with_grouping(self, version: int) -> "SkippedShard":
        return replace(self, rule=replace(self.rule, grouping=version))

    def with_count(self, count: int) -> "SkippedShard":
        return replace(self, count=count, is_counted=True)
