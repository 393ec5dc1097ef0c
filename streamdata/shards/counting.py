"""Learning how many samples each shard holds, at the least cost."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from streamdata.errors import warn
from streamdata.shards import index
from streamdata.shards.table import Table
from streamdata.shards.tar_shard import TarShard, strays_warning, unterminated_warning
from streamdata.storage import cancellation
from streamdata.storage.folder import Folder, LocalFolder
from streamdata.storage.sizes import show_size

T = TypeVar("T")
R = TypeVar("R")

_ROUND_TRIPS_AT_ONCE = 16


def count_samples(folder: Folder, shards: Sequence[TarShard]) -> None:
    """Counts come from a stored index, else the cached one, else a side file, else a scan."""
    strays: dict[str, int] = {}
    unterminated: list[str] = []

    def adopt(shard: TarShard, table: Table | None) -> None:
        if table:
            shard.check_ending(table)
            shard.count = table.samples
            if not shard.claim:  # Those with one warn when they are first used.
                strays[shard.file.shown] = table.strays
                unterminated.extend([] if table.is_terminated else [shard.file.shown])

    def scan(wait: bool) -> None:
        uncounted = [shard for shard in shards if shard.count < 0]
        map_over(folder, lambda s: adopt(s, index.ensure_table(s.file, s.check_ending, wait=wait)), uncounted)

    map_over(folder, lambda s: adopt(s, index.current_table(s.file)), [s for s in shards if not s.stored])
    if folder.is_remote:
        _announce_scan(folder, [shard for shard in shards if shard.count < 0])
    # Ranks that start together each take the shards that no other has begun, then wait for the rest.
    scan(wait=False)
    scan(wait=True)
    if total := sum(strays.values()):
        warn(strays_warning(total, folder.show()))
    if unterminated:
        warn(unterminated_warning(sorted(unterminated)))


def map_over(folder: Folder, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Threads hide a network's latency. On a local disk they would only fight for the GIL."""
    if len(items) < 2 or (isinstance(folder, LocalFolder) and not folder.is_on_network()):
        return [function(item) for item in items]
    stopped = cancellation.new_signal()
    pool = ThreadPoolExecutor(_ROUND_TRIPS_AT_ONCE, "streamdata-open", cancellation.watch, (stopped,))
    try:
        return list(pool.map(function, items))
    finally:
        stopped.set()
        pool.shutdown(cancel_futures=True)


def _announce_scan(folder: Folder, shards: Sequence[TarShard]) -> None:
    if shards:
        size = shards[len(shards) // 2].size
        volume = f", about {show_size(size * len(shards))}," if size else ""
        warn(
            f"Nothing in {folder.show()} says how many samples {len(shards):,} shard(s) hold, so each node "
            f"downloads them{volume} once to count. To start at once, run `streamdata index --output "
            "streamdata.index` on this dataset, and upload that file beside the shards."
        )
