"""Streaming from a server on loopback that adds 50 ms to each request. The server shares our cores."""

import json
import shutil
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from torch.utils.data import DataLoader

from benchmarks import workloads
from benchmarks.contenders import Job, wds
from benchmarks.race import warm_page_cache
from streamdata import Cache, Loader, Order, build_preprocess, open_dataset
from tests.support.server import Server

SHARDS, SHARD = 130, 400


def timed(start: float, batches: Iterable[tuple]) -> tuple[float, float]:
    """Images a second, and the seconds to the first batch."""
    sizes, seconds = zip(*((len(batch[0]), time.perf_counter() - start) for batch in batches))
    return sum(sizes) / seconds[-1], seconds[0]


def ours(source: str, folder: str, cache: Path, workers: int) -> tuple[float, float]:
    """From opening the dataset to the end of its first epoch, with an empty cache."""
    shutil.rmtree(cache, ignore_errors=True)
    warm_page_cache(folder)
    start, data = time.perf_counter(), open_dataset(source)
    options = {"image_transform": build_preprocess(224), "shuffle": Order("quasi_random"), "num_workers": workers}
    return timed(start, Loader(data, 128, **options))


def theirs(url: str, workers: int) -> tuple[float, float]:
    """On a few of the shards: it keeps nothing, so its speed does not depend on the length."""
    samples = wds.pipeline(Job(f"{url}/{{00000..00007}}.tar", workers))
    return timed(time.perf_counter(), DataLoader(samples, 128, num_workers=workers))


def volumes(server: Server, url: str, scratch: Path, nodes: int) -> list[object]:
    """Each simulated node is one rank with a cache of its own, which holds all that the node fetches."""
    size = sum(path.stat().st_size for path in server.root.glob("*.tar"))
    server.log.clear()
    for rank in range(nodes):
        data = open_dataset(url, cache=Cache(scratch / "node"))
        loader = Loader(data, 256 // nodes, fields="text", rank=rank, world_size=nodes, num_workers=1)
        list(loader)
        if nodes > 1:
            shutil.rmtree(scratch / "node")
    first, second = server.downloads().total() / size, ""
    if nodes == 1:
        server.log.clear()
        list(Loader(open_dataset(url, cache=Cache(scratch / "node")), 256, fields="text", seed=1))
        second = f"{server.downloads().total():,} bytes"
        shutil.rmtree(scratch / "node")
    return [nodes, loader.state_dict()["lanes"][0], f"{first:.2f}×", second]


def main() -> None:
    with workloads.setting(__doc__) as args:
        folder = workloads.write_shards(
            args.scratch / "www", workloads.photos(args.photos, "web"), SHARDS * SHARD, SHARD
        )
        Path(folder, "sizes.json").write_text(json.dumps({f"{number:05d}.tar": SHARD for number in range(SHARDS)}))
        with Server(folder) as server:
            server.latency, url, cache = 0.05, f"{server.url}/{{00000..{SHARDS - 1:05d}}}.tar", args.scratch / "cache"
            rows = []
            # With a core to spare, the server and the downloads do not compete with decoding.
            for workers in sorted({args.workers, max(1, args.workers - 1)}):
                runs = [
                    [*(ours(at, folder, cache, workers) for at in (folder, url)), theirs(server.url, workers)]
                    for _ in range(args.rounds)
                ]
                (local, cold, _), _ = np.array(runs).T
                medians = [f"{rate:,.0f}; {first:.1f} s" for rate, first in np.median(runs, axis=0)]
                share = f"{np.median(cold / local):.0%} ({min(cold / local):.0%}–{max(cold / local):.0%})"
                rows.append([workers, *medians, share])
            workloads.print_table(["workers", "local", "cold", "webdataset", "cold against local"], rows)
            rows = [volumes(server, url, args.scratch, nodes) for nodes in (1, 2, 8)]
            workloads.print_table(["nodes", "lanes", "downloads, of the dataset", "a second epoch"], rows)


if __name__ == "__main__":
    main()
