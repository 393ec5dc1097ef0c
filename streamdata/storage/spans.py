"""Reading many pieces of many shards at once."""

import os
from collections import defaultdict
from collections.abc import Sequence

from streamdata.errors import ShardError
from streamdata.storage.stored_file import StoredFile

try:
    from streamdata.storage._pread import read_all
except ImportError:

    def read_all(spans: tuple[tuple[bytes, int, int], ...], /) -> list[memoryview | None]:
        return [None] * len(spans)


Span = tuple[StoredFile, int, int]  # File, offset and size.

# Reading across a gap this small is cheaper than a second request.
_LARGEST_GAP = 64 << 10


def read_spans(spans: Sequence[Span], *, by_range: set[StoredFile]) -> list[memoryview]:
    """Files in `by_range` are remote, and are not downloaded whole for this."""
    blobs = read_all(tuple([(file.path, offset, size) for file, offset, size in spans]))
    unread: dict[StoredFile, list[int]] = defaultdict(list)
    for at, blob in enumerate(blobs):
        if blob is None:
            unread[spans[at][0]].append(at)
    for file, places in unread.items():
        places.sort(key=lambda at: spans[at][1])
        ranged = file in by_range and not file.cache_entry.path.exists()
        for at, data in zip(places, (_request if ranged else _read)(file, [spans[at][1:] for at in places])):
            if len(data) < spans[at][2]:
                raise ShardError.of(file.shown, "is cut off: it is shorter than when it was indexed")
            blobs[at] = memoryview(data)
    return blobs  # type: ignore[return-value]


def _read(file: StoredFile, pieces: list[tuple[int, int]]) -> list[bytes]:
    with file.open() as local:
        return [os.pread(local.fileno(), size, offset) for offset, size in pieces]


def _request(file: StoredFile, pieces: list[tuple[int, int]]) -> list[bytes]:
    runs: list[list[tuple[int, int]]] = []
    for offset, size in pieces:
        if not runs or offset > sum(runs[-1][-1]) + _LARGEST_GAP:
            runs.append([])
        runs[-1].append((offset, size))
    blobs = []
    for run in runs:
        start, stop = run[0][0], max(map(sum, run))
        with file.with_shard_context():
            data = b"".join(file.folder.chunks(file.name, start, stop, expect=file.stamp))
        blobs += [data[offset - start : offset - start + size] for offset, size in run]
    return blobs
