"""How a saved state, or another rank, recognises the data: by names, counts, subset and mix."""

import hashlib
from typing import Any

import numpy as np

from streamdata.datasets.blend import Blend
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
    return [_identify(source, quota) for source, quota in zip(blend.sources, blend.quotas)]


def _identify(source: Source, quota: int) -> dict[str, Any]:
    selection, skipped = source.selection, source.skipped
    identity = {
        "shards": len(source.shards),
        "names": digest(*(shard.file.name for shard in source.shards)),
        "samples": int(source.starts[-1]),
        "counts": _fingerprint(source.counts),
        "selected": len(source),
        "subset": None if selection is None else _fingerprint(selection),
        "quota": quota,
        "skipped": {str(at): shard.count for at, shard in skipped.items()},
    }
    if selection is not None and np.all(selection[:-1] < selection[1:]):  # As a keep-list selects.
        spread = np.diff(np.searchsorted(selection, source.starts))
        identity["spread"] = _fingerprint(spread)
        identity["selected_in_skipped"] = {str(at): int(spread[at]) for at in skipped}
        identity["has_guesses"] = bool(source.unsearched)
    return identity


def differences(there: Identity, here: Identity) -> list[str]:
    if len(there) != len(here):
        return [f"{len(there)} dataset(s) in the mix there, and {len(here)} here"]
    found = []
    for at, (theirs, ours) in enumerate(zip(there, here)):
        where = f"dataset {at} of the mix: " if len(here) > 1 else ""
        differing = [aspect for aspect in _ASPECTS if theirs[aspect] != ours[aspect]]
        # Which samples of a lost shard a keep-list took cannot be known, but how many of each shard can.
        if (theirs.get("has_guesses") or ours.get("has_guesses")) and theirs.get("spread") == ours.get("spread"):
            differing = [aspect for aspect in differing if aspect != "subset"]
        if differing:
            aspect = differing[0]
            found.append(where + _ASPECTS[aspect].format(theirs[aspect], ours[aspect]))
    return found


def _fingerprint(numbers: Ints) -> str:
    return hashlib.blake2b(numbers.astype("<i8", order="C", copy=False).data, digest_size=16).hexdigest()
