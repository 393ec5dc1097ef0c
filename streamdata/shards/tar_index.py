"""Where a tar's table comes from: the stored index, the cached one, or a scan. A side file may give the count."""

import copy
import weakref
from collections import deque
from dataclasses import replace
from typing import Any, NamedTuple

from streamdata.errors import ShardError, warn
from streamdata.shards import index, tar, version_1
from streamdata.shards.oddities import Oddities
from streamdata.shards.shard_index import UNCOUNTED, Effort, Inspection, ShardIndex
from streamdata.shards.stored_index import IndexReplaced, StoredIndex
from streamdata.shards.table import Counts, SampleRule, Table, encode_table
from streamdata.storage.stored_file import StoredFile

# Linux allows a process 65,530 mappings.
_MOST_TABLES = 20_000
_with_tables: "deque[weakref.ref[TarIndex]]" = deque()


class Claim(NamedTuple):
    """A count that a shard's writer left, and the side file that it is in."""

    samples: int
    side_file: str


class TarIndex(ShardIndex):
    def __init__(self, file: StoredFile, rule: SampleRule, stored: StoredIndex | None, claim: Claim | None) -> None:
        super().__init__(file, claim.samples if claim else UNCOUNTED, rule)
        self.grouping = rule.grouping
        self.claim = claim
        self.stored: StoredIndex | None = None
        self._counts: Counts | None = None
        self._table: Table | None = None
        if stored and stored.rows[file.name].can_serve(rule):
            row = stored.rows[file.name]
            self.stored = stored
            self.count = row.counts.under(rule)
            self._counts = row.counts
            if row.table_version == version_1.VERSION:
                self.grouping = version_1.VERSION

    @property
    def size(self) -> int | None:
        if self.stored:
            return self.stored.rows[self.file.name].size
        return self.file.stamp.size

    @property
    def is_count_certain(self) -> bool:
        return self._counts is not None

    @property
    def fingerprint(self) -> str:
        return self._counts.fingerprint if self._counts else ""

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

    def table_to_store(self) -> Table:
        self.scan()
        table = index.current_table(self.file)
        assert table
        return table

    def under(self, rule: SampleRule) -> "TarIndex":
        other = copy.copy(self)  # Which leaves out the loaded table.
        other.rule = rule
        other.grouping = rule.grouping
        if self._counts:
            other.count = self._counts.under(rule)
        return other

    def stored_section(self, name: str) -> memoryview | None:
        if not self.stored:
            return None
        return self.known_table().section(name)

    def known_table(self) -> Table:
        """Returns the table, without a look at the shard itself if an index is stored."""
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
            raise self.stale_error(f"has {size:,} bytes, but {self.size:,} in {self.stored.shown}")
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
        raise self.stale_error(f"holds {found:,} samples, but {teller} says {self.count:,}")

    def stale_error(self, problem: str) -> ShardError:
        """Returns the error for a shard that no longer fits its table, with the command that mends that."""
        command = "streamdata index --store" if self.stored else "streamdata index"
        remedy = (
            f"If the shard is as it should be, run `{command} {self.file.folder.show()}`. Otherwise download it again"
        )
        return ShardError.of(self.file.shown, problem, remedy)
