"""`BatchSpec`: what a schedule says of one step, and all that the making of a batch may depend on."""

from dataclasses import dataclass, replace

from streamdata.imaging.transform import StepChoice
from streamdata.order.hashing import Ints


@dataclass(frozen=True)
class BatchSpec:
    """All that decides a batch, or some rows of one. The random numbers follow from seed, epoch and position."""

    seed: int
    epoch: int
    positions: Ints
    samples: Ints
    by_range: bool  # Whether remote samples are fetched by themselves, and not with their shards.
    choice: StepChoice

    def __len__(self) -> int:
        return len(self.samples)

    def rows(self, rows: slice) -> "BatchSpec":
        return replace(self, positions=self.positions[rows], samples=self.samples[rows])
