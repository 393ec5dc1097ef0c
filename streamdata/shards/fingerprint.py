"""What tells one shard's samples from others, wherever the file is copied to.

Saved subsets, states and ranks all compare shards by this. Each part is empty where it is not known, and two
fingerprints are compared by what both know.
"""

import hashlib
from typing import NamedTuple

import numpy as np


class Fingerprint(NamedTuple):
    stems: str = ""  # A digest of the samples' stems, in order.
    sizes: str = ""  # A digest that covers the members' sizes too. Datasets that number their samples differ in it.

    def contradicts(self, other: "Fingerprint") -> bool:
        return any(ours and theirs and ours != theirs for ours, theirs in zip(self, other))


UNKNOWN = Fingerprint()


def digest_of_stems(lengths: np.ndarray, stems: bytes | memoryview) -> str:
    """Returns `Fingerprint.stems`, from the length of each stem and the bytes of all, end to end."""
    hasher = hashlib.blake2b(lengths.astype("<u4").tobytes(), digest_size=8)
    hasher.update(stems)
    return hasher.hexdigest()
