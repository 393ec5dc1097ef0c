"""Finding the samples that a list of keys names."""

import os
from collections.abc import Iterable, Sequence

import numpy as np

from streamdata.datasets.source import Source
from streamdata.errors import DataError, warn
from streamdata.shards.skipped_shard import SkippedShard
from streamdata.storage.patterns import after_slashes


def select_keys(sources: Sequence[Source], keys: Iterable[str]) -> list[Source]:
    """A key may be whole, or lack any of its leading folders, down to the bare stem."""
    if isinstance(keys, str | bytes | os.PathLike):
        raise TypeError("select_keys takes many keys. For a file of them, pass its lines.")
    wanted = {_as_text(key) for key in keys} - {""}
    folders = {key[:end] for key in {key.rpartition("/")[0] + "/" for key in wanted} for end in after_slashes(key)}
    found: set[str] = set()
    selected = []
    for source in sources:
        kept, unsearched = np.zeros(source.starts[-1], bool), []
        for number, (shard, start) in enumerate(zip(source.shards, source.starts.tolist())):
            paths = (f"{shard.file.shown}/", f"{shard.file.folder.identify(shard.file.name)}/")
            prefixes = {path[cut:] for path in paths for cut in (0, *after_slashes(path))} & folders
            stems = list(shard.stems())
            unsearched += [number] if isinstance(shard, SkippedShard) and not stems else []
            for prefix in ("", *prefixes):
                rows = [row for row, stem in enumerate(stems) if prefix + stem in wanted]
                kept[start + np.array(rows, np.int64)] = True
                found.update(prefix + stems[row] for row in rows)
        if source.selection is None:
            selected.append(Source(source.shards, np.flatnonzero(kept), unsearched))
        else:
            warn_of_unsearched(source, unsearched)
            selected.append(source.select(np.flatnonzero(kept[source.selection])))

    if unmatched := wanted - found:
        problem = f"{len(unmatched):,} of {len(wanted):,} keys match no sample, such as {min(unmatched)!r}."
        if not found:
            shards = (shard for source in sources for shard in source.shards if not isinstance(shard, SkippedShard))
            example = next((shard.key(0) for shard in shards if shard.count), "<shard>/<stem>")
            raise DataError(f"{problem}", f"Keys here look like {example!r}; leading folders may be left out.")
        warn(problem)
    return selected


def warn_of_unsearched(source: Source, numbers: Sequence[int]) -> None:
    """For a subset within a subset, which a state cannot mend."""
    for number in numbers:
        warn(
            f"The keys of {source.shards[number].file.shown} are unknown, so this subset is not the one that it "
            "was before the shard was lost. For that, use a stored index or a STREAMDATA_CACHE from then."
        )


def _as_text(key: str | bytes) -> str:
    """A line of a file counts as the key that it holds."""
    if not isinstance(key, str | bytes):
        raise TypeError(f"A key is a text, not {key!r}. For positions, use select.")
    return (key if isinstance(key, str) else key.decode()).rstrip("\r\n").removeprefix("\ufeff")
