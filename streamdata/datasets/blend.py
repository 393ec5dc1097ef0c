"""Sources with their shares of an epoch. A plain dataset is a blend of one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from streamdata.datasets.source import Source
from streamdata.errors import whole_number
from streamdata.order.hashing import Ints
from streamdata.order.mixing import apportion, interleave
from streamdata.shards.shard import Shard


@dataclass(frozen=True)
class Shares:
    """What the user asked of a mix."""

    weights: tuple[float, ...] | None = None
    repeats: tuple[float, ...] | None = None
    length: int | None = None

    def quotas(self, sizes: Sequence[int]) -> list[int]:
        if self.weights is not None and self.repeats is not None:
            raise ValueError("A mix takes weights or repeats, not both.")
        name, numbers = ("repeats", self.repeats) if self.weights is None else ("weights", self.weights)
        if numbers is None:
            numbers = (1,) * len(sizes)
        if len(numbers) != len(sizes):
            raise ValueError(f"There are {len(numbers)} {name} for {len(sizes)} datasets. Give one for each.")
        if not all(0 <= number < math.inf for number in numbers) or not any(numbers):
            raise ValueError(f"{name} must be finite, not negative, and not all zero: {list(numbers)}.")
        length = None if self.length is None else whole_number("length", self.length, 1)
        if self.weights is None:
            wanted = [repeat * size for repeat, size in zip(numbers, sizes)]
            return apportion(wanted, length) if length and any(wanted) else [round(count) for count in wanted]
        for at, (weight, size) in enumerate(zip(numbers, sizes)):
            if weight and not size:
                raise ValueError(f"Dataset {at} of the mix is empty, so it cannot have a weight of {weight}.")
        return apportion(numbers, length or sum(sizes))


class Blend:
    """Samples are numbered through the sources, one after another."""

    def __init__(self, sources: Sequence[Source], shares: Shares | None = None) -> None:
        self.sources, self.shares = list(sources), shares
        self.sizes = [len(source) for source in sources]
        self.quotas = shares.quotas(self.sizes) if shares else self.sizes
        self.starts = np.cumsum([0, *self.sizes])

    def __len__(self) -> int:
        """The length of an epoch."""
        return sum(self.quotas)

    def in_dataset_order(self, positions: Ints) -> Ints:
        """The samples at some positions of an unshuffled epoch."""
        samples = np.empty_like(positions)
        for source, where, draws in interleave(positions, self.quotas):
            samples[where] = self.starts[source] + draws % self.sizes[source]
        return samples

    def source_of(self, samples: Ints) -> Ints:
        return np.searchsorted(self.starts, samples, side="right") - 1

    def without_skipped(self, samples: Ints) -> Ints:
        """Takes samples of one source."""
        at = int(self.source_of(samples[0]))
        source = self.sources[at]
        return samples[~source.is_skipped[source.find(samples - self.starts[at])[0]]]

    def rows(self, samples: Ints) -> list[tuple[Shard, int]]:
        if len(self.sources) == 1:
            return self.sources[0].rows(samples)
        owners = self.source_of(samples)
        found = {
            at: iter(self.sources[at].rows(samples[owners == at] - self.starts[at])) for at in set(owners.tolist())
        }
        return [next(found[at]) for at in owners.tolist()]
