"""Fetching shards into the node's cache before they are needed, and holding them while they are."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from streamdata.schedule.sequence import StepSequence
from streamdata.shards.shard import Shard
from streamdata.storage import traffic
from streamdata.storage.cache import CacheFull
from streamdata.threads import cancellation
from streamdata.threads.pool import ThreadPool

_AT_ONCE = 32  # What the default window keeps in play, so that the first batch waits for one wave of requests.
_MOST_HELD = 256  # Each takes a file descriptor. Beyond these, being recently used has to protect a shard.


@dataclass
class _Download:
    first_batch: int
    last_batch: int
    hold: ExitStack = field(default_factory=ExitStack)
    done: Future[None] = field(default_factory=Future)


class Downloads:
    """A thread walks the schedule up to `horizon` steps ahead of the batches that are being loaded."""

    def __init__(self, sequence: StepSequence, horizon: int, count_bytes: Callable[[int], None]) -> None:
        self._sequence = sequence
        self._horizon = horizon
        self._count_bytes = count_bytes
        self._changed = threading.Condition()
        self._downloads: dict[Shard, _Download] = {}
        self._needs: dict[int, list[Future[None]]] = {}  # By the batch's number.
        self._requested = 0
        self._delivered = -1
        self._pool = ThreadPool(_AT_ONCE + 1, "streamdata-download")
        self._walk = self._pool.submit(self._walk_ahead)
        self._walk.add_done_callback(lambda _: self._notify())

    def wait_for(self, number: int) -> None:
        """Returns once a batch's shards are here, or raises what kept one away."""
        with self._changed:
            self._requested = max(self._requested, number)
            self._changed.notify_all()
            self._changed.wait_for(lambda: number in self._needs or self._walk.done())
            needs = self._needs.pop(number, [self._walk])
        for need in needs:
            need.result()

    def release_through(self, number: int) -> None:
        with self._changed:
            self._delivered = number
            self._changed.notify_all()

    def stop(self) -> None:
        self._pool.stop()
        self._notify()

    def join(self, deadline: float) -> None:
        """Lets go of all shards, after `stop`. A download from a silent server is left behind at the deadline."""
        self._pool.join(deadline)
        for download in list(self._downloads.values()):
            download.done.add_done_callback(lambda _, hold=download.hold: hold.close())  # type: ignore[misc]

    def _notify(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _walk_ahead(self) -> None:
        number = 0
        while number in self._sequence:
            self._release_until_near(number)
            schedule, step = self._sequence[number]
            self._wait_for_all([self._start(shard, number) for shard in schedule.shards_to_plan(step)])
            needs = [self._start(shard, number) for shard in self._shards_of(number)]
            with self._changed:
                self._needs[number] = [need for need in needs if not need.done() or need.exception()]
                self._changed.notify_all()
            if number == 0:  # The first batch has the network to itself.
                self._wait_for_all(needs)
            number += 1
        self._release_until_near(None)

    def _wait_for_all(self, needs: list[Future[None]]) -> None:
        while wait(needs, timeout=0.5).not_done:  # `wait` never hears of a future that closing has cancelled.
            cancellation.pause()

    def _start(self, shard: Shard, number: int) -> Future[None]:
        download = self._downloads.get(shard)
        if download is None:
            download = _Download(number, number)
            download.done = self._pool.submit(self._fetch, shard, download)
            self._downloads[shard] = download
        download.last_batch = number
        return download.done

    def _release_until_near(self, number: int | None) -> None:
        """Lets go of shards that are finished with, until the batch with this number comes within the horizon."""
        with self._changed:
            while not self._pool.is_stopped:
                finished = [shard for shard, held in self._downloads.items() if held.last_batch <= self._delivered]
                for shard in finished:
                    self._downloads.pop(shard).hold.close()
                if number is not None and number <= self._requested + self._horizon:
                    return
                self._changed.wait(timeout=0.5)  # Nobody notifies when the program ends.
        raise CancelledError

    def _shards_of(self, number: int) -> list[Shard]:
        schedule, step = self._sequence[number]
        spec = schedule.spec(step)
        sparse = schedule.blend.sparse_shards()
        shards = [shard for shard in schedule.blend.shards_of(spec.samples) if shard not in sparse]
        return [shard for shard in shards if shard.file.uses_cache and not (spec.by_range and shard.has_offsets)]

    def _fetch(self, shard: Shard, download: _Download) -> None:
        with traffic.reported_to(self._count_bytes):
            while True:
                try:
                    is_urgent = download.first_batch <= self._requested
                    download.hold.enter_context(shard.file.open(urgent=is_urgent, syncs_later=True))
                    break
                except CacheFull:
                    cancellation.pause(0.05)
            shard.key(0)  # Scans it, while nobody is waiting.
        with suppress(CancelledError):  # The pool has stopped.
            self._pool.submit(shard.file.cache_entry.sync)
        if len(self._downloads) > _MOST_HELD:
            download.hold.close()
