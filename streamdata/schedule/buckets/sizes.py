"""The size of each sample's image, known before it is loaded.

A shard's sizes are a row of `HEADER` for each sample. They come from the first of these that it has:

- the index that is stored beside the data;
- columns `width` and `height`, if a few images of the folder's first shard bear them out. They may instead describe
  the images as they were before a download resized or padded them, and they say nothing of EXIF orientation;
- the images' headers.

The last two are read once, and kept in the user's cache.
"""

import threading
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path

import numpy as np

from streamdata.datasets.blend import Blend
from streamdata.formats.sources import Source, name_of
from streamdata.imaging.buckets import aspects_of
from streamdata.imaging.geometry import Sizes
from streamdata.imaging.headers import read_headers
from streamdata.order.hashing import Ints
from streamdata.schedule.buckets.headers import HEADER, SECTION, Headers, completed, read_shard, whole_images
from streamdata.shards.bound import BoundShard
from streamdata.shards.index import table_path
from streamdata.shards.shard import Shard
from streamdata.storage.derived import derive, derived_path
from streamdata.storage.files import locked, make_cache_folder, map_file, write_whole

_MOST_SHARDS_MAPPED = 8192

_SIZE_COLUMNS = ("width", "height")
_IMAGES_TO_CHECK = 32
_SAME_ASPECT = 0.02
_SHARE_THAT_MUST_AGREE = 0.9


class ImageSizes:
    def __init__(self, blend: Blend, source: Source, *, exif_orientation: bool) -> None:
        self._blend = blend
        self._source = source
        self._exif_orientation = exif_orientation
        self._by_shard: OrderedDict[BoundShard, Headers] = OrderedDict()
        self._trusted: dict[tuple[object, ...], bool] = {}
        self._first_shards = _first_of_each_origin(blend)
        self._needs_downloads: bool | None = None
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
        """Whether shards have to be fetched to learn their sizes. The answer is the same on every node."""
        if self._needs_downloads is None:
            remote = [first for first in self._first_shards.values() if first.shard.file.folder.is_remote]
            self._needs_downloads = not all(self._is_known_from_afar(first) for first in remote)
        return self._needs_downloads

    def shards_to_read(self, samples: Ints) -> list[Shard]:
        """Those that `of` would have to look into."""
        shards = []
        for source, _, indices in self._blend.by_source(samples):
            for number in np.unique(source.find(indices)[0]).tolist():
                bound = source.bound[number]
                if bound.shard.is_skipped or bound in self._by_shard or self._is_known_from_afar(bound):
                    continue
                if not self._path(bound).exists():
                    shards.append(bound.shard)
        return shards

    def _is_known_from_afar(self, bound: BoundShard) -> bool:
        """Columns are matched to samples by name, and without a stored index only the shard itself has the names."""
        return self._stored(bound) is not None or (bound.shard.has_offsets and self._trusts_columns(bound))

    def _trusts_columns(self, bound: BoundShard) -> bool:
        if self._source != "image" or self._exif_orientation:
            return False
        origin = _origin_of(bound)
        if origin not in self._trusted:
            first = self._first_shards[origin]
            is_trusted = False
            if _may_have_size_columns(first):
                path = derived_path("columns describe images", first.columns_version, first.places.image)
                verdict = derive(path, lambda file: file.write(bytes([_columns_describe_images(first)])))
                is_trusted = bool(verdict[0])
            self._trusted[origin] = is_trusted
        return self._trusted[origin]

    def _headers(self, bound: BoundShard) -> Headers:
        with self._lock:
            headers = self._by_shard.get(bound)
        if headers is None:
            headers = self._stored(bound)
        if headers is None and self._trusts_columns(bound):
            path = derived_path(SECTION, bound.columns_version, bound.places.image)
            headers = _parsed(derive(path, lambda file: file.write(_from_columns(bound).tobytes())), bound.shard.count)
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


def _first_of_each_origin(blend: Blend) -> dict[tuple[object, ...], BoundShard]:
    first: dict[tuple[object, ...], BoundShard] = {}
    for source in blend.sources:
        for bound in source.bound:
            if bound.shard.count and not bound.shard.is_skipped:
                first.setdefault(_origin_of(bound), bound)
    return first


def _origin_of(bound: BoundShard) -> tuple[object, ...]:
    """The same for shards that were presumably written alike."""
    return bound.shard.file.folder.identify(), bound.places.image, tuple(bound.joined_names)


def _may_have_size_columns(bound: BoundShard) -> bool:
    """Those in a tar's JSON members would cost as much to read as the headers."""
    return bound.shard.has_stored_columns or set(_SIZE_COLUMNS) <= set(bound.joined_names)


def _sizes_in_columns(bound: BoundShard) -> Sizes:
    """Zeros where they have none."""
    sizes = np.zeros((bound.shard.count, 2), np.int64)
    table = bound.read_columns(_SIZE_COLUMNS) if _may_have_size_columns(bound) else None
    if table is None or table.num_columns < len(_SIZE_COLUMNS):
        return sizes
    with suppress(TypeError, ValueError):  # They are not numbers.
        values = np.column_stack([np.array(table[name].to_pylist(), float) for name in _SIZE_COLUMNS])
        sizes[:] = np.clip(np.nan_to_num(values), 0, np.iinfo(np.uint16).max)
    return sizes


def _from_columns(bound: BoundShard) -> Headers:
    return completed(np.pad(_sizes_in_columns(bound), [(0, 0), (0, 1)]), bound, "image")


def _columns_describe_images(bound: BoundShard) -> bool:
    """Only the shape matters, so the size before a resize that kept it will do."""
    claimed = _sizes_in_columns(bound)
    filled = np.flatnonzero(claimed.all(axis=1))
    if not len(filled):
        return False
    rows = filled[:: -(-len(filled) // _IMAGES_TO_CHECK)]
    real = read_headers(whole_images(bound, rows.tolist(), "image", by_range=True))[:, :2]
    agrees = np.abs(aspects_of(real) - aspects_of(claimed[rows])) < _SAME_ASPECT
    return bool(agrees.mean() >= _SHARE_THAT_MUST_AGREE)


def _load(path: Path, count: int) -> Headers | None:
    with suppress(OSError), open(path, "rb") as file:
        return _parsed(map_file(file), count)
    return None


def _parsed(data: memoryview | None, count: int) -> Headers | None:
    """None unless it has a row for each sample, as it may not after a crash."""
    if data is None or len(data) != count * HEADER.itemsize:
        return None
    return np.frombuffer(data, HEADER.base).reshape(count, 3)
