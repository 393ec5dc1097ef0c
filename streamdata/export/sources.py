"""Everything that can be exported, as cheap tasks and a way to load them in a worker."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image
from torch.utils.data import IterableDataset, Subset

from streamdata.datasets.absence import require_field
from streamdata.datasets.catalog import Catalog, PathLike
from streamdata.datasets.dataset import Dataset
from streamdata.datasets.shard import Shard
from streamdata.datasets.source import Source, read_rows
from streamdata.datasets.survey import survey
from streamdata.datasets.tar_shard import TarShard
from streamdata.errors import MissingFieldError, SampleError
from streamdata.export.folders import ClassFolders
from streamdata.export.parallel import chunked, map_in_order
from streamdata.formats.grouping import image_among
from streamdata.loading.seeding import generators_restored, seed_generators
from streamdata.order.hashing import Purpose, hash_words
from streamdata.storage.cache import Cache

# A sample's name, and its (image, label) or why it has none.
Loaded = tuple[str, Sequence[Any] | SampleError]

_SHARDS_AHEAD = 2


@dataclass(frozen=True)
class Feed:
    tasks: Iterable[Any]
    load: Callable[[list[Any]], Iterable[Loaded]]
    count: int | None
    runs_python: bool = False  # Loading calls the user's code, so it needs processes.


def feed_of(dataset: Any, indices: Sequence[int] | None) -> Feed:
    if isinstance(dataset, Dataset):
        return _from_ours(dataset if indices is None else dataset.select(indices))
    if isinstance(dataset, str | Path):
        raise TypeError(f"dataset is {dataset!r}, a path. Pass shards as remote=, or a folder as ImageFolder(...).")
    is_indexable = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if isinstance(dataset, IterableDataset) or not (is_indexable or isinstance(dataset, ClassFolders)):
        return Feed(_picked(dataset, indices), _load_items, None if indices is None else len(indices))
    length = len(dataset.samples) if isinstance(dataset, ClassFolders) else len(dataset)
    if outside := [index for index in indices or () if not -length <= index < length]:
        raise IndexError(f"Index {outside[0]:,} is outside this dataset of {length:,} samples.")
    chosen = range(length) if indices is None else indices
    if type(dataset) is Subset:
        return feed_of(dataset.dataset, [int(dataset.indices[index]) for index in chosen])
    if _is_plain_folder(dataset):  # Its files are decoded faster here, and can be kept as they are.
        return Feed((dataset.samples[index] for index in chosen), _load_files, len(chosen))
    return Feed(chosen, partial(_load_indexed, dataset), len(chosen), runs_python=True)


def feed_of_shards(remote: PathLike | Iterable[PathLike], catalog: Catalog, cache: Cache) -> Feed:
    """Counts each shard only when its turn is near, so that it is downloaded once, however small the cache."""
    shards = [
        found.shard(name, entry.places, cache)
        for entry in catalog.plain_entries(remote)
        for found in (survey(location, entry.split) for location in catalog.locations(entry))
        for name in found.names
    ]

    def counted(shard: Shard) -> Shard:
        if isinstance(shard, TarShard):
            shard.count_by_scanning()
        return shard

    ready = map_in_order(ThreadPoolExecutor(_SHARDS_AHEAD), counted, shards, _SHARDS_AHEAD)
    return Feed(((shard, row) for shard in ready for row in range(shard.count)), _load_rows, None)


def _from_ours(dataset: Dataset) -> Feed:
    blend = dataset._blend
    runs = (blend.in_dataset_order(dataset._positions(run)) for run in chunked(range(len(dataset)), 4096))
    return Feed((row for samples in runs for row in blend.rows(samples)), _load_rows, len(dataset))


def _load_rows(rows: list[tuple[Shard, int]]) -> list[Loaded]:
    records = read_rows(rows, ("image", "label"), by_range=True)
    if all(isinstance(values, MissingFieldError) for _, values in records):
        require_field(Source([rows[0][0]]), "label", rows[0][0])
    return list(records)


def _is_plain_folder(dataset: Any) -> bool:
    folder = sys.modules.get("torchvision.datasets.folder")
    return isinstance(dataset, ClassFolders) or bool(
        folder
        and isinstance(dataset, folder.DatasetFolder)
        and type(dataset).__getitem__ is folder.DatasetFolder.__getitem__
        and dataset.loader in (folder.default_loader, folder.pil_loader)
        and dataset.transform is dataset.target_transform is None
    )


def _load_files(samples: list[tuple[str, int]]) -> Iterator[Loaded]:
    return ((str(path), (Path(path).read_bytes(), label)) for path, label in samples)


def _load_indexed(dataset: Any, indices: list[int]) -> Iterator[Loaded]:
    files = getattr(dataset, "samples", None) if hasattr(dataset, "class_to_idx") else None
    with generators_restored():
        for index in indices:
            name = str(files[index][0]) if files else f"sample {index}"
            seed_generators(hash_words(Purpose.EXPORT, index))
            try:
                yield name, _pair(dataset[index])
            except (OSError, SyntaxError, Image.DecompressionBombError) as error:
                if getattr(error, "errno", None):  # The disk failed, not Pillow.
                    raise
                yield name, SampleError(f"its image cannot be decoded: {error}")


def _picked(items: Iterable[Any], indices: Sequence[int] | None) -> Iterator[tuple[int, Any]]:
    if indices is None:
        yield from enumerate(items)
        return
    if list(indices) != sorted(set(indices)) or min(indices, default=0) < 0:
        raise ValueError("An iterable is read once, so indices must increase, from 0 up.")
    numbered = enumerate(items)
    for index in indices:
        if not (found := next((pair for pair in numbered if pair[0] == index), None)):
            raise IndexError(f"The dataset ended before index {index:,}.")
        yield found


def _load_items(items: list[tuple[int, Any]]) -> Iterator[Loaded]:
    for number, item in items:
        yield (item.get("__key__") if isinstance(item, Mapping) else None) or f"sample {number}", _pair(item)


def _pair(item: Any) -> Sequence[Any] | SampleError:
    """From a tuple, or from a dict as webdataset, the datapipes or Hugging Face give."""
    if not isinstance(item, Mapping):
        is_pair = isinstance(item, tuple | list) and len(item) == 2
        return item if is_pair else SampleError(f"it is not an (image, label) pair: {item!r:.60}")
    fields = {"." + str(name).lstrip("."): value for name, value in item.items()}
    at = image_among(tuple(fields))
    pair: tuple[Any, Any]
    pair = fields.get(".image") if at is None else list(fields.values())[at], fields.get(".cls", fields.get(".label"))
    if pair[0] is None or pair[1] is None:
        return MissingFieldError("image" if pair[0] is None else "label")
    return [value.read() if hasattr(value, "read") else value for value in pair]
