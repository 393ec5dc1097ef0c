"""File systems that many nodes share: locks that do nothing, stale handles, costly opens, full disks."""

import errno
import fcntl
import multiprocessing
import os
import resource
import signal
from pathlib import Path

import pytest

from streamdata import Cache, DataError, open_dataset
from streamdata.storage import descriptors, durability, folder, spans
from streamdata.storage.cache import CacheEntry
from streamdata.storage.files import write_whole
from streamdata.storage.folder import LocalFolder
from streamdata.storage.stored_file import StoredFile
from tests.support.ranks import labels, loaders
from tests.support.shards import write


def no_locks(file, kind):
    raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))


def run_forked(*functions):
    processes = [multiprocessing.Process(target=function) for function in functions]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


@pytest.mark.fork
@pytest.mark.filterwarnings("ignore:Nothing in .* says how many", "ignore:All of the cache")
@pytest.mark.parametrize("flock", [lambda file, kind: None, no_locks])
def test_processes_share_a_cache_where_locks_do_nothing(server, url, tmp_path, monkeypatch, flock):
    def epoch():
        together.wait()
        data = open_dataset(url, cache=Cache(tmp_path / "cache", 12 * (server.root / "data/00000.tar").stat().st_size))
        assert labels(loaders(data, 12, 1, shuffle=False)) == list(range(192))

    (server.root / "data/sizes.json").unlink()
    server.latency = 0.01
    monkeypatch.setattr(fcntl, "flock", flock)
    together = multiprocessing.Barrier(3)
    assert run_forked(epoch, epoch, epoch) == [0, 0, 0]
    assert {path.suffix for path in (tmp_path / "cache").iterdir()} == {".shard"}


def test_two_writers_of_one_file_do_not_mingle_without_locks(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", no_locks)
    with write_whole(tmp_path / "file") as first:
        first.write(b"first")
        with write_whole(tmp_path / "file") as second:
            second.write(b"the second")
        assert (tmp_path / "file").read_bytes() == b"the second"
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"first"]


@pytest.mark.fork
def test_what_a_killed_writer_left_is_removed_by_the_next(tmp_path):
    def die():
        with write_whole(tmp_path / "a[1]"):
            os.kill(os.getpid(), signal.SIGKILL)

    assert run_forked(die) == [-signal.SIGKILL]
    with write_whole(tmp_path / "a[1]"):
        pass
    assert os.listdir(tmp_path) == ["a[1]"]


def test_a_cache_that_is_a_file_is_blamed_and_no_shard(url, tmp_path, monkeypatch):
    obstacle = write(tmp_path / "obstacle", "")
    with pytest.raises(DataError, match=f"the cache, {obstacle}: a file stands.*\nGive Cache another dir"):
        open_dataset(url, cache=Cache(obstacle))[0]
    monkeypatch.setenv("STREAMDATA_CACHE", str(obstacle))
    with pytest.raises(DataError, match=f"the cache, {obstacle}.*\n.*STREAMDATA_CACHE"):
        open_dataset(url)[0]


@pytest.mark.parametrize("step", ["open", "fsync", "replace"])
def test_a_full_disk_is_blamed_and_no_shard(url, monkeypatch, step):
    def full(*arguments, **options):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    data = open_dataset(url)
    monkeypatch.setattr(os, step, full)
    with pytest.raises(DataError, match=r"the cache, .*No space left") as raised:
        data[0]
    assert "skip_shards" not in str(raised.value)


@pytest.mark.parametrize("is_synced", [False, True])
def test_a_download_that_was_not_synced_is_trusted_only_until_the_next_boot(tmp_path, monkeypatch, is_synced):
    def content(fetched):
        with entry.open(lambda: iter([fetched]), 3, urgent=True, syncs_later=True) as file:
            return os.pread(file.fileno(), 3, 0)

    try:
        os.setxattr(tmp_path, "user.test", b"1")
    except (AttributeError, OSError):
        pytest.skip("needs extended attributes")
    entry = CacheEntry(Cache(tmp_path), "0" * 32, "")
    assert content(b"old") == content(b"new") == b"old"
    if is_synced:
        entry.sync()
    monkeypatch.setattr(durability, "_this_boot", lambda: b"another")
    assert content(b"new") == (b"old" if is_synced else b"new")


@pytest.mark.parametrize("room_for", [10_000, 50])
def test_the_look_ups_for_a_download_do_not_grow_with_the_cache(tmp_path, monkeypatch, room_for):
    def look_ups(downloads):
        cache = Cache(tmp_path / str(downloads), 10 * room_for * downloads // 100)
        looked_up.clear()
        for number in range(downloads):
            with CacheEntry(cache, f"{number:032x}", "").open(lambda: iter([bytes(10)]), 10, urgent=False):
                assert sum(name.endswith(".shard") for name in os.listdir(cache.dir)) * 10 <= cache.limit
        assert len(list(cache.dir.glob("*.shard"))) == min(downloads, cache.limit // 10)
        return len(looked_up)

    looked_up, stat = [], Path.stat
    monkeypatch.setattr(Path, "stat", lambda path, **options: looked_up.append(path) or stat(path, **options))
    monkeypatch.setattr(os, "fsync", lambda _: None)
    assert look_ups(400) <= 4.5 * look_ups(100)


@pytest.fixture
def on_network(monkeypatch):
    monkeypatch.setattr(folder, "_file_system_of", lambda path: "virtiofs")
    yield
    descriptors.forget_all()


def opened_files(folder, count):
    files = []
    for number in range(count):
        write(folder / str(number), f"{number:04d}")
        files.append(StoredFile(LocalFolder(str(folder)), str(number), Cache()))
        with files[-1].open():
            pass
    return files


def read(files):
    return [int(bytes(blob)) for blob in spans.read_spans([(file, 0, 4) for file in files], by_range=set())]


def test_on_a_network_mount_a_file_is_not_opened_again_for_each_read(tmp_path, on_network):
    files = opened_files(tmp_path, 20)
    assert read(files) == list(range(20))
    for path in tmp_path.iterdir():
        path.unlink()  # So that opening would fail.
    assert read(files[::-1]) == list(range(20))[::-1]


def test_the_files_kept_open_are_a_share_of_what_the_process_may_have(tmp_path, on_network, monkeypatch):
    files = opened_files(tmp_path, 40)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (32, 32))
    before = len(os.listdir("/dev/fd"))
    assert read(files) == list(range(40))
    assert len(os.listdir("/dev/fd")) - before <= 8


def test_a_stale_handle_is_opened_again(tmp_path, monkeypatch):
    def pread(*arguments):
        if failures:
            raise failures.pop()
        return real_pread(*arguments)

    write(tmp_path / "file", "0007")
    failures, real_pread = [OSError(errno.ESTALE, os.strerror(errno.ESTALE))] * 2, os.pread
    monkeypatch.setattr(os, "pread", pread)
    assert read([StoredFile(LocalFolder(str(tmp_path)), "file", Cache())]) == [7]
    assert not failures
