"""Fetching shards into the node's cache before they are needed, and holding them while they are."""

import threading
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np

from streamdata.datasets.blend import Blend
from streamdata.order.plan import Plan
from streamdata.order.steps import Steps
from streamdata.shards.shard import Shard
from streamdata.storage import cancellation
from streamdata.storage.cache import CacheFull

_AT_ONCE = 32  # What the default window keeps in play, so that the first batch waits for one wave of requests.
_MOST_HELD = 256  # Each takes a file descriptor. Beyond these, being recently used has to protect a shard.


@dataclass
class _Download:
    first_step: int
    last_step: int
    hold: ExitStack = field(default_factory=ExitStack)
    done: Future[None] = field(default_factory=Future)


class Downloads:
    """A thread walks the plan up to `horizon` steps ahead of the steps that are being loaded."""

    def __init__(self, blend: Blend, plan: Plan, steps: Steps, rank: int, horizon: int, *, by_range: bool) -> None:
        self._blend, self._plan, self._steps, self._rank = blend, plan, steps, rank
        self._horizon, self._by_range = horizon, by_range
        self._stopped = cancellation.new_signal()
        self._changed = threading.Condition()
        self._downloads: dict[int, _Download] = {}  # By the id of the shard.
        self._needs: dict[int, list[Future[None]]] = {}  # By step.
        self._requested = self._delivered = -1
        self._pool = ThreadPoolExecutor(_AT_ONCE + 1, "streamdata-download", cancellation.watch, (self._stopped,))
        self._walk = self._pool.submit(self._walk_ahead)
        self._walk.add_done_callback(lambda _: self._notify())

    def wait_for(self, step: int) -> None:
        """Returns once the step's shards are here, or raises what kept one away."""
        with self._changed:
            self._requested = max(self._requested, step)
            self._changed.notify_all()
            self._changed.wait_for(lambda: step in self._needs or self._walk.done())
            needs = self._needs.pop(step, [self._walk])
        for need in needs:
            need.result()

    def release_through(self, step: int) -> None:
        with self._changed:
            self._delivered = step
            self._changed.notify_all()

    def close(self) -> None:
        self._stopped.set()
        self._notify()
        self._pool.shutdown(cancel_futures=True)
        for download in self._downloads.values():
            download.hold.close()

    def _notify(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _walk_ahead(self) -> None:
        for step in range(len(self._steps)):
            self._release_until_near(step)
            needs = []
            for shard in self._shards_of(step):
                if not (download := self._downloads.get(id(shard))):
                    download = self._downloads[id(shard)] = _Download(step, step)
                    download.done = self._pool.submit(self._fetch, shard, download)
                download.last_step = step
                needs.append(download.done)
            with self._changed:
                self._needs[step] = [need for need in needs if not need.done() or need.exception()]
                self._changed.notify_all()
            if not step:  # The first batch has the network to itself.
                wait(needs)
        self._release_until_near(None)

    def _release_until_near(self, step: int | None) -> None:
        """Lets go of shards that are finished with, until `step` comes within the horizon."""
        with self._changed:
            while not self._stopped.is_set():
                for key in [key for key, held in self._downloads.items() if held.last_step <= self._delivered]:
                    self._downloads.pop(key).hold.close()
                if step is not None and step <= max(0, self._requested) + self._horizon:
                    return
                self._changed.wait(timeout=0.5)  # Nobody notifies when the program ends.
        raise CancelledError

    def _shards_of(self, step: int) -> list[Shard]:
        blend = self._blend
        samples = self._plan.samples(self._plan.positions(self._steps, step, range(self._rank, self._rank + 1)))
        owners, shards = blend.source_of(samples), []
        for at in np.unique(owners).tolist():
            source = blend.sources[at]
            numbers = np.unique(source.find(samples[owners == at] - blend.starts[at])[0])
            shards += [source.shards[number] for number in numbers[~source.is_skipped[numbers]]]
        return [shard for shard in shards if shard.file.uses_cache and not (self._by_range and shard.has_offsets)]

    def _fetch(self, shard: Shard, download: _Download) -> None:
        while True:
            try:
                download.hold.enter_context(shard.file.open(urgent=download.first_step <= max(0, self._requested)))
                break
            except CacheFull:
                cancellation.pause(0.05)
        shard.key(0)  # Scans it, while nobody is waiting.
        if len(self._downloads) > _MOST_HELD:
            download.hold.close()
