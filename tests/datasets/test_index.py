import base64
import builtins
import os
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import pytest

from streamdata import DataError, Loader, open_dataset
from streamdata.cli.main import main
from streamdata.shards import tar, tar_index
from streamdata.shards.stored_index import DirectoryRow, write_index
from tests.support.ranks import labels, loaders
from tests.support.shards import samples, write, write_shards, write_tar


@pytest.fixture
def scans(monkeypatch):
    scanned, real = [], tar.scan
    monkeypatch.setattr(tar, "scan", lambda file, shown: scanned.append(Path(shown).name) or real(file, shown))
    return scanned


def test_a_second_start_scans_only_what_changed(shards, scans):
    before = sorted(shards.iterdir())
    open_dataset(shards)
    assert (len(scans), sorted(shards.iterdir())) == (5, before)
    scans.clear()
    assert (len(labels(loaders(open_dataset(shards), 2, 1))), scans) == (62, [])
    write_tar(shards / "00001.tar", samples([98, 99]))  # The same size: tars are padded.
    assert (len(open_dataset(shards)), scans) == (63, ["00001.tar"])


def test_a_damaged_cache_is_rebuilt(shards):
    open_dataset(shards)
    for number, path in enumerate(path for path in Path(os.environ["STREAMDATA_CACHE"]).rglob("*") if path.is_file()):
        path.write_bytes(path.read_bytes()[: number * 40])
    assert labels(loaders(open_dataset(shards), 2, 1, shuffle=False)) == list(range(62))


def test_a_cache_that_cannot_be_written_is_a_clear_error(shards, monkeypatch):
    monkeypatch.setenv("STREAMDATA_CACHE", str(shards / "00000.tar"))
    with pytest.raises(DataError, match="Set STREAMDATA_CACHE"):
        open_dataset(shards)


def test_ranks_that_start_together_share_the_scan(tmp_path):
    code = f"""
import sys, time, streamdata
from streamdata.shards.stored_index import DirectoryRow, write_index
from streamdata.shards import tar
scan, open_dataset = tar.scan, streamdata.open_dataset
tar.scan = lambda file, shown: print(shown) or time.sleep(0.1) or scan(file, shown)
print(flush=True), sys.stdin.read()
assert len(open_dataset({str(write_shards(tmp_path, [2] * 18))!r})) == 36
"""
    ranks = [subprocess.Popen([sys.executable, "-c", code], stdin=-1, stdout=-1, text=True) for _ in range(3)]
    for rank in ranks:
        rank.stdout.readline()
    for rank in ranks:
        rank.stdin.close()
    scanned = [rank.stdout.read().split() for rank in ranks]
    assert [rank.wait() for rank in ranks] == [0, 0, 0]
    assert all(scanned) and sum(map(len, scanned)) == 18


def test_with_a_stored_index_20000_shards_are_neither_opened_nor_statted(tmp_path, monkeypatch):
    table = open_dataset(write_shards(tmp_path / "one", [2]))._blend.sources[0].shards[0].index.table()
    (folder := tmp_path / "many").mkdir()
    for number in range(20_000):
        os.link(tmp_path / "one/00000.tar", folder / f"{number:05d}.tar")
    row = DirectoryRow.of(table)
    write_index(folder / "streamdata.index", {path.name: row for path in folder.iterdir()}, [table] * 20_000)

    touched = []

    def watched(real):
        return lambda path, *arguments, **options: touched.append(str(path)) or real(path, *arguments, **options)

    for module, name in [(os, "stat"), (os, "lstat"), (os, "open"), (os, "scandir"), (builtins, "open")]:
        monkeypatch.setattr(module, name, watched(getattr(module, name)))
    loader = Loader(open_dataset(folder), 4, num_workers=0)
    assert len(loader) == 10_000
    assert [path for path in touched if path.startswith(f"{folder}/")] == [f"{folder}/streamdata.index"]
    next(iter(loader))
    assert len({path for path in touched if path.endswith(".tar")}) == 4


@pytest.fixture
def indexed(shards, tmp_path, monkeypatch):
    """Copied to another place, as for another user."""
    assert main(["index", "--store", str(shards)]) == 0
    monkeypatch.setenv("STREAMDATA_CACHE", str(tmp_path / "another"))
    return shutil.copytree(shards, tmp_path / "copy", copy_function=shutil.copy)


def test_a_stored_index_spares_every_scan_but_that_of_a_new_shard(indexed, scans):
    write_tar(indexed / "new.tar", samples([62]))
    assert labels(loaders(open_dataset(indexed), 7, 1, shuffle=False)) == list(range(63))
    assert scans == ["new.tar"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda at: (at / "00001.tar").unlink(), "missing, though streamdata.index lists it"),
        (lambda at: write_tar(at / "00001.tar", samples(range(9))), r"(?s)has [\d,]+ bytes, but.*index --store"),
        (lambda at: write_tar(at / "00001.tar", samples([20])[::-1]), "not where it was"),
        (lambda at: os.truncate(at / "streamdata.index", 50), "streamdata.index is damaged"),
        (lambda at: os.truncate(at / "streamdata.index", 900), "streamdata.index is damaged"),
        (lambda at: write(at / "streamdata.index", b"sd-index\4\0\0\0\0\0\0\0"), "later release"),
    ],
)
def test_data_that_no_longer_fits_the_stored_index_is_an_error(indexed, change, message):
    change(indexed)
    with pytest.raises(DataError, match=message):
        list(Loader(open_dataset(indexed), 8, shuffle=False))


def test_a_stored_index_of_version_1_still_opens(tmp_path, scans):
    stored = (
        "eJxNj0FqwzAQRdXQdtFFT9CFmbVjZNXFdq4iTJHx4LhYRkhTSCi+Vs9XjZw0EUgz///HMArDfloGPD0IId7i/QFZkPFw0CovpapkTv4b"
        "c9VU3RqGPZl+RmZ/ExvIWAeHTG9oBmXdNmVdy+qjVbJsVP3eQBf9ELkZQ0RVVBZtj55VxRmh/ezP9B+Ho3FJaA3FlxshegWdiCfprWPH"
        "LSN0aTh5c2aeNyD0dloM4RCNtHsGbjbTcpGruDv8k91dfbwGu1sunrf+iZ+XrU/W640x/R+dakQK"
    )
    write_tar(tmp_path / "0.tar", [("a.jpg", b"A"), ("a.txt", "first"), ("b.txt", "second"), ("b.png", b"B")])
    write(tmp_path / "streamdata.index", zlib.decompress(base64.b64decode(stored)))
    assert list(Loader(open_dataset(tmp_path), 2, fields=("text", "key"), shuffle=False)) == [
        (["first", "second"], [f"{tmp_path}/0.tar/a", f"{tmp_path}/0.tar/b"])
    ]
    assert not scans


def test_only_so_many_tables_stay_mapped(shards, monkeypatch):
    monkeypatch.setattr(tar_index, "_MOST_TABLES", 2)
    monkeypatch.setattr(tar_index, "_with_tables", type(tar_index._with_tables)())
    data = open_dataset(shards)
    assert sorted(labels(loaders(data, 31, 1, num_workers=2))) == list(range(62))
    assert sum(shard.index._table is not None for shard in data._blend.sources[0].shards) <= 2
