"""What is downloaded, when, and what the cache keeps."""

import gzip
import os
import re
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from itertools import islice

import psutil
import pytest

from streamdata import Cache, DataError, DataWarning, Loader, Order, mix, open_dataset, write_ffcv_dataset
from streamdata.cli.main import main
from streamdata.pipes import SHARDING_PRIORITIES
from streamdata.storage.cache import CacheEntry, CacheFull
from tests.support.ranks import labels, loaders
from tests.support.readers import chain
from tests.support.resources import wait_until
from tests.support.shards import write_shards

LANES = Order(lanes=4, window=12)


@pytest.fixture
def size(folder):
    [size] = {path.stat().st_size for path in folder.glob("*.tar")}
    return size


def node(url, cache, rank, world, **options):
    options = {"shuffle": LANES, "fields": ("label",), "num_workers": 1, "batches_ahead": 1, **options}
    return Loader(open_dataset(url, cache=cache), 8 // world, rank=rank, world_size=world, **options)


def test_nodes_download_each_shard_once_and_a_second_epoch_nothing(server, url, size, tmp_path):
    nodes = [node(url, Cache(tmp_path / f"node{rank}"), rank, 2) for rank in range(2)]
    assert sorted(labels(nodes)) == list(range(192))
    assert list(server.downloads().values()) == [size] * 16

    alone = node(url, Cache(tmp_path / "alone"), 0, 1, shuffle=True)
    assert alone.state_dict()["order"] == "quasi_random"
    list(alone), server.log.clear()
    assert len(labels([alone])) == len(labels([node(url, Cache(tmp_path / "alone"), 0, 1)])) == 192
    assert not server.downloads()


def test_the_first_batch_needs_only_its_own_shards_and_later_ones_come_ahead_of_need(server, url, tmp_path):
    loader = node(url, Cache(tmp_path), 0, 1, num_workers=0)
    order = [f"data/{label // 12:05d}.tar" for label in labels([node(server.root / "data", None, 0, 1)])]
    batches = iter(loader)
    next(batches)
    assert set(server.downloads()) == set(order[:8])
    list(islice(batches, 5))  # To the end of the first windows.
    wait_until(lambda: set(server.downloads()) == set(order[:56]))


def test_a_run_resumed_on_other_nodes_fetches_no_finished_window(server, url, tmp_path):
    expected = labels([node(server.root / "data", None, 0, 1)])
    first = [node(url, Cache(tmp_path / f"old{rank}"), rank, 2) for rank in range(2)]
    assert labels(first, 13) == expected[:104]
    second = [node(url, Cache(tmp_path / f"new{rank}"), rank, 4) for rank in range(4)]
    for loader in second:
        loader.load_state_dict(first[0].state_dict())
    server.log.clear()
    assert labels(second) == expected[104:]
    assert set(server.downloads()) == {f"data/{label // 12:05d}.tar" for label in expected[104:]}
    assert len(server.downloads()) == 8


def test_a_mix_of_a_remote_subset_and_local_data_is_what_it_is_locally(server, url, folder, tmp_path):
    other = open_dataset(write_shards(tmp_path / "other", [9, 9], first=500))

    def run(source):
        blend = mix([open_dataset(source).select(range(95, -1, -1)), other], repeats=[1.5, 2])
        ranks = loaders(blend, 6, 1, shuffle=LANES, num_workers=2)
        return labels(ranks) + labels(ranks)

    assert run(url) == run(folder)
    assert set(server.downloads()) == {f"data/{number:05d}.tar" for number in range(8)}


def test_evaluation_reads_byte_ranges_where_offsets_are_stored(server, url, folder, size, tmp_path):
    main(["index", "--store", str(folder)])
    nodes = [
        node(url, Cache(tmp_path / "shards"), rank, 4, shuffle=False, fields=("label", "index", "image"))
        for rank in range(4)
    ]
    assert [label for step in zip(*nodes) for batch in step for label in batch[0].tolist()] == list(range(192))
    assert server.downloads().total() < 16 * size
    assert not (tmp_path / "shards").exists()


def test_a_limit_below_the_working_set_is_reported_at_once_and_the_size_named_is_enough(server, url, size, tmp_path):
    with pytest.raises(DataError, match="needs a cache of about") as raised:
        next(iter(node(url, Cache(tmp_path / "cache", 3 * size), 0, 1)))
    assert not server.downloads()
    cache = Cache(tmp_path / "cache", re.search(r"about ([\d.]+ .B)", str(raised.value))[1])
    assert cache.limit < 9 * size
    for _ in node(url, cache, 0, 1):
        assert len(list(cache.dir.glob("*.shard"))) * size <= cache.limit
    assert list(server.downloads().values()) == [size] * 16


def test_lanes_that_nodes_must_share_are_warned_of_with_the_factor(server, url, size, tmp_path):
    nodes = [node(url, Cache(tmp_path / f"node{rank}"), rank, 2, shuffle=Order(lanes=1)) for rank in range(2)]
    with pytest.warns(DataWarning, match=r"fetched about 2\.00 times"):
        labels(nodes)
    assert server.downloads().total() == 2 * 16 * size


def test_ranks_of_a_node_share_its_cache_across_processes(server, url, size):
    code = f"""
import sys, streamdata
loader = streamdata.Loader(streamdata.open_dataset({url!r}), 4, rank=int(sys.argv[1]), world_size=2, text_transform=len)
print(sum(len(keys) for _, _, keys in loader))
"""
    server.latency = 0.02
    environment = os.environ | {"LOCAL_WORLD_SIZE": "2"}
    ranks = [subprocess.Popen([sys.executable, "-c", code, rank], stdout=-1, env=environment) for rank in "01"]
    assert [int(rank.communicate()[0]) for rank in ranks] == [96, 96]
    assert list(server.downloads().values()) == [size] * 16


def test_a_process_killed_in_a_download_leaves_no_false_shard_and_no_lock(server, size, tmp_path):
    source, cache = f"{server.url}/data/00000.tar", Cache(tmp_path / "cache")
    server.fault = lambda method, name: "stall" if (method, name) == ("GET", "data/00000.tar") else None
    code = f"from streamdata import Cache, open_dataset; open_dataset({source!r}, cache={cache!r}).select_keys(['0'])"
    with subprocess.Popen([sys.executable, "-c", code]) as victim:
        wait_until(server.downloads)
        victim.kill()
    assert {path.suffix for path in cache.dir.iterdir()} == {".partial", ".lock"}
    server.fault = lambda *_: None
    assert labels([node(source, cache, 0, 1, shuffle=False)]) == list(range(12))
    assert [(path.suffix, path.stat().st_size) for path in cache.dir.iterdir()] == [(".shard", size)]


def open_descriptors():
    """Returns each descriptor with its file, since numbers are used again."""
    found = set()
    for name in os.listdir("/dev/fd"):
        with suppress(OSError):  # The listing's own descriptor is closed by now.
            status = os.fstat(int(name))
            found.add((name, status.st_dev, status.st_ino))
    return found


def test_leaving_early_stops_the_downloads_and_leaks_nothing(server, url, tmp_path):
    """Only what is new counts: the clients of earlier tests close their threads and sockets when they please."""

    def new_threads():
        return [thread.name for thread in threading.enumerate() if thread not in threads_before]

    threads_before = set(threading.enumerate())
    descriptors_before = open_descriptors()
    processes_before = set(psutil.Process().children())
    loader = node(url, Cache(tmp_path / "cache"), 0, 1, batches_ahead=8)
    for _ in loader:
        server.fault = lambda *_: "503"
        break
    assert [name for name in new_threads() if "process_request" not in name] == []
    wait_until(lambda: not new_threads())  # The server's threads end once they have closed their sockets.
    assert open_descriptors() <= descriptors_before
    assert set(psutil.Process().children()) <= processes_before
    assert {path.suffix for path in (tmp_path / "cache").iterdir()} == {".shard"}


def test_the_least_recently_used_goes_first_but_never_one_in_use(tmp_path):
    def hold(name, urgent=False):
        return CacheEntry(Cache(tmp_path, 300), name * 32, name).open(lambda: iter([bytes(100)]), 100, urgent=urgent)

    def kept():
        return "".join(sorted(path.name[0] for path in tmp_path.iterdir()))

    (tmp_path / "x-of-the-user").write_bytes(bytes(1000))
    with ExitStack() as held:
        held.enter_context(hold("a"))
        for name in "bcbd":
            time.sleep(0.02)  # Longer than a tick of the file system's clock.
            with hold(name):
                pass
        assert kept() == "abdx"
        held.enter_context(hold("b")), held.enter_context(hold("d"))
        with pytest.raises(CacheFull), hold("e"):
            pass
        with pytest.warns(DataWarning, match="over its limit"), hold("e", urgent=True):
            assert kept() == "abdex"


@pytest.mark.parametrize(("limit", "size"), [("50GB", 50 * 10**9), ("1.5 GiB", 3 << 29), (2e9, 2 * 10**9), ("7", 7)])
def test_a_limit_is_read_as_people_write_it(limit, size):
    assert Cache(limit=limit).limit == size


def test_export_downloads_each_shard_once_through_a_small_cache(server, url, folder, size, tmp_path):
    (folder / "sizes.json").unlink()
    options = {"cache": Cache(tmp_path / "cache", 8 * size), "chunk_size": 6, "num_workers": 2}
    assert write_ffcv_dataset(remote=url, write_path=tmp_path / "out.ffcv", **options).samples == 192
    assert list(server.downloads().values()) == [size] * 16


@pytest.mark.parametrize("shuffle", [False, True])
def test_in_the_datapipes_too_a_rank_downloads_only_its_own_shards(server, url, size, tmp_path, shuffle):
    keys = []
    for rank in range(4):
        pipe = chain(url, cache=Cache(tmp_path / str(rank))).shuffle().set_shuffle(shuffle).sharding_filter()
        pipe.apply_sharding(4, rank, sharding_group=SHARDING_PRIORITIES.DISTRIBUTED)
        keys += [item["__key__"] for item in pipe]
    assert len(set(keys)) == len(keys) == 192
    assert list(server.downloads().values()) == [size] * 16


def test_a_bad_shard_in_a_bucket_can_be_skipped_without_being_fetched(server, url, folder):
    (folder / "00002.tar").write_text("<Error>")
    with pytest.raises(DataError, match="HTML or XML page") as raised:
        labels(loaders(open_dataset(url), 8, 1))
    server.log.clear()
    [entry] = re.findall(r"skip_shards=\['(.*)'\]", str(raised.value))
    assert len(labels(loaders(open_dataset(url, skip_shards=[entry]), 8, 1))) == 192
    assert "data/00002.tar" not in {request.name for request in server.log}


def test_a_script_can_end_in_the_middle_of_a_remote_pass(url):
    code = f"import streamdata as sd; batches = iter(sd.Loader(sd.open_dataset({url!r}), 2)); print(len(next(batches)))"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout, result.stderr) == (0, "3\n", "")


def test_a_compressed_shard_is_downloaded_whole_whatever_its_name(url, folder):
    (folder / "00001.tar").write_bytes(gzip.compress((folder / "00001.tar").read_bytes()))
    main(["index", "--store", str(folder)])
    assert labels(loaders(open_dataset(url), 8, 2, shuffle=False)) == list(range(192))
