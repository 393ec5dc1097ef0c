"""The real clients of S3, Google Cloud Storage and the hub, against faulty stores on loopback."""

import json
import multiprocessing
import subprocess
import sys
import time
from email.utils import formatdate
from itertools import count

import fsspec
import psutil
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from streamdata import Cache, DataError, Loader, open_dataset
from streamdata.cli.main import main
from streamdata.storage import traffic
from streamdata.storage.remote import RemoteFolder
from streamdata.threads import cancellation
from tests.support.ranks import labels, loaders
from tests.support.resources import wait_until
from tests.support.server import FAULTS, Handler, Server
from tests.support.shards import samples, write, write_shards, write_tar
from tests.support.stores import S3, Gcs, Hub

TOPS = {S3: "s3://bucket", Gcs: "gs://bucket", Hub: "hf://datasets/me/set"}
CLIENTS = {S3: "s3fs", Gcs: "gcsfs", Hub: "huggingface_hub"}


@pytest.fixture
def store(request, folder, monkeypatch):
    kind = getattr(request, "param", S3)
    pytest.importorskip(CLIENTS[kind])
    if kind is Hub:
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    with Server(folder.parent, kind) as server:
        if kind is Hub:
            monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
        server.top = TOPS[kind]
        server.options = kind.options(server)
        server.open = lambda path, **more: open_dataset(f"{server.top}/{path}", storage_options=server.options, **more)
        yield server


def stores(*kinds):
    return pytest.mark.parametrize("store", kinds, indirect=True)


def in_order(data):
    return labels(loaders(data, 12, 1, shuffle=False))


@stores(S3, Gcs, Hub)
@pytest.mark.parametrize("path", ["data", "data/*.tar", "data/{00000..00015}.tar"])
def test_a_store_gives_what_the_folder_holds(store, path):
    assert in_order(store.open(path)) == list(range(192))


@stores(S3, Gcs, Hub)
def test_an_object_that_changes_in_use_is_an_error(store, folder):
    data = store.open("data")
    write_tar(folder / "00000.tar", samples(range(500, 512)))
    with pytest.raises(DataError, match=r"00000\.tar changed while it was in use"):
        in_order(data)


@pytest.mark.parametrize(
    ("store", "status", "message"),
    [(S3, "403", "data/b/ is denied"), (S3, "500", "data/b/: 12 attempts"), (Gcs, "403", "data/b/ is denied")],
    indirect=["store"],
)
def test_a_sub_folder_that_fails_to_list_is_an_error(store, folder, status, message):
    for name in "abc":
        write_shards(folder / name, [8])
    store.fault = lambda method, name: status if (method, name) == ("API", "data/b/") else None
    with pytest.raises(DataError, match=message):
        store.open("data/*/*.tar")


@pytest.mark.parametrize("error", [PermissionError, FileNotFoundError, OSError])
@pytest.mark.parametrize("path", ["", "/*/*.tar"])
def test_no_back_end_may_pass_over_a_sub_folder(tmp_path, monkeypatch, error, path):
    def ls(self, path, *arguments, **options):
        if path.endswith("/b"):
            raise error(path)
        return real_ls(self, path, *arguments, **options)

    real_ls = MemoryFileSystem.ls
    for name in "abc":
        fsspec.filesystem("memory").pipe(f"/{tmp_path.name}/{name}/0.tar", b"")
    monkeypatch.setattr(MemoryFileSystem, "ls", ls)
    with pytest.raises(DataError, match=f"{tmp_path.name}/b/"):
        open_dataset(f"memory://{tmp_path.name}{path}")


def test_a_listing_goes_on_from_the_page_that_failed(store, monkeypatch):
    monkeypatch.setattr(S3, "page_size", 2)
    turns = count()
    store.fault = lambda method, name: "500" if method == "API" and next(turns) % 2 else None
    assert len(store.open("data")) == 192
    assert next(turns) == 9 + 8


def test_a_bucket_that_cannot_be_listed_opens_by_a_range_and_says_so_for_a_glob(store):
    def deny(method, name):
        return None if method != "API" and (store.root / name).is_file() else "403"

    store.fault = deny
    assert in_order(store.open("data/{00000..00015}.tar")) == list(range(192))
    for path in ("data", "data/*.tar"):
        with pytest.raises(DataError, match=r"Access to s3://bucket/data is denied.*\nCheck the credentials"):
            store.open(path)


def test_a_listed_side_file_that_is_denied_is_not_taken_for_absent(store, folder):
    (folder / "00015.tar").unlink()
    store.fault = lambda method, name: "403" if name.endswith("sizes.json") else None
    with pytest.raises(DataError, match=r"sizes\.json is denied"):
        store.open("data")


@stores(S3, Gcs)
def test_a_slow_steady_download_does_not_time_out(store, monkeypatch):
    content = bytes(range(256)) * 6000
    write(store.root / "large", content)
    folder = RemoteFolder(store.top, "", store.options)
    stamp = folder.stamp("large")
    monkeypatch.setenv("STREAMDATA_TIMEOUT", "0.7")
    store.bytes_per_second = 1_000_000
    assert b"".join(folder.chunks("large", expect=stamp)) == content


@pytest.mark.parametrize("fault", FAULTS)
def test_s3_goes_on_from_the_byte_reached(store, folder, monkeypatch, fault):
    monkeypatch.setenv("STREAMDATA_TIMEOUT", "0.5")
    turns = count()
    store.fault = lambda method, name: fault if (method, name[-4:]) == ("GET", ".tar") and next(turns) < 2 else None
    assert in_order(store.open("data/00000.tar")) == list(range(12))
    assert store.log[-1].start > 0 or fault != "stall"


@pytest.mark.parametrize("kind", [Handler, S3])
@pytest.mark.parametrize(
    "headers",
    [
        lambda: {"Retry-After": "25"},
        lambda: {"Retry-After": formatdate(time.time() + 27, usegmt=True)},
        lambda: {"RateLimit": '"pages";r=7;t=900, "api";r=0;t=25'},
    ],
)
def test_a_server_is_not_asked_again_before_the_time_that_it_names(folder, monkeypatch, kind, headers):
    def pause(seconds=0):
        clock[0] += seconds

    def refuse_once(method, name):
        asked_at.append(clock[0])
        server.refusal_headers = headers()  # Only now, since a date in them ages while the client starts.
        return "429" if len(asked_at) == 1 else None

    clock, asked_at = [0.0], []
    monkeypatch.setattr(cancellation, "pause", pause)
    monkeypatch.setattr("streamdata.storage.retry.time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    with Server(folder, kind) as server:
        server.fault = refuse_once
        remote = RemoteFolder(TOPS[S3], "", S3.options(server)) if kind is S3 else RemoteFolder(server.url, "", {})
        assert b"".join(remote.chunks("sizes.json")) == (folder / "sizes.json").read_bytes()
    assert asked_at[0] == 0 and 25 <= asked_at[1] <= 27


def test_a_script_can_end_in_the_middle_of_a_download_from_s3(store):
    write(store.root / "large", bytes(3 << 20))
    code = f"""
from streamdata.storage.remote import RemoteFolder
chunks = RemoteFolder({store.top!r}, "", {store.options!r}).chunks("large")
print(len(next(chunks)))
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=100)
    assert (result.stdout, result.stderr) == (f"{1 << 20}\n", "")


@stores(Hub)
def test_the_hubs_api_is_called_for_the_listing_only(store):
    data = store.open("data")
    assert sum(request.method == "API" for request in store.log) <= 3
    store.log.clear()
    assert sum(map(len, Loader(data, 12, fields="text", text_transform=str.upper, num_workers=2))) == 192
    assert {request.method for request in store.log} == {"GET"}


def test_a_second_start_does_not_ask_for_each_shards_stats_again(store, folder):
    (folder / "sizes.json").unlink()
    for number in range(16):
        write(folder / f"{number:05d}_stats.json", json.dumps({"successes": 12}))
    assert len(store.open("data")) == 192
    store.log.clear()
    assert len(store.open("data")) == 192
    assert [request.method for request in store.log] == ["API"]
    write_tar(folder / "00003.tar", samples(range(5)))
    write(folder / "00003_stats.json", json.dumps({"successes": 5}))
    assert len(store.open("data")) == 185


@stores(Gcs)
def test_forked_workers_read_ranges_from_gcs(store, folder, tmp_path):
    main(["index", "--store", str(folder)])
    data = store.open("data/{00000..00001}.tar", cache=Cache(tmp_path / "unused"))
    loader = Loader(data, 12, text_transform=str.upper, fields="text", shuffle=False, num_workers=1)
    assert [text for batch in loader for text in batch] == [f"CAPTION {number}" for number in range(24)]
    assert data[5]["label"] == 5


@pytest.mark.fork
@stores(S3)
def test_a_forked_process_leaves_an_unsafe_client_to_a_delegate_that_ends_with_it(store, folder, monkeypatch):
    def child():
        sizes = []
        with traffic.reported_to(sizes.append):
            content = b"".join(remote.chunks("data/00000.tar", expect=remote.stamp("data/00000.tar")))
        with pytest.raises(FileNotFoundError, match=r"s3://bucket/nothing does not exist"):
            remote.stamp("nothing")
        results.put((content, sum(sizes), [process.pid for process in psutil.Process().children()]))

    def has_ended(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    remote = RemoteFolder(store.top, "", store.options)
    assert "data/00000.tar" in remote.list(None)
    monkeypatch.delattr("fsspec.asyn.reset_after_fork", raising=False)  # As up to fsspec 2025.3.
    results = multiprocessing.Queue()
    process = multiprocessing.Process(target=child)
    process.start()
    content, reported, [delegate] = results.get(timeout=100)
    process.join()
    assert (content, reported) == ((folder / "00000.tar").read_bytes(), len(content))
    wait_until(lambda: has_ended(delegate))


def test_a_worker_keeps_its_connection_and_a_pass_leaves_none_open(folder):
    class KeepingAlive(Handler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

    main(["index", "--store", str(folder)])
    with Server(folder, KeepingAlive) as server:
        data = open_dataset(server.url + "/{00000..00015}.tar")
        server.log.clear()
        server.connections = 0
        assert labels(loaders(data, 4, 1, shuffle=False, num_workers=1)) == list(range(192))
        assert server.connections * 4 < len(server.log)
        wait_until(
            lambda: (
                not any(link.raddr for link in psutil.Process().net_connections() if server.server_port in link.laddr)
            )
        )
