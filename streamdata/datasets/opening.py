"""`open_dataset`."""

import os
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from streamdata.datasets.blend import Blend
from streamdata.datasets.dataset import Dataset, chain, mix
from streamdata.datasets.source import Source
from streamdata.discovery.catalog import Catalog, PathLike
from streamdata.discovery.listing import ShardListing, list_shards
from streamdata.discovery.location import Location
from streamdata.discovery.registry import Entry
from streamdata.discovery.side_files import CLASS_NAMES, TEMPLATES, SideFiles
from streamdata.discovery.skip_list import SkipList, Skips
from streamdata.errors import ConfigError, warn
from streamdata.shards import index
from streamdata.shards.counting import count_samples
from streamdata.shards.shard import Shard
from streamdata.shards.skipped_shard import SkippedShard
from streamdata.shards.tar_shard import TarShard
from streamdata.storage.cache import Cache, cache_or_default
from streamdata.storage.folder import LocalFolder
from streamdata.storage.stored_file import StoredFile


def open_dataset(
    source: PathLike | Iterable[PathLike],
    *,
    root: PathLike | None = None,
    split: str | None = None,
    registry: PathLike | None = None,
    skip_shards: Skips = (),
    storage_options: Mapping[str, Any] | None = None,
    cache: Cache | None = None,
) -> Dataset:
    """Opens tar shards or FFCV files for reading in any order.

    Args:
        source: A name in the registry, a folder, file, glob, brace range or URL; or a list of these,
            which are laid end to end.
        root: The folder or URL that the registry's roots, and relative paths, are under.
        split: Which split to take from a folder that holds several.
        registry: A YAML file of further entries; by default `STREAMDATA_REGISTRY`.
        skip_shards: Damaged or missing shards. They keep their positions, so that saved states
            still load, and their samples are treated as bad. A mapping also gives each one's count.
        storage_options: For the fsspec back end, such as an endpoint or a profile.
        cache: Where this node keeps remote and compressed shards.
    """
    opener = _Opener(Catalog(root, registry, storage_options), split, SkipList(skip_shards), cache_or_default(cache))
    dataset = opener.open(source, within=())
    opener.skip_list.check()
    return dataset


class _Opener:
    def __init__(self, catalog: Catalog, split: str | None, skip_list: SkipList, cache: Cache) -> None:
        self._catalog, self._split, self.skip_list, self._cache = catalog, split, skip_list, cache

    def open(self, wanted: PathLike | Iterable[PathLike], within: tuple[str, ...]) -> Dataset:
        entries = self._catalog.resolve(wanted)
        is_only = len(entries) == 1 and not within
        return chain([self._entry(name, entry, within, is_only) for name, entry in entries])

    def _entry(self, name: str | None, entry: Entry, within: tuple[str, ...], is_only: bool) -> Dataset:
        if name and entry.mix:
            if name in within:
                raise ConfigError(f"The registry's mix {name} contains itself: {' > '.join([*within, name])}.")
            parts = [self.open(part, (*within, name)) for part in entry.mix.names]
            if not (entry.mix.weights or entry.mix.repeats or entry.length):
                return chain(parts)
            try:
                return mix(parts, weights=entry.mix.weights, repeats=entry.mix.repeats, length=entry.length)
            except ValueError as error:
                raise ConfigError(f"In the registry's mix {name}: {error}") from None
        locations = self._catalog.locations(entry)
        dataset = chain([self._location(one, entry, is_only and len(locations) == 1) for one in locations])
        if entry.length not in (None, len(dataset)):
            warn(f"{name} has {len(dataset):,} samples; the registry expects {entry.length:,}. The real count is used.")
        return dataset

    def _location(self, location: Location, entry: Entry, is_only: bool) -> Dataset:
        gone = partial(self.skip_list.gone_from, location.folder, is_only_folder=is_only)
        found = list_shards(location, self._split or entry.split, gone=gone)
        shards: list[Shard] = [
            self._skipped(found, name, self.skip_list.count_of(entries))
            if (entries := self.skip_list.entries_for(found.folder, name))
            else found.shard(name, entry.places, self._cache)
            for name in found.names
        ]
        count_samples(found.folder, [shard for shard in shards if isinstance(shard, TarShard)])
        side_files = found.side_files
        if isinstance(found.folder, LocalFolder) and "nshards.txt" in (found.listing or ()):
            # This is one split of CLIP_benchmark's layout, which has the class names a level up.
            side_files = SideFiles(LocalFolder(os.path.dirname(found.folder.path)), None, (), use_index=False)
        return Dataset(Blend([Source(shards)]), side_files.lines(CLASS_NAMES), side_files.lines(TEMPLATES))

    def _skipped(self, found: ShardListing, name: str, count: int | None) -> SkippedShard:
        file, stored = StoredFile(found.folder, name, self._cache), found.side_files.stored.get(name)
        known = stored.rows[name] if stored else found.side_files.claims.get(name) or index.last_table(file)
        count = known.samples if known and count is None else count
        if count is None and found.listing is not None and name not in found.listing:
            warn(f"skip_shards names {file.shown}, of which there is no trace. It is taken for a lost shard.")
        return SkippedShard(file, count or 0, count is not None, stored)
