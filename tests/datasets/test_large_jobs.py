"""Indexes that change under their readers, and costs that must not grow with the shards."""

import os
import random
import threading
from pathlib import Path

import pytest

from streamdata import DataError, Loader, open_dataset
from streamdata.cli.main import main
from streamdata.pipes import FileLister, FileOpener
from streamdata.shards import index, stored_index
from streamdata.storage import folder as folders
from streamdata.storage.folder import LocalFolder
from tests.support.ranks import labels, loaders
from tests.support.resources import in_use
from tests.support.server import Server
from tests.support.shards import write, write_shards


def store_again_with_another_shard_first(folder):
    write_shards(folder, [9], first=500, name="0.tar")
    main(["index", "--store", str(folder)])


def copy_over(folder):
    path = folder / "streamdata.index"
    inode = path.with_name("inode")
    os.link(path, inode)
    store_again_with_another_shard_first(folder)
    inode.write_bytes(path.read_bytes())
    inode.replace(path)


CHANGES = {
    "stored again": store_again_with_another_shard_first,
    "copied over": copy_over,
    "half copied": lambda folder: os.truncate(folder / "streamdata.index", 100),
    "removed": lambda folder: (folder / "streamdata.index").unlink(),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("kind", ["small", "large", "remote"])
def test_a_run_goes_on_when_its_stored_index_changes(shards, tmp_path, monkeypatch, kind, change):
    main(["index", "--store", str(shards)])
    monkeypatch.setenv("STREAMDATA_CACHE", str(tmp_path / "fresh"))
    if kind == "large":
        monkeypatch.setattr(stored_index, "_LARGEST_IN_MEMORY", 0)
    with Server(shards) as server:
        data = open_dataset(f"{server.url}/" if kind == "remote" else shards)
        assert data[0]["label"] == 0
        change(shards)
        assert labels(loaders(data, 8, 1, shuffle=False)) == list(range(62))


def test_a_table_in_the_cache_is_not_replaced_under_those_who_have_mapped_it(shards, tmp_path):
    open_dataset(shards)
    path = next(path for path in Path(os.environ["STREAMDATA_CACHE"]).glob("index-*/*/*") if not path.is_symlink())
    before = path.stat().st_ino
    index.save_table(path, path.read_bytes())
    assert path.stat().st_ino == before


@pytest.mark.parametrize("opening", [open_dataset, FileLister, FileOpener])
def test_shuffled_paths_list_each_folder_once_and_keep_their_order(tmp_path, monkeypatch, opening):
    for name, first in (("a", 0), ("b", 20)):
        write_shards(tmp_path / name, [1] * 20, first=first)
    numbers = random.Random(0).sample(range(40), 40)
    paths = [f"{tmp_path}/{'ab'[number // 20]}/{number % 20:05d}.tar" for number in numbers]
    listed, real = [], LocalFolder.list
    monkeypatch.setattr(LocalFolder, "list", lambda folder, depth: listed.append(folder.path) or real(folder, depth))
    opened = opening(paths)
    assert len(listed) == 2
    if opening is open_dataset:
        assert [sample["label"] for sample in opened] == numbers
    else:
        assert list(opened if opening is FileLister else opened.datapipe) == paths


@pytest.mark.parametrize("counts", ["streamdata.index", "sizes.json"])
def test_opening_a_range_asks_for_no_shard(shards, counts):
    if counts == "sizes.json":
        write(shards / counts, '{"00000.tar": 20, "00001.tar": 1, "00002.tar": 0, "00003.tar": 17, "00004.tar": 24}')
    else:
        main(["index", "--store", str(shards)])
    with Server(shards) as server:
        assert len(open_dataset(server.url + "/{00000..00004}.tar")) == 62
        assert not [request for request in server.log if request.name.endswith(".tar")]


def test_a_glob_on_a_server_that_denies_its_listing_says_so(shards):
    with Server(shards) as server:
        server.fault = lambda method, name: None if name.endswith(".tar") else "403"
        with pytest.raises(DataError, match="access is denied"):
            open_dataset(server.url + "/*.tar")


def test_the_sources_of_a_remote_mix_are_opened_and_weighed_at_the_same_time(tmp_path):
    def meet(method, name):
        """Each of these requests waits for the other sources' same one, and fails if they come one by one."""
        if name.endswith("sizes.json") or (method == "HEAD" and name.endswith(".tar")):
            together.wait()

    for number in range(4):
        write(write_shards(tmp_path / f"www/{number}", [4], first=4 * number) / "sizes.json", '{"00000.tar": 4}')
    entries = [f"s{number}: {{shards: {number}/00000.tar}}" for number in range(4)]
    registry = write(tmp_path / "r.yaml", "\n".join([*entries, "all: {mix: {weights: {s0: 1, s1: 1, s2: 1, s3: 1}}}"]))
    together = threading.Barrier(4, timeout=20)
    with Server(tmp_path / "www") as server:
        server.fault = meet
        data = open_dataset("all", root=server.url, registry=registry)
        assert sorted(labels(loaders(data, 16, 1))) == list(range(16))
    assert not together.broken


@pytest.mark.parametrize("workers", [0, 2])
def test_files_on_a_network_mount_stay_open_during_a_pass_and_no_longer(shards, monkeypatch, workers):
    monkeypatch.setattr(folders, "_file_system_of", lambda path: "nfs4")
    loader = Loader(open_dataset(shards), 16, fields="label", num_workers=workers)
    before = in_use()
    for _ in loader:
        assert in_use()["descriptors"] > before["descriptors"]
        break
    assert in_use() == before
