"""Reading rows of shards: all the bytes in one go, and then each source's value."""

from collections import deque
from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import Any

from streamdata.errors import MissingFieldError, SampleError, detached
from streamdata.formats.decoders import EncodedImage
from streamdata.formats.sources import Lookup, Source, convert, look_up, name_of
from streamdata.shards.bound import BoundShard
from streamdata.shards.shard import Entry, Shard
from streamdata.storage.spans import Span, read_spans

Row = tuple[BoundShard, int]

# A sample's entry, its lookup, how many spans it has, and why it has none. A plain tuple, since Python reuses
# those, and does not count them towards its next search for garbage.
_Located = tuple[Entry, Lookup, int, SampleError | None]


@dataclass(slots=True)
class Record:
    """The members of one sample that hold some sources, read but not yet decoded."""

    key: str
    extensions: tuple[str, ...]  # Of all its members.
    lookup: Lookup
    members: Sequence[Any] = ()
    size: int = 0  # Of what was read, in bytes.
    error: SampleError | None = None  # Why nothing of the sample could be read.
    row: Row | None = None  # For its columns.

    def value(self, number: int, source: Source) -> Any:
        """Decodes the `number`-th of the sources that were asked for. Raises `SampleError`."""
        if self.error:
            raise self.error
        reader = self.lookup.readers[number]
        if reader is None:
            return self._from_column(name_of(source))
        member, decode = reader
        return decode(self.members[member], self.key)

    def _from_column(self, source: str) -> Any:
        if self.row:
            bound, row = self.row
            column = bound.column_for(source)
            if column:
                return convert(source, bound.value(column, row), self.key)
        raise MissingFieldError(source)


def read_records(
    rows: Sequence[Row], sources: tuple[Source, ...], *, by_range: bool, sparse: Set[Shard] = frozenset()
) -> list[Record]:
    """With `by_range`, remote shards are not downloaded whole if that can be helped. `sparse` ones never are."""
    located: deque[_Located] = deque()
    spans: list[Span] = []
    for bound, number in rows:
        entry = bound.shard.entry(number)
        lookup = look_up(sources, entry.members, bound.places)
        try:
            own_spans = bound.shard.locate(entry, lookup.members)
            spans += own_spans
            located.append((entry, lookup, len(own_spans), None))
        except SampleError as error:
            located.append((entry, lookup, 0, detached(error)))

    shards = {bound.shard for bound, _ in rows}
    ranged = {shard.file for shard in shards if by_range and shard.file.folder.is_remote and shard.has_offsets}
    blobs = deque(read_spans(spans, by_range=ranged, sparse={shard.file for shard in shards & sparse}))
    for shard in shards:
        shard.confirm_unchanged()

    # Entries and blobs are let go one by one. When objects pile up, Python looks for garbage, and all threads wait.
    records = []
    for row in rows:
        bound, _ = row
        entry, lookup, span_count, failure = located.popleft()
        record = Record(entry.key, entry.members, lookup, error=failure, row=row)
        if failure is None:
            own_blobs = [blobs.popleft() for _ in range(span_count)]
            _unpack(record, bound.shard, entry, own_blobs)
        records.append(record)
    return records


def _unpack(record: Record, shard: Shard, entry: Entry, blobs: list[memoryview]) -> None:
    record.size = sum(map(len, blobs))
    try:
        record.members = tuple(shard.unpack(entry, record.lookup.members, blobs))
    except SampleError as error:
        record.error = detached(error)


def read_rows(
    rows: Sequence[Row], sources: tuple[str, ...], *, by_range: bool
) -> list[tuple[str, list[Any] | SampleError]]:
    """Each sample's key, and its values or why it has none. The source `image` is left as it is stored."""
    results: list[tuple[str, list[Any] | SampleError]] = []
    for record in read_records(rows, sources, by_range=by_range):
        try:
            values = [_plain(record.value(number, source), source) for number, source in enumerate(sources)]
            results.append((record.key, values))
        except SampleError as error:
            results.append((record.key, detached(error)))
    return results


def _plain(value: Any, source: str) -> Any:
    if not isinstance(value, EncodedImage):
        return value
    return value.stored if source == "image" else value.decode()
