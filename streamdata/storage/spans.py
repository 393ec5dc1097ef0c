"""Reading many pieces of many shards at once."""

import os
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from streamdata.errors import ShardError
from streamdata.storage import descriptors
from streamdata.storage.files import again_if_stale
from streamdata.storage.stored_file import StoredFile

try:
    from streamdata.storage._pread import read_all

    IS_NATIVE = True
except ImportError:
    IS_NATIVE = False

    def read_all(spans: tuple[tuple[bytes, int, int, int], ...], /) -> list[memoryview | None]:
        return [None] * len(spans)


Span = tuple[StoredFile, int, int]  # File, offset and size.

# Reading across a gap this small is cheaper than a second request.
_LARGEST_GAP = 64 << 10


def read_spans(spans: Sequence[Span], *, by_range: set[StoredFile]) -> list[memoryview]:
    """Files in `by_range` are remote, and are not downloaded whole for this."""
    blobs = _read_what_is_at_hand(spans)
    unread: dict[StoredFile, list[int]] = defaultdict(list)
    for place, blob in enumerate(blobs):
        if blob is None:
            unread[spans[place][0]].append(place)
    for file, places in unread.items():
        places.sort(key=lambda place: spans[place][1])
        pieces = [spans[place][1:] for place in places]
        if file in by_range and not os.path.exists(file.cache_entry.path):
            found = _request(file, pieces)
        else:
            descriptors.forget(file.path)  # It may be of a file that has been replaced since.
            found = again_if_stale(partial(_read, file, pieces))
        for place, data in zip(places, found):
            if len(data) < spans[place][2]:
                raise ShardError.of(file.shown, "is cut off: it is shorter than when it was indexed")
            blobs[place] = memoryview(data)
    return blobs  # type: ignore[return-value]


def _read_what_is_at_hand(spans: Sequence[Span]) -> list[memoryview | None]:
    """From the files whose local path is known, in one call. Any failure gives None."""
    held = {}
    requests = []
    for file, offset, size in spans:
        descriptor = None
        if file.is_kept_open:
            if file not in held:
                held[file] = descriptors.keep_open(file.path)
            descriptor = held[file]
        requests.append((file.path, descriptor.number if descriptor else -1, offset, size))
    return read_all(tuple(requests))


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
