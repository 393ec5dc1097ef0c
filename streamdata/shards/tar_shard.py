"""A tar shard, read through its table."""

import copy
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from streamdata.errors import SampleError, ShardError, warn
from streamdata.shards import index, tar
from streamdata.shards.beside import ParquetBeside
from streamdata.shards.oddities import Oddities
from streamdata.shards.shard import UNCOUNTED, Effort, Entry, Inspection, Shard
from streamdata.shards.stored_index import IndexReplaced, StoredIndex
from streamdata.shards.table import Counts, SampleRule, Table, encode_table
from streamdata.shards.tar import BLOCK, UNREADABLE, declared_size, is_named_in
from streamdata.storage.spans import Span
from streamdata.storage.stored_file import StoredFile

# Linux allows a process 65,530 mappings.
_MOST_TABLES = 20_000
_with_tables: "deque[weakref.ref[TarShard]]" = deque()


class Claim(NamedTuple):
    """A count that a shard's writer left, and the side file that it is in."""

    samples: int
    side_file: str


class TarShard(Shard):
    is_tar = True

    def __init__(
        self, file: StoredFile, rule: SampleRule, stored: StoredIndex | None, claim: Claim | None, beside: ParquetBeside
    ) -> None:
        self.file = file
        self._beside = beside
        self.rule = rule
        self.stored = stored if stored and stored.rows[file.name].can_serve(rule) else None
        self.claim = claim
        self.grouping = rule.grouping
        self.count = claim.samples if claim else UNCOUNTED
        self._counts: Counts | None = None
        self._table: Table | None = None
        if self.stored:
            row = self.stored.rows[file.name]
            self._counts = row.counts
            self.count = row.counts.under(rule)
            if row.table_version == 1:
                self.grouping = 1

    @property
    def size(self) -> int | None:
        if self.stored:
            return self.stored.rows[self.file.name].size
        return self.file.stamp.size

    @property
    def is_count_certain(self) -> bool:
        return self._counts is not None

    @property
    def has_offsets(self) -> bool:
        return self.stored is not None and self.stored.rows[self.file.name].is_plain

    @property
    def fingerprint(self) -> str:
        return self._counts.fingerprint if self._counts else ""

    @property
    def columns_version(self) -> object:
        beside = self._beside.stamp
        stems = self.fingerprint if beside and self.stored else None  # Which spares a request.
        return stems or self.file.stamp, beside, self.rule, self.grouping

    def entry(self, row: int) -> Entry:
        stem, extensions, first_member = (self._table or self.table()).sample(row)
        return Entry(f"{self.file.shown}/{stem}", extensions, first_member)

    def locate(self, entry: Entry, members: Sequence[int]) -> list[Span]:
        """Each member is read with its header, which shows at no cost that the table still holds."""
        table = self._table or self.table()
        spans = []
        for member in members:
            offset, size = table.member(entry.address + member)
            if offset < BLOCK:
                raise SampleError(f"its member {entry.members[member]} {UNREADABLE[offset]}")
            spans.append((self.file, offset - BLOCK, BLOCK + size))
        return spans

    def unpack(self, entry: Entry, members: Sequence[int], blobs: list[memoryview]) -> list[Any]:
        contents = []
        for blob in blobs:
            if declared_size(blob) != len(blob) - BLOCK or not blob[0]:
                raise self._moved(entry)
            contents.append(blob[BLOCK:])
        can_check_name = blobs and (self._table or self.table()).has_plain_names
        if can_check_name and not is_named_in(blobs[0], entry.key + entry.members[members[0]]):
            raise self._moved(entry)
        return contents

    def stems(self) -> Iterator[str]:
        table = self.known_table()
        for row in range(self.count):
            yield table.sample(row)[0]

    @property
    def has_stored_columns(self) -> bool:
        return self._beside.file is not None

    def column_names(self) -> list[str]:
        from streamdata.shards import tar_columns

        if self._beside.file:
            return tar_columns.names_beside(self._beside.file)
        return tar_columns.json_columns(self).column_names

    def read_columns(self, names: Sequence[str]) -> Any:
        from streamdata.shards import tar_columns

        return tar_columns.read_columns(self.known_table(), self._beside.file, names, self)

    def find_count(self, effort: Effort, oddities: Oddities) -> None:
        if effort == Effort.LOOK_UP:
            table = index.current_table(self.file)
        else:
            table = index.ensure_table(self.file, self._check_ending, wait=effort == Effort.SCAN)
        if table is None:
            return
        self._check_ending(table)
        self.stored = None
        self.grouping = self.rule.grouping
        self.count = table.counts.under(self.rule)
        self._counts = table.counts
        if not self.claim:  # Those with one warn when they are first used.
            oddities.add(self.file.shown, table.under(self.rule))

    def inspect(self) -> Inspection:
        with self.file.open() as local:
            archive = tar.scan(local.fileno(), self.file.shown)
        if not self.stored and (not self.claim or index.current_table(self.file)):
            self.scan()
        self.table(is_quiet=True)
        found = Table(memoryview(encode_table(archive, self.file.stamp)))
        found = found.under(replace(self.rule, grouping=self.grouping))
        self._check_count(found.samples)
        return Inspection(list(found.left_out()), archive.is_terminated)

    def with_grouping(self, version: int) -> "TarShard":
        shard = copy.copy(self)  # Which leaves out the loaded table.
        shard.rule = replace(self.rule, grouping=version)
        shard.grouping = version
        if self._counts:
            shard.count = self._counts.under(shard.rule)
        return shard

    def stored_section(self, name: str) -> memoryview | None:
        if not self.stored:
            return None
        return self.known_table().section(name)

    def known_table(self) -> Table:
        """The table, without a look at the shard itself if an index is stored."""
        if self.stored:
            try:
                return self.stored.table(self.file.name).under(self.rule)
            except IndexReplaced:
                return self._table_in_place_of_stored()
        return self.table()

    def table(self, *, is_quiet: bool = False) -> Table:
        """Loads the table, and on first use checks the shard against what was assumed of it."""
        table = self._table
        if table is None:
            table = self._stored_table() if self.stored else self._scanned_table(is_quiet)
            if not self.file.folder.is_remote:
                with self.file.open():  # Learns its path, so that the first reads are fast too.
                    pass
            self._keep(table)
        return table

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_table": None}

    def _stored_table(self) -> Table:
        assert self.stored
        table = self.known_table()
        size = self.file.stamp.size
        if size is not None and self.size is not None and size != self.size:
            raise self._stale(f"has {size:,} bytes, but {self.size:,} in {self.stored.shown}")
        return table

    def _table_in_place_of_stored(self) -> Table:
        table = index.ensure_table(self.file, self._check_ending)
        assert table
        table = table.under(replace(self.rule, grouping=self.grouping))
        self._check_count(table.samples)
        return table

    def _scanned_table(self, is_quiet: bool) -> Table:
        table = index.ensure_table(self.file, self._check_table)
        assert table
        self._check_table(table)
        table = table.under(self.rule)
        if self.claim and not is_quiet:  # Opening the dataset may not have seen this table, and so not warned.
            oddities = Oddities()
            oddities.add(self.file.shown, table)
            for topic, message in oddities.messages(self.file.shown).items():
                warn(message, once_for=f"{topic} {self.file.folder.identify()}")
        return table

    def _keep(self, table: Table) -> None:
        self._table = table
        _with_tables.append(weakref.ref(self))
        if len(_with_tables) > _MOST_TABLES:
            oldest = _with_tables.popleft()()
            if oldest:
                oldest._table = None

    def _check_table(self, table: Table) -> None:
        self._check_ending(table)
        self._check_count(table.counts.under(self.rule))

    def _check_ending(self, table: Table) -> None:
        """A cut between two members looks like a tar that was written without its closing blocks."""
        found = table.counts.under(self.rule)
        if self.claim and not table.is_terminated and found != self.claim.samples:
            counts = f"it holds {found:,} samples, and {self.claim.side_file} says {self.claim.samples:,}"
            raise ShardError.of(self.file.shown, f"is cut off: it has no end-of-archive blocks, {counts}")

    def _check_count(self, found: int) -> None:
        if found == self.count:
            return
        teller = "its index"
        if self.stored:
            teller = self.stored.shown
        elif self.claim:
            teller = self.claim.side_file
        raise self._stale(f"holds {found:,} samples, but {teller} says {self.count:,}")

    def _moved(self, entry: Entry) -> ShardError:
        return self._stale(f"is damaged or has changed: {entry.key} is not where it was")

    def _stale(self, problem: str) -> ShardError:
        command = "streamdata index --store" if self.stored else "streamdata index"
        remedy = (
            f"If the shard is as it should be, run `{command} {self.file.folder.show()}`. Otherwise download it again"
        )
        return ShardError.of(self.file.shown, problem, remedy)
