"""How a saved state, or another rank, recognises the data: by names, counts, subset and mix."""

import hashlib
from dataclasses import replace
from typing import Any

from streamdata.datasets.blend import Blend
from streamdata.datasets.skipped_shard import SkippedShard
from streamdata.datasets.source import Source
from streamdata.order.hashing import Ints
from streamdata.storage.files import digest

Identity = list[dict[str, Any]]

# In the order in which one difference explains the later ones.
_ASPECTS = {
    "shards": "{:,} shards there, and {:,} here",
    "names": "the shards have other names, or come in another order",
    "samples": "{:,} samples there, and {:,} here",
    "counts": "the samples are spread differently over the shards",
    "selected": "a subset of {:,} samples there, and of {:,} here",
    "subset": "the subset holds other samples, or has another order",
    "quota": "{:,} samples in an epoch there, and {:,} here",
}


def identify(blend: Blend) -> Identity:
    return [
        {
            "shards": len(source.shards),
            "names": digest(*(shard.file.name for shard in source.shards)),
            "samples": int(source.starts[-1]),
            "counts": _fingerprint(source.counts),
            "selected": len(source),
            "subset": None if source.selection is None else _fingerprint(source.selection),
            "quota": quota,
            "skipped": {str(at): source.shards[at].count for at in _skipped(source)},
        }
        for source, quota in zip(blend.sources, blend.quotas)
    ]


def differences(there: Identity, here: Identity) -> list[str]:
    if len(there) != len(here):
        return [f"{len(there)} dataset(s) in the mix there, and {len(here)} here"]
    found = []
    for at, (theirs, ours) in enumerate(zip(there, here)):
        where = f"dataset {at} of the mix: " if len(here) > 1 else ""
        if aspect := next((aspect for aspect in _ASPECTS if theirs[aspect] != ours[aspect]), None):
            found.append(where + _ASPECTS[aspect].format(theirs[aspect], ours[aspect]))
    return found


def with_skipped_counts(blend: Blend, saved: Identity) -> Blend:
    """Gives skipped shards the counts that they had when `saved` was taken.

    A destroyed shard cannot be counted, and a new node has no cached index. But the state has the
    counts of the shards that were skipped already, and the total, which settles one more.
    """
    if len(saved) != len(blend.sources) or not any(map(_skipped, blend.sources)):
        return blend
    sources = []
    for source, then in zip(blend.sources, saved):
        shards, skipped = list(source.shards), _skipped(source)
        counts = {at: then["skipped"].get(str(at), shard.count) for at, shard in skipped.items()}
        unexplained = then["samples"] - source.starts[-1] - sum(counts[at] - skipped[at].count for at in counts)
        if new := [at for at in skipped if str(at) not in then["skipped"]]:
            doubtful = min(new, key=lambda at: skipped[at].is_counted)
            counts[doubtful] = max(0, counts[doubtful] + int(unexplained))
        for at, count in counts.items():
            shards[at] = replace(skipped[at], count=count, is_counted=True)
        sources.append(Source(shards, source.selection))
    return Blend(sources, blend.shares)


def _skipped(source: Source) -> dict[int, SkippedShard]:
    return {at: shard for at, shard in enumerate(source.shards) if isinstance(shard, SkippedShard)}


def _fingerprint(numbers: Ints) -> str:
    return hashlib.blake2b(numbers.astype("<i8", order="C", copy=False).data, digest_size=16).hexdigest()
