"""What the loader needs of a file of samples. Tar shards and FFCV files both give this."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from streamdata.order.cycles import Layout
from streamdata.storage.spans import Span
from streamdata.storage.stored_file import StoredFile


class Shard(Protocol):
    """Reading is split in two, so that the bytes of many samples can be fetched in one go."""

    file: StoredFile
    count: int

    @property
    def size(self) -> int | None:
        """In bytes as stored, if that can be known."""

    @property
    def has_offsets(self) -> bool:
        """Whether samples can be located without fetching the whole file."""

    def layout(self) -> Layout | None:
        """None for a shard that is read as one block."""

    def stems(self) -> Iterable[str]: ...

    def key(self, row: int) -> str: ...

    def fields(self, row: int) -> Sequence[str]:
        """The names that a sample's stored parts can be asked for by."""

    def locate(self, row: int, fields: tuple[str, ...]) -> tuple[str, list[Span], Any]:
        """A sample's key, a span for each field, and whatever `unpack` needs. May raise `SampleError`."""

    def unpack(self, key: str, blobs: list[memoryview], recipe: Any) -> list[Any]:
        """The fields' values, with the image still encoded. May raise `SampleError`."""
