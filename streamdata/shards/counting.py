"""Learning how many samples each shard holds, at the least cost."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from streamdata.errors import warn
from streamdata.shards.oddities import Oddities
from streamdata.shards.shard import Shard
from streamdata.shards.shard_index import UNCOUNTED, Effort
from streamdata.storage.folder import Folder
from streamdata.storage.sizes import show_size
from streamdata.threads.pool import map_at_once

T = TypeVar("T")
R = TypeVar("R")

_ROUND_TRIPS_AT_ONCE = 16


def count_samples(folder: Folder, shards: Sequence[Shard]) -> None:
    """Counts come from a stored index, else the cached one, else a side file, else a scan."""
    oddities = Oddities()

    def uncounted() -> list[Shard]:
        return [shard for shard in shards if shard.count == UNCOUNTED]

    in_doubt = [shard for shard in shards if not shard.index.is_count_certain]
    map_over(folder, lambda shard: shard.index.find_count(Effort.LOOK_UP, oddities), in_doubt)
    if folder.is_remote:
        _announce_scan(folder, uncounted())
    # Ranks that start together each take the shards that no other has begun, then wait for the rest.
    map_over(folder, lambda shard: shard.index.find_count(Effort.SCAN_UNLESS_BEGUN, oddities), uncounted())
    map_over(folder, lambda shard: shard.index.find_count(Effort.SCAN, oddities), uncounted())
    for message in oddities.messages(folder.show()).values():
        warn(message)


def map_over(folder: Folder, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Threads hide a network's latency. On a local disk they would only fight for the GIL."""
    if folder.is_on_network():
        return map_in_threads(function, items)
    return [function(item) for item in items]


def map_in_threads(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    return map_at_once(function, items, threads=_ROUND_TRIPS_AT_ONCE, name="streamdata-open")


def _announce_scan(folder: Folder, shards: Sequence[Shard]) -> None:
    if shards:
        size = shards[len(shards) // 2].index.size
        volume = f", about {show_size(size * len(shards))}," if size else ""
        warn(
            f"Nothing in {folder.show()} says how many samples {len(shards):,} shard(s) hold, so each node "
            f"downloads them{volume} once to count. To start at once, run `streamdata index --output "
            "streamdata.index` on this dataset, and upload that file beside the shards."
        )
