"""Whatever is kept knows what it was made from: caches, saved subsets, states, and what ranks compare."""

import gc
import json
import os
import pickle
import shutil
import tarfile
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from streamdata import Cache, DataError, Loader, mix, open_dataset
from streamdata.cli.main import main
from streamdata.formats import arrow
from streamdata.storage import derived
from tests.support.server import Handler, Server
from tests.support.shards import jpeg, sample, samples, write, write_shards, write_tar
from tests.support.tables import facts, write_described_shards, write_parquet

pytestmark = pytest.mark.filterwarnings("ignore:Nothing in .* says how many samples")


def values(data, field, **options):
    options = {"num_workers": 0, **options}
    loader = Loader(data, 4, fields=field, shuffle=False, drop_last=False, **options)
    return [value for batch in loader for value in (batch.tolist() if hasattr(batch, "tolist") else batch)]


def counted_shards(folder, shards):
    """Shards of four samples, with a side file that counts them, so that opening scans none."""
    write_shards(folder, [4] * shards)
    write(folder / "sizes.json", json.dumps({f"{shard:05d}.tar": 4 for shard in range(shards)}))
    return folder


def reorder(folder, shard):
    write_tar(folder / f"{shard:05d}.tar", samples(reversed(range(4 * shard, 4 * shard + 4))))


def with_captions(data, table, word="new"):
    write_parquet(table, [{"stem": f"{number:06d}", "new": f"{word} {number}"} for number in range(len(data))])
    return data.join(table, "stem")


def replace_keeping_time(path, write_again):
    before = path.stat()
    write_again()
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


def write_images(path, numbers):
    rows = [{"image": jpeg(number), "caption": f"caption {number}"} for number in numbers]
    return write_parquet(path, rows, compression="none", write_statistics=False)


def derived_files():
    return list(derived.derived_folder().glob("*.derived"))


class SameVersion(Handler):
    def etag(self, path):
        return '"same"'

    def serve(self, name, query):
        split = query.removeprefix("split=").partition("&")[0]
        return super().serve(f"{split}/{name}", query)


class NoVersion(Handler):
    def send_header(self, name, value):
        if name != "ETag":
            super().send_header(name, value)


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize("shard", [0, 7])
def test_a_saved_join_refuses_a_reordered_shard_at_its_first_read(tmp_path, is_remote, shard):
    folder = counted_shards(tmp_path / "data", 20)
    with Server(folder) as server:
        data = open_dataset(f"{server.url}/" if is_remote else folder)
        with_captions(data, tmp_path / "new.parquet").save(tmp_path / "a.subset")
        assert values(open_dataset(tmp_path / "a.subset"), "new") == [f"new {number}" for number in range(80)]
        reorder(folder, shard)
        with pytest.raises(DataError, match=f"{shard:05d}.tar has other samples"):
            values(open_dataset(tmp_path / "a.subset"), "new")


def test_saving_and_opening_a_subset_downloads_no_shard(tmp_path):
    with Server(counted_shards(tmp_path / "data", 3)) as server:
        open_dataset(f"{server.url}/")[2:].save(tmp_path / "a.subset")
        Loader(open_dataset(tmp_path / "a.subset")).state_dict()
        assert not server.downloads()


def test_a_subset_refuses_a_parquet_shard_with_its_rows_in_another_order(tmp_path):
    path = write_images(tmp_path / "data/0.parquet", range(8))
    open_dataset(path)[:3].save(tmp_path / "a.subset")
    replace_keeping_time(path, lambda: write_images(path, reversed(range(8))))
    with pytest.raises(DataError, match="another order"):
        open_dataset(tmp_path / "a.subset")


def test_a_parquet_shard_that_is_replaced_keeping_its_time_is_read_anew(tmp_path):
    path = write_images(tmp_path / "0.parquet", range(8))
    in_use = open_dataset(path)
    assert in_use[0]["text"] == "caption 0"
    path.chmod(0o600)
    assert in_use[1]["text"] == "caption 1"
    replace_keeping_time(path, lambda: write_images(path, reversed(range(8))))
    assert open_dataset(path)[0]["text"] == "caption 7"
    with pytest.raises(DataError, match="changed while it was in use"):
        in_use[0]


@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
@pytest.mark.parametrize("name", ["x" * 120 + "{}.jpg", "{}/a.jpg", "é{}.jpg"])
@pytest.mark.parametrize("is_remote", [False, True])
def test_a_stored_index_refuses_members_of_one_size_in_another_order(tmp_path, format, name, is_remote):
    members = [(name.format(number), jpeg()) for number in range(4)]
    path = write_tar(tmp_path / "data/0.tar", members, format=format)
    main(["index", "--store", str(path.parent)])
    with Server(path.parent) as server:
        source = f"{server.url}/" if is_remote else path.parent
        assert open_dataset(source)[1]["key"].endswith(name.format(1).removesuffix(".jpg"))
        assert server.downloads()["0.tar"] < path.stat().st_size
        write_tar(path, members[::-1], format=format)
        with pytest.raises(DataError, match="has changed"):
            open_dataset(source)[1]


@pytest.mark.parametrize("shards", [3, 20])
def test_a_state_refuses_a_reordered_shard_but_not_a_repaired_or_copied_one(tmp_path, shards):
    folder = write_shards(tmp_path / "data", [4] * shards, bad=[5])
    state = Loader(open_dataset(folder), 4).state_dict()
    copy = shutil.copytree(folder, tmp_path / "copy")
    write_tar(copy / "00001.tar", samples(range(4, 8)))
    Loader(open_dataset(copy), 4).load_state_dict(state)
    reorder(copy, 1)
    with pytest.raises(DataError, match="another order"):
        Loader(open_dataset(copy), 4).load_state_dict(state)


def test_a_state_fits_whether_its_shards_are_counted_by_a_scan_a_side_file_or_a_stored_index(tmp_path):
    write_tar(tmp_path / "0.tar", [("README.md", "text"), *samples(range(4))])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        states = [Loader(open_dataset(tmp_path), 4).state_dict()]
        write(tmp_path / "sizes.json", json.dumps({"0.tar": 4}))
        states.append(Loader(open_dataset(tmp_path), 4).state_dict())
        main(["index", "--store", str(tmp_path)])
        states.append(Loader(open_dataset(tmp_path), 4).state_dict())
    assert states[0] == states[1] == states[2]


def test_a_state_does_not_depend_on_what_the_node_has_cached(tmp_path):
    folder = counted_shards(tmp_path / "data", 20)
    before = Loader(open_dataset(folder), 4).state_dict()
    values(open_dataset(folder), "label")
    assert Loader(open_dataset(folder), 4).state_dict() == before


@pytest.mark.parametrize("second", [samples(range(20, 40)), samples(range(20), bad=[3]), samples(range(20))])
@pytest.mark.parametrize("names", ["b", "ba"])
def test_datasets_with_the_same_names_and_counts_keep_their_own_positions(tmp_path, second, names):
    write_tar(tmp_path / "old/a/0.tar", samples(range(20)))
    write_tar(tmp_path / "old/b/0.tar", second)

    def loader(root, names):
        parts = [open_dataset(tmp_path / root / name) for name in names]
        return Loader(mix(parts), 2, fields="key", shuffle=True, num_workers=0)

    first = loader("old", "ab")
    first.seek(5)
    seen = [key for step in range(5) for key in first.batch_at(step, 0)]
    shutil.copytree(tmp_path / "old", tmp_path / "new")
    resumed = loader("new", names)
    resumed.load_state_dict(first.state_dict(), allow_new_mix=True)
    keys = [key.rpartition("/b/")[2] for key in seen + [key for batch in resumed for key in batch] if "/b/" in key]
    assert len(keys) == len(set(keys)) >= 15


def verify_as_two_ranks(monkeypatch, first, second):
    messages = []

    def exchange(message, world_size, group):
        messages.append(message)
        return [message, (1, message[1])] if len(messages) == 1 else messages

    monkeypatch.setattr("streamdata.loading.verifying.exchange", exchange)
    for rank, data in enumerate([first, second]):
        Loader(data, 2, rank=rank, world_size=2).verify_ranks()


def test_ranks_compare_the_order_of_each_shard_and_the_joined_values(tmp_path, monkeypatch):
    folder = counted_shards(tmp_path / "data", 20)
    copy = shutil.copytree(folder, tmp_path / "copy")
    ours = with_captions(open_dataset(folder), tmp_path / "0.parquet")
    verify_as_two_ranks(monkeypatch, ours, with_captions(open_dataset(copy), tmp_path / "1.parquet"))
    with pytest.raises(DataError, match="joined columns"):
        verify_as_two_ranks(monkeypatch, ours, with_captions(open_dataset(copy), tmp_path / "2.parquet", "old"))
    reorder(copy, 7)
    with pytest.raises(DataError, match="another order"):
        verify_as_two_ranks(monkeypatch, open_dataset(folder), open_dataset(copy))


@pytest.mark.parametrize("rows", [[1, None, 3], ["a", None, "bc"], [[1.0], None, []], [{"a": 1}, None, {"a": 2}]])
def test_the_checksum_of_a_table_depends_on_its_values_alone(rows):
    def checksum(column):
        return arrow.checksum(pa.table({"a": column}))

    assert checksum(pa.array(rows[-1:] + rows)[1:]) == checksum(pa.array(rows)) != checksum(pa.array(rows[::-1]))


@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: data[:8] + b"\7" + data[9:]]
)
@pytest.mark.parametrize("largest_always_checked", [0, 1 << 20])
def test_damaged_cached_columns_are_worked_out_again(tmp_path, monkeypatch, damage, largest_always_checked):
    monkeypatch.setattr(derived, "_LARGEST_ALWAYS_CHECKED", largest_always_checked)
    folder = write_described_shards(tmp_path / "data", [20, 20])

    def captions():
        data = open_dataset(folder).join(tmp_path / "new.parquet", "stem")
        return values(data.where("similarity >= 0.1"), "new")

    with_captions(open_dataset(folder), tmp_path / "new.parquet")
    expected = captions()
    gc.collect()
    for path in derived_files():
        content = damage(path.read_bytes())
        path.unlink()
        path.write_bytes(content)
    assert captions() == expected == [f"new {number}" for number in range(10, 40)]


def test_a_damaged_cached_index_and_a_cut_download_are_fetched_again(tmp_path):
    with Server(write_shards(tmp_path / "data", [8])) as server:
        expected = values(open_dataset(f"{server.url}/"), ["key", "text"])
        cache = Path(os.environ["STREAMDATA_CACHE"])
        [download] = cache.glob("shards/*.shard")
        os.truncate(download, 3000)
        [table] = cache.glob("index-v*/*/*-*")
        content = table.read_bytes().replace(b"000003", b"000009")
        table.unlink()
        table.write_bytes(content)
        assert values(open_dataset(f"{server.url}/"), ["key", "text"]) == expected


def test_a_remote_side_file_that_is_replaced_between_epochs_is_an_error(tmp_path):
    folder = write_described_shards(tmp_path / "data", [4, 4])
    with Server(folder) as server:
        data = open_dataset(f"{server.url}/")
        workers = [pickle.loads(pickle.dumps(data)) for _ in range(2)]
        assert values(workers[0], "width")[0] == 100
        write_parquet(folder / "00000.parquet", [facts(number) | {"width": 1} for number in range(4)])
        with pytest.raises(DataError, match="changed while it was in use"):
            values(workers[1], "width")
        assert values(open_dataset(f"{server.url}/"), "width")[0] == 1


def test_a_query_names_another_file_and_a_signature_does_not(tmp_path):
    write_tar(tmp_path / "train/data.tar", sample(1, jpeg()))
    write_tar(tmp_path / "val/data.tar", sample(2, jpeg()))
    with Server(tmp_path, SameVersion) as server:
        assert values(open_dataset(f"{server.url}/data.tar?split=train&X-Amz-Signature=1"), "label") == [1]
        assert values(open_dataset(f"{server.url}/data.tar?split=val&X-Amz-Signature=1"), "label") == [2]
        server.log.clear()
        assert values(open_dataset(f"{server.url}/data.tar?split=val&X-Amz-Signature=2"), "label") == [2]
        assert not server.downloads()


@pytest.mark.parametrize("gives_length", [False, True])
def test_a_key_list_with_no_etag_or_time_is_fetched_for_each_run(shards, tmp_path, gives_length):
    with Server(tmp_path, NoVersion) as server:
        server.gives_length = gives_length
        for number in (1, 2):
            write(tmp_path / "keys.txt", f"{number:06d}\n")
            data = open_dataset(shards, cache=Cache()).select_keys(f"{server.url}/keys.txt", column="stem")
            assert values(data, "label") == [number]


def test_the_cache_of_columns_keeps_within_its_limit_and_keeps_what_is_in_use(tmp_path, monkeypatch):
    monkeypatch.setenv("STREAMDATA_COLUMNS_LIMIT", "40000")
    data = open_dataset(write_described_shards(tmp_path / "data", [20]))
    in_use = with_captions(data, tmp_path / "new.parquet")
    for number in range(40):
        path = derived.derived_path(number)
        derived.derive(path, lambda file: file.write(np.zeros(1000).data))
    assert 20_000 < sum(path.stat().st_size for path in derived_files()) <= 40_000
    assert values(pickle.loads(pickle.dumps(in_use)), "new") == [f"new {number}" for number in range(20)]
