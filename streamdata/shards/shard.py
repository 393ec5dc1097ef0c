"""What the rest of the library needs of a file of samples. A new container is one subclass of `Shard`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, NamedTuple

from streamdata.formats.sources import Places
from streamdata.order.cycles import Layout
from streamdata.shards.oddities import Oddities
from streamdata.shards.table import SampleRule
from streamdata.storage.files import digest
from streamdata.storage.spans import Span
from streamdata.storage.stored_file import StoredFile

if TYPE_CHECKING:
    import pyarrow as pa

UNCOUNTED = -1


class Effort(Enum):
    """How far to go for a shard's count."""

    LOOK_UP = auto()  # In the user's cache.
    SCAN_UNLESS_BEGUN = auto()  # By another process.
    SCAN = auto()


class Entry(NamedTuple):
    """One row of a shard, before any of its bytes are read."""

    key: str
    members: tuple[str, ...]  # Extensions in a tar, and bare names in a file with typed fields.
    address: int  # Where the shard finds the row again.


@dataclass
class Inspection:
    """What is odd about a shard, though it can be read."""

    left_out: list[str] = field(default_factory=list)  # The first member of each group that is no sample.
    is_terminated: bool = True


class Shard(ABC):
    """One file: its rows, their members' bytes, and its columns. It knows nothing of decoding, order or ranks.

    Reading takes three steps, so that the bytes of many rows of many shards can be fetched in one go:
    `entry` says what members a row has, `locate` where some of them lie, and `unpack` takes those bytes.
    Each may raise `SampleError` for its row, and `ShardError` for the file.
    """

    file: StoredFile
    count: int  # Of its rows; `UNCOUNTED` until `find_count` has settled it.

    is_tar = False  # Whether it has a table in the index, and members that are files.
    is_skipped = False
    is_counted = True  # False for a skipped shard whose count is only a stand-in for the unknown.
    grouping = 2  # The version of the rules by which members make rows: see `grouping.py`.
    rule = SampleRule()  # Which of its rows are samples.
    usual_places = Places()  # Where the file itself says that images and labels are.
    typed_members: tuple[str, ...] = ()  # The bare names that every row has.

    @abstractmethod
    def entry(self, row: int) -> Entry: ...

    @abstractmethod
    def locate(self, entry: Entry, members: Sequence[int]) -> list[Span]: ...

    @abstractmethod
    def unpack(self, entry: Entry, members: Sequence[int], blobs: list[memoryview]) -> list[Any]:
        """For each member: its bytes if it has an extension, else its value."""

    @abstractmethod
    def stems(self) -> Iterable[str]:
        """The end of each row's key."""

    @property
    def size(self) -> int | None:
        """In bytes as stored, if that can be known."""
        return self.file.stamp.size

    @property
    def is_count_certain(self) -> bool:
        return True

    @property
    def has_offsets(self) -> bool:
        """Whether rows can be located without fetching the whole file."""
        return False

    @property
    def fingerprint(self) -> str:
        """Tells its samples from others, wherever the file is copied to. Empty if that is not at hand."""
        return digest(self.size, self.count)

    @property
    def columns_version(self) -> object:
        """Changes whenever its columns may have."""
        return self.file.stamp, self.rule

    @property
    def class_names(self) -> list[str] | None:
        return None

    def key(self, row: int) -> str:
        return self.entry(row).key

    def layout(self) -> Layout | None:
        """The blocks within it that are cheap to read together. None if it is one block."""
        return None

    def stored_section(self, name: str) -> memoryview | None:
        """A section of its table in the index that is stored beside the data."""
        return None

    def confirm_unchanged(self) -> None:  # noqa: B027
        """Called after each read, for a file whose bytes cannot show that it was replaced."""

    def find_count(self, effort: Effort, oddities: Oddities) -> None:  # noqa: B027
        """Takes the count from the file itself, whatever a stored index or a side file says."""

    def scan(self) -> None:
        """`find_count`, whatever it takes, and without a word of what is odd."""
        self.find_count(Effort.SCAN, Oddities())

    def learn_fingerprint(self) -> None:
        if not self.is_count_certain:
            self.scan()

    @property
    def has_stored_columns(self) -> bool:
        """Whether its columns lie apart from its samples, so that reading them costs little."""
        return False

    def column_names(self) -> list[str]:
        """Its own, apart from `stem`."""
        return []

    def read_columns(self, names: Sequence[str]) -> "pa.Table | None":
        """Those of them that it has, with a row for each of its own. None if they can no longer be known."""
        import pyarrow as pa

        from streamdata.formats import arrow

        if "stem" in names:
            return pa.table({"stem": pa.array(list(self.stems()), pa.string())})
        return arrow.no_columns(self.count)

    def inspect(self) -> Inspection:
        """Checks the whole file against its count."""
        return Inspection()

    def with_grouping(self, version: int) -> "Shard":
        """The shard with the rows that it had under that version of the rules."""
        return self

    def with_count(self, count: int) -> "Shard":
        """The shard with the count that a saved state implies. Only one that cannot be read takes that on trust."""
        return self
