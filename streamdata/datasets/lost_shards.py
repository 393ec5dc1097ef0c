"""Learning from a saved state what skipped shards held.

A destroyed shard cannot be counted, and a new node has no cached index. But the state has the figures
of the shards that were skipped already, and the totals, which settle one more.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from streamdata.datasets.blend import Blend
from streamdata.datasets.identity import Identity
from streamdata.datasets.source import Source
from streamdata.order.hashing import Ints


def as_when_saved(blend: Blend, saved: Identity) -> Blend:
    if len(saved) != len(blend.sources) or not any(source.skipped for source in blend.sources):
        return blend
    return Blend([_as_then(source, then) for source, then in zip(blend.sources, saved)], blend.shares)


def remedy_for(before: Blend, after: Blend) -> str:
    """What may help if a state is refused even after `as_when_saved`."""
    counts = {
        shard.file.shown: new.shards[at].count
        for old, new in zip(before.sources, after.sources)
        for at, shard in old.skipped.items()
        if not shard.is_counted and new.shards[at].count
    }
    if counts:
        return f"give the counts that the state implies: skip_shards={counts}"
    if after is not before and any(source.selection is not None for source in after.sources):
        return "if its keys came from a skipped shard, use a stored index or a STREAMDATA_CACHE that has them"
    return "name any shard that is damaged or gone in skip_shards"


def _as_then(source: Source, then: dict[str, Any]) -> Source:
    shards, skipped = list(source.shards), source.skipped
    counts = {at: then["skipped"].get(str(at), shard.count) for at, shard in skipped.items()}
    unexplained = then["samples"] - source.starts[-1] - sum(counts[at] - skipped[at].count for at in counts)
    if new := [at for at in skipped if str(at) not in then["skipped"]]:
        doubtful = min(new, key=lambda at: skipped[at].is_counted)
        counts[doubtful] = max(0, counts[doubtful] + int(unexplained))
    for at, count in counts.items():
        shards[at] = replace(skipped[at], count=count, is_counted=True)
    selection = _with_guesses(source, Source(shards), then) if source.unsearched else source.selection
    return Source(shards, selection, source.unsearched)


def _with_guesses(source: Source, whole: Source, then: dict[str, Any]) -> Ints:
    """A keep-list's selection, with as many samples of each lost shard as it had. All are bad, so any will do."""
    numbers, rows = source.find(np.arange(len(source)))
    certain = (whole.starts[numbers] + rows)[~np.isin(numbers, source.unsearched)]
    known = then.get("selected_in_skipped", {})
    wanted = {at: known.get(str(at), 0) for at in source.unsearched}
    if new := [at for at in wanted if str(at) not in known]:
        wanted[new[0]] = then["selected"] - len(certain) - sum(wanted.values())
    guesses = [whole.starts[at] + np.arange(min(count, whole.counts[at])) for at, count in wanted.items()]
    return np.sort(np.concatenate([certain, *guesses]))
