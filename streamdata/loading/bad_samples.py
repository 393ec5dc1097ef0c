"""Counting bad samples, and stopping a run that has too many."""

import logging
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from streamdata.errors import DataError, SampleError
from streamdata.shards.skipped_shard import SkippedError

_KEPT = 1000
_ENOUGH_TO_JUDGE = 1000

_log = logging.getLogger("streamdata")


class BadSample(NamedTuple):
    key: str
    cause: str


class Ledger:
    def __init__(self, max_bad_fraction: float) -> None:
        if not 0 <= max_bad_fraction <= 1:
            raise ValueError(f"max_bad_fraction is from 0 to 1, not {max_bad_fraction}.")
        self._most = max_bad_fraction
        self.count = self._seen = self._unexpected = 0
        self.latest: deque[BadSample] = deque(maxlen=_KEPT)
        self._skipped_shards: set[str] = set()

    def record(self, seen: int, failures: Iterable[tuple[str, SampleError]]) -> None:
        self._seen += seen
        newest = None
        for key, error in failures:
            self.count += 1
            self.latest.append(BadSample(key, str(error)))
            if not isinstance(error, SkippedError):
                self._unexpected += 1
                newest = self.latest[-1]
                _log.warning("Bad sample %r: %s", *newest)
            # The user knows of these, and a window of them in a row must not end the run.
            elif (shard := key.rpartition("/")[0]) not in self._skipped_shards:
                self._skipped_shards.add(shard)
                _log.warning("The samples of %s count as bad: it is in skip_shards.", shard)

        if newest and not self._most:
            raise DataError(f"{newest.key} is bad: {newest.cause}.", "Raise max_bad_fraction to go on without it.")
        if self._most and self._seen >= _ENOUGH_TO_JUDGE and self._unexpected > self._most * self._seen:
            key, cause = self.latest[-1]
            raise DataError(
                f"{self._unexpected:,} of this rank's {self._seen:,} samples were bad, more than max_bad_fraction="
                f"{self._most}. The last was {key}: {cause}.",
                "Run `streamdata check` on the data, or raise the limit.",
            )
