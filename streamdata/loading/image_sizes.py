"""The size of each sample's image, known before it is loaded.

A shard's sizes are a row of `_HEADER` for each sample. They come from the index that is stored beside the data,
or else from the images' headers, which are read once and kept in the user's cache.
"""

import threading
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from streamdata.datasets.blend import Blend
from streamdata.datasets.reading import read_records
from streamdata.errors import SampleError
from streamdata.formats.decoders import EncodedImage
from streamdata.formats.images import StoredImage
from streamdata.formats.sources import Source, look_up, name_of
from streamdata.imaging.geometry import Sizes
from streamdata.imaging.headers import read_headers
from streamdata.order.hashing import Ints
from streamdata.shards.bound import BoundShard
from streamdata.shards.index import table_path
from streamdata.shards.shard import Shard
from streamdata.shards.tar import BLOCK
from streamdata.storage.files import locked, make_cache_folder, map_file, write_whole
from streamdata.storage.spans import read_spans

Headers = NDArray[np.uint16]

SECTION = "image sizes"  # Of a table in the stored index. It describes the usual image of each sample.

_HEADER = np.dtype(("<u2", 3))  # Stored width and height, or zeros; and 1 if the EXIF orientation swaps them.
_USUAL_HEADER_BYTES = 4096
_ROWS_AT_ONCE = 256
_WHOLE_IMAGES_AT_ONCE = 16
_MOST_SHARDS_MAPPED = 8192


class ImageSizes:
    def __init__(self, blend: Blend, source: Source, *, exif_orientation: bool) -> None:
        self._blend = blend
        self._source = source
        self._exif_orientation = exif_orientation
        self._by_shard: OrderedDict[BoundShard, Headers] = OrderedDict()
        self._lock = threading.Lock()

    def of(self, samples: Ints) -> Sizes:
        """As the images will be when they are decoded. Zeros for one that is missing or damaged."""
        headers = np.zeros((len(samples), 3), np.int64)
        for source, where, indices in self._blend.by_source(samples):
            numbers, rows = source.find(indices)
            order = np.argsort(numbers, kind="stable")
            distinct, starts = np.unique(numbers[order], return_index=True)
            for number, own in zip(distinct.tolist(), np.split(order, starts[1:])):
                if not source.is_skipped[number]:
                    headers[where[own]] = self._headers(source.bound[number])[rows[own]]
        sizes = headers[:, :2]
        if self._exif_orientation:
            is_turned = headers[:, 2] == 1
            sizes[is_turned] = sizes[is_turned, ::-1]
        return sizes

    def needs_downloads(self) -> bool:
        """Whether a shard has to be fetched to learn its sizes. The answer is the same on every node."""
        for source in self._blend.sources:
            first = next((bound for bound in source.bound if bound.shard.count and not bound.shard.is_skipped), None)
            if first and first.shard.file.folder.is_remote and self._stored(first) is None:
                return True
        return False

    def shards_to_read(self, samples: Ints) -> list[Shard]:
        """Those whose images `of` would have to look at."""
        shards = []
        for source, _, indices in self._blend.by_source(samples):
            for number in np.unique(source.find(indices)[0]).tolist():
                bound = source.bound[number]
                if not bound.shard.is_skipped and bound not in self._by_shard and not self._path(bound).exists():
                    shards.append(bound.shard)
        return shards

    def _headers(self, bound: BoundShard) -> Headers:
        with self._lock:
            headers = self._by_shard.get(bound)
        if headers is None:
            headers = self._stored(bound)
        if headers is None:
            headers = self._cached_or_read(bound)
        with self._lock:
            self._by_shard[bound] = headers
            if len(self._by_shard) > _MOST_SHARDS_MAPPED:
                self._by_shard.popitem(last=False)
        return headers

    def _stored(self, bound: BoundShard) -> Headers | None:
        if self._source != "image" or bound.places.image is not None:
            return None
        return _parsed(bound.shard.stored_section(SECTION), bound.shard.count)

    def _path(self, bound: BoundShard) -> Path:
        shard = bound.shard
        file = shard.file
        rows = (shard.count, shard.grouping, name_of(self._source), bound.places.image)
        return table_path(SECTION, file.folder.identify(file.name), *file.stamp, *rows)

    def _cached_or_read(self, bound: BoundShard) -> Headers:
        path = self._path(bound)
        headers = _load(path, bound.shard.count)
        if headers is not None:
            return headers
        make_cache_folder(path.parent)
        with locked(path.with_suffix(".lock")):  # Of a node's ranks, one reads and the others wait.
            headers = _load(path, bound.shard.count)
            if headers is None:
                headers = read_shard(bound, self._source)
                with write_whole(path, durable=False) as file:
                    file.write(headers.tobytes())
        return headers


def read_shard(bound: BoundShard, source: Source = "image") -> Headers:
    """From the start of each image where that is enough, and else from all of it."""
    count = bound.shard.count
    headers = np.zeros((count, 3), np.int64)
    if bound.shard.is_tar:
        for first in range(0, count, _ROWS_AT_ONCE):
            rows = range(first, min(first + _ROWS_AT_ONCE, count))
            headers[first : rows.stop] = read_headers(_starts_of_members(bound, rows, source))
    unknown = np.flatnonzero(headers[:, 0] == 0).tolist()
    for first in range(0, len(unknown), _WHOLE_IMAGES_AT_ONCE):
        some = unknown[first : first + _WHOLE_IMAGES_AT_ONCE]
        headers[some] = read_headers(_whole_images(bound, some, source))
    return np.minimum(headers, np.iinfo(np.uint16).max).astype(_HEADER.base)


def _starts_of_members(bound: BoundShard, rows: range, source: Source) -> list[StoredImage]:
    spans = {}
    for row in rows:
        entry = bound.shard.entry(row)
        members = look_up((source,), entry.members, bound.places).members
        with suppress(SampleError):
            for file, offset, size in bound.shard.locate(entry, members):  # Each begins with the tar's own header.
                spans[row] = (file, offset + BLOCK, min(size - BLOCK, _USUAL_HEADER_BYTES))
    starts = dict(zip(spans, read_spans(list(spans.values()), by_range=set())))
    return [starts.get(row, b"") for row in rows]


def _whole_images(bound: BoundShard, rows: list[int], source: Source) -> list[StoredImage]:
    images: list[StoredImage] = []
    for record in read_records([(bound, row) for row in rows], (source,), by_range=False):
        try:
            value = record.value(0, source)
        except SampleError:
            value = None
        if isinstance(value, EncodedImage):
            value = value.stored
        is_pixels = isinstance(value, np.ndarray) and value.shape[2:] == (3,)
        if is_pixels:
            images.append(np.ascontiguousarray(value, np.uint8))
        elif isinstance(value, bytes | memoryview):
            images.append(value)
        else:
            images.append(b"")
    return images


def _load(path: Path, count: int) -> Headers | None:
    with suppress(OSError), open(path, "rb") as file:
        return _parsed(map_file(file), count)
    return None


def _parsed(data: memoryview | None, count: int) -> Headers | None:
    """None unless it has a row for each sample, as it may not after a crash."""
    if data is None or len(data) != count * _HEADER.itemsize:
        return None
    return np.frombuffer(data, _HEADER.base).reshape(count, 3)
