"""The saved state: a flat dict of JSON values, the same on every rank.

Its keys never depend on the data, because `torch.distributed.checkpoint` loads by the keys that the
new loader has. A version also stands for the order that its settings give.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from streamdata.datasets.identity import Identity
from streamdata.errors import StateError
from streamdata.loading.progress import Point
from streamdata.order.settings import Shuffle

VERSION = 1


@dataclass(frozen=True)
class State:
    point: Point
    shuffle: Shuffle
    data: Identity

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            **self.point._asdict(),
            "order": self.shuffle.kind,
            "seed": self.shuffle.seed,
            "lanes": list(self.shuffle.lanes),
            "windows": list(self.shuffle.windows),
            "data": json.dumps(self.data, separators=(",", ":")),
        }

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "State":
        try:
            if saved["version"] > VERSION:
                raise StateError(
                    f"The state has version {saved['version']}, from a later release.", "Upgrade streamdata."
                )
            point = Point(int(saved["epoch"]), int(saved["samples_delivered"]))
            lanes, windows = (tuple(map(int, saved[key])) for key in ("lanes", "windows"))
            data = json.loads(saved["data"])
            length = sum(source["quota"] for source in data)
            if not (point.epoch >= 0 and 0 <= point.samples_delivered <= length):
                raise ValueError(f"{point} is outside the run")
            if not len(lanes) == len(windows) == len(data) or min(lanes) < 1:
                raise ValueError("its lanes do not fit its data")
            if saved["order"] not in ("sequential", "random", "quasi_random", "partition"):
                raise ValueError(f"there is no order {saved['order']!r}")
            return cls(point, Shuffle(saved["order"], int(saved["seed"]), lanes, windows), data)
        except (KeyError, TypeError, ValueError) as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise StateError(f"This is not a loader's state: {problem}.", "Pass what state_dict() returned.") from None
