"""Fetching shards into the node's cache before they are needed, and holding them while they are."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from streamdata.schedule.schedule import StepSequence
from streamdata.shards.shard import Shard
from streamdata.storage import cancellation, traffic
from streamdata.storage.cache import CacheFull

_AT_ONCE = 32  # What the default window keeps in play, so that the first batch waits for one wave of requests.
_MOST_HELD = 256  # Each takes a file descriptor. Beyond these, being recently used has to protect a shard.


@dataclass
class _Download:
    first_turn: int
    last_turn: int
    hold: ExitStack = field(default_factory=ExitStack)
    done: Future[None] = field(default_factory=Future)


class Downloads:
    """A thread walks the schedule up to `horizon` turns ahead of the batches that are being loaded."""

    def __init__(self, turns: StepSequence, horizon: int, count_bytes: Callable[[int], None]) -> None:
        self._turns = turns
        self._horizon = horizon
        self._count_bytes = count_bytes
        self._stopped = cancellation.new_signal()
        self._changed = threading.Condition()
        self._downloads: dict[Shard, _Download] = {}
        self._needs: dict[int, list[Future[None]]] = {}  # By turn.
        self._requested = 0
        self._delivered = -1
        self._pool = ThreadPoolExecutor(_AT_ONCE + 1, "streamdata-download", cancellation.watch, (self._stopped,))
        self._walk = self._pool.submit(self._walk_ahead)
        self._walk.add_done_callback(lambda _: self._notify())

    def wait_for(self, turn: int) -> None:
        """Returns once the turn's shards are here, or raises what kept one away."""
        with self._changed:
            self._requested = max(self._requested, turn)
            self._changed.notify_all()
            self._changed.wait_for(lambda: turn in self._needs or self._walk.done())
            needs = self._needs.pop(turn, [self._walk])
        for need in needs:
            need.result()

    def release_through(self, turn: int) -> None:
        with self._changed:
            self._delivered = turn
            self._changed.notify_all()

    def close(self, *, waits: bool) -> None:
        """Without `waits`, a download from a silent server is left to end by itself."""
        self._stopped.set()
        self._notify()
        self._pool.shutdown(wait=waits, cancel_futures=True)
        for download in list(self._downloads.values()):
            download.done.add_done_callback(lambda _, hold=download.hold: hold.close())  # type: ignore[misc]

    def _notify(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _walk_ahead(self) -> None:
        turn = 0
        while turn in self._turns:
            self._release_until_near(turn)
            schedule, step = self._turns[turn]
            self._wait_for_all([self._start(shard, turn) for shard in schedule.shards_to_plan(step)])
            needs = [self._start(shard, turn) for shard in self._shards_of(turn)]
            with self._changed:
                self._needs[turn] = [need for need in needs if not need.done() or need.exception()]
                self._changed.notify_all()
            if turn == 0:  # The first batch has the network to itself.
                self._wait_for_all(needs)
            turn += 1
        self._release_until_near(None)

    def _wait_for_all(self, needs: list[Future[None]]) -> None:
        while wait(needs, timeout=0.5).not_done:  # `wait` never hears of a future that closing has cancelled.
            cancellation.pause()

    def _start(self, shard: Shard, turn: int) -> Future[None]:
        download = self._downloads.get(shard)
        if download is None:
            download = _Download(turn, turn)
            download.done = self._pool.submit(self._fetch, shard, download)
            self._downloads[shard] = download
        download.last_turn = turn
        return download.done

    def _release_until_near(self, turn: int | None) -> None:
        """Lets go of shards that are finished with, until `turn` comes within the horizon."""
        with self._changed:
            while not self._stopped.is_set():
                finished = [shard for shard, held in self._downloads.items() if held.last_turn <= self._delivered]
                for shard in finished:
                    self._downloads.pop(shard).hold.close()
                if turn is not None and turn <= self._requested + self._horizon:
                    return
                self._changed.wait(timeout=0.5)  # Nobody notifies when the program ends.
        raise CancelledError

    def _shards_of(self, turn: int) -> list[Shard]:
        schedule, step = self._turns[turn]
        spec = schedule.spec(step)
        sparse = schedule.blend.sparse_shards()
        shards = [shard for shard in schedule.blend.shards_of(spec.samples) if shard not in sparse]
        return [shard for shard in shards if shard.file.uses_cache and not (spec.by_range and shard.has_offsets)]

    def _fetch(self, shard: Shard, download: _Download) -> None:
        with traffic.reported_to(self._count_bytes):
            while True:
                try:
                    is_urgent = download.first_turn <= self._requested
                    download.hold.enter_context(shard.file.open(urgent=is_urgent, syncs_later=True))
                    break
                except CacheFull:
                    cancellation.pause(0.05)
            shard.key(0)  # Scans it, while nobody is waiting.
        with suppress(RuntimeError):  # The pool has been shut down.
            self._pool.submit(shard.file.cache_entry.sync)
        if len(self._downloads) > _MOST_HELD:
            download.hold.close()
