"""Counting bad samples, and stopping a run that has too many."""

import logging
import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from streamdata.errors import DataError, SampleError, printable
from streamdata.shards.skipped_shard import SkippedError

_KEPT = 1000
_ENOUGH_TO_JUDGE = 1000
_RECENT = 10_000  # Samples. The stretch moves on by a hundredth of that at a time.

_log = logging.getLogger("streamdata")


class BadSample(NamedTuple):
    key: str
    cause: str


@dataclass
class _Tally:
    seen: int = 0
    bad: int = 0

    def add(self, seen: int, bad: int) -> None:
        self.seen += seen
        self.bad += bad


class BadSampleLog:
    """One rank's. The limit holds for the whole run, and for its recent stretch."""

    def __init__(self, max_bad_fraction: float) -> None:
        if not 0 <= max_bad_fraction <= 1:
            raise ValueError(f"max_bad_fraction is from 0 to 1, not {max_bad_fraction}.")
        self.count = 0
        self.latest: deque[BadSample] = deque(maxlen=_KEPT)
        self._limit = max_bad_fraction
        self._whole = _Tally()
        self._recent = _Tally()
        self._recent_pieces = deque([_Tally()])
        self._skipped_shards: set[str] = set()

    def record(self, seen: int, failures: Iterable[tuple[str, SampleError]], world_size: int = 1) -> None:
        """Raises if there are too many."""
        unexpected = []
        for key, error in failures:
            self.count += 1
            self.latest.append(BadSample(key, error.problem))
            if isinstance(error, SkippedError):  # The user knows of these, and they must not end the run.
                self._mention_skipped(key.rpartition("/")[0])
            else:
                unexpected.append(self.latest[-1])
                _log.warning("Bad sample %r: %s", key, printable(error.problem))

        self._tally(seen, len(unexpected))
        if unexpected and not self._limit:
            key, cause = unexpected[-1]
            raise DataError(f"{key} is bad: {cause}.", "Raise max_bad_fraction to go on without it.")
        for tally, which in ((self._whole, ""), (self._recent, "last ")):
            if self._is_too_many(tally, world_size):
                key, cause = self.latest[-1]
                raise DataError(
                    f"{tally.bad:,} of this rank's {which}{tally.seen:,} samples were bad, more than "
                    f"max_bad_fraction={self._limit}. The last was {key}: {cause}.",
                    "Run `streamdata check` on the data, or raise the limit.",
                )

    def _mention_skipped(self, shard: str) -> None:
        if shard not in self._skipped_shards:
            self._skipped_shards.add(shard)
            _log.warning("The samples of %s count as bad: it is in skip_shards.", printable(shard))

    def _tally(self, seen: int, bad: int) -> None:
        pieces = self._recent_pieces
        if pieces[-1].seen >= _RECENT // 100:
            pieces.append(_Tally())
        for tally in (self._whole, self._recent, pieces[-1]):
            tally.add(seen, bad)
        while self._recent.seen - pieces[0].seen >= _RECENT:
            oldest = pieces.popleft()
            self._recent.add(-oldest.seen, -oldest.bad)

    def _is_too_many(self, tally: _Tally, world_size: int) -> bool:
        """Data within the limit must not stop a rank by chance, however many ranks judge however many stretches.

        The largest of n counts lies about sqrt(2 ln n) deviations above their mean. The margin is two more.
        """
        allowed = self._limit * tally.seen
        if tally.seen < _ENOUGH_TO_JUDGE or tally.bad <= allowed:
            return False
        deviation = math.sqrt(allowed * (1 - self._limit))
        stretches = world_size * max(1, self._whole.seen / _RECENT)
        return tally.bad > allowed + deviation * (2 + math.sqrt(2 * math.log(stretches)))
