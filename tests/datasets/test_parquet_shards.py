"""Parquet files of images, as Hugging Face's `datasets` and img2dataset write them."""

import json
import os
from pathlib import Path

import pytest

from streamdata import DataError, DataWarning, Field, ImageTransform, Loader, Order, open_dataset
from streamdata.cli.main import main
from tests.datasets.test_dataset import contents
from tests.support.ranks import AUGMENT, global_batches, loaders
from tests.support.server import Server
from tests.support.shards import jpeg, write, write_shards
from tests.support.tables import write_parquet

LAYOUTS = {
    "snappy": {},
    "zstd": {"compression": "zstd", "row_group_size": 7},
    "plain": {"compression": None, "use_dictionary": False, "data_page_size": 2000, "write_batch_size": 2},
    "plain, version 2": {"compression": None, "use_dictionary": False, "data_page_version": "2.0", "row_group_size": 7},
    "dictionary": {"compression": None, "dictionary_pagesize_limit": 5000, "write_batch_size": 2},
    "no statistics": {"compression": None, "write_statistics": False},
    "delta": {"compression": None, "use_dictionary": False, "column_encoding": {"jpg": "DELTA_BYTE_ARRAY"}},
}


def like_img2dataset(folder, counts, **options):
    first = 0
    for shard, count in enumerate(counts):
        rows = [
            {"key": f"{n:06d}", "jpg": jpeg(n), "txt": f"caption {n}", "cls": n, "status": "success"}
            for n in range(first, first + count)
        ]
        rows.insert(1, {"key": "failed", "jpg": None, "txt": "", "cls": None, "status": "failed_to_download"})
        write_parquet(folder / f"{shard:05d}.parquet", rows, **options)
        write(folder / f"{shard:05d}_stats.json", json.dumps({"successes": count}))
        first += count
    return folder


@pytest.mark.parametrize("layout", LAYOUTS)
def test_img2datasets_parquet_gives_the_batches_that_its_tars_would(tmp_path, layout):
    data = open_dataset(like_img2dataset(tmp_path / "parquet", [20, 1, 17], **LAYOUTS[layout]))
    tars = open_dataset(write_shards(tmp_path / "tars", [20, 1, 17]))
    options = {"fields": ("label", "image"), "image_transform": AUGMENT, "shuffle": Order(lanes=2, window=9)}
    assert global_batches(loaders(data, 3, 2, num_workers=2, **options)) == global_batches(
        loaders(tars, 6, 1, **options)
    )
    assert (data[21]["key"], data[21]["text"]) == (f"{tmp_path}/parquet/00002.parquet/000021", "caption 21")
    assert contents(data.where("txt LIKE '%1' AND stem > '000010'").select_keys(["000021", "000031"])) == [21, 31]
    copies = list(Path(os.environ["STREAMDATA_CACHE"]).rglob("*.shard"))
    assert len(copies) == (3 if layout in ("snappy", "zstd", "delta") else 0)


def test_compressed_images_reach_workers_under_fork_and_spawn(tmp_path, start_method):
    data = open_dataset(like_img2dataset(tmp_path, [5, 4]))
    options = {"fields": ("label", "image"), "image_transform": AUGMENT}
    in_a_process = global_batches(loaders(data, 3, 1, num_workers=1, worker_type="process", **options))
    assert in_a_process == global_batches(loaders(data, 3, 1, **options))


def test_an_image_that_occurs_twice_is_found_in_the_dictionary_page(tmp_path):
    images = [jpeg(1), jpeg(2), jpeg(1), b"", jpeg(3), jpeg(2)]
    data = open_dataset(write_parquet(tmp_path / "a.parquet", [{"image": image} for image in images], compression=None))
    [batch] = loader = Loader(data, 6, image_transform=ImageTransform(8), fields="image", shuffle=False)
    assert (batch[0].equal(batch[2]), batch[1].equal(batch[4]), batch[0].equal(batch[3])) == (True, True, False)
    assert [cause for _, cause in loader.bad_samples] == ["its image is empty"]


@pytest.fixture
def hub(tmp_path):
    datasets = pytest.importorskip("datasets")
    features = {
        "img": datasets.Image(),
        "fine": datasets.ClassLabel(names=["ant", "bee"]),
        "caption": datasets.Value("string"),
    }
    for name, numbers in {
        "train-00000-of-00002": range(5),
        "train-00001-of-00002": range(5, 9),
        "test-00000-of-00001": [9],
    }.items():
        rows = [{"img": {"bytes": jpeg(n), "path": None}, "fine": n % 2, "caption": f"caption {n}"} for n in numbers]
        (tmp_path / "hub/data").mkdir(parents=True, exist_ok=True)
        datasets.Dataset.from_list(rows, datasets.Features(features)).to_parquet(tmp_path / f"hub/data/{name}.parquet")
    return tmp_path / "hub"


@pytest.mark.fork
def test_a_hugging_face_dataset_has_its_splits_class_names_and_pixels(hub):
    import datasets

    with pytest.raises(DataError, match="several splits: test, train"):
        open_dataset(hub)
    data = open_dataset(hub, split="train")
    theirs = datasets.Dataset.from_parquet(sorted(map(str, hub.rglob("train-*"))), cache_dir=str(hub.parent / "theirs"))
    fields = ("image", "label", "text", Field("img", lambda image: image.mode))
    [(images, numbers, texts, _)] = Loader(data, 9, fields=fields, shuffle=False, num_workers=1, worker_type="process")
    assert [image.tobytes() for image in images] == [row["img"].tobytes() for row in theirs]
    assert (numbers.tolist(), texts) == (list(theirs["fine"]), list(theirs["caption"]))
    assert (data.classes, data.columns) == (["ant", "bee"], ["shard", "stem", "fine", "caption"])
    assert main(["check", str(hub)]) == main(["info", str(hub), "--split", "test"]) == 0


def test_remote_files_are_counted_by_their_footers_and_can_be_skipped(tmp_path):
    folder = like_img2dataset(tmp_path / "data", [300, 200])
    with Server(folder) as server:
        data = open_dataset(server.url + "/")
        assert len(data) == 500
        assert all(request.start for request in server.log if request.sent and ".parquet" in request.name)
        assert contents(data) == list(range(500))
        assert contents(open_dataset(server.url + "/", skip_shards={"00000.parquet": 300})) == list(range(300, 500))


def test_a_files_own_field_named_crop_comes_before_ours(tmp_path):
    data = open_dataset(write_parquet(tmp_path / "a.parquet", [{"image": jpeg(), "crop": "wheat"}]))
    assert list(Loader(data, 1, fields="crop")) == [["wheat"]]


def test_an_image_that_is_only_a_path_is_never_opened(tmp_path):
    rows = [
        {"image": {"bytes": data, "path": str(write(tmp_path / "a.jpg", jpeg()))}, "label": n}
        for n, data in enumerate([None, jpeg()])
    ]
    with pytest.warns(DataWarning, match=r"1 row\(s\) without the bytes of an image"):
        assert contents(open_dataset(write_parquet(tmp_path / "a.parquet", rows))) == [1]
    assert contents(open_dataset(tmp_path / "a.parquet", image=False)) == [0, 1]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: write(path, path.read_bytes()[:-99]), "00001.parquet is cut off"),
        (lambda path: write(path, "version https://git-lfs.github.com/spec/v1"), "Git LFS pointer"),
        (lambda path: write(path, b"PAR1" + bytes(999) + path.read_bytes()[1003:]), "00001.parquet cannot be read"),
        (lambda path: write_parquet(path, [{"url": "a"}]), "no column of images. Its columns are url"),
        (lambda path: path.unlink(), "00001.parquet is missing"),
    ],
)
def test_a_damaged_file_is_a_clear_error(tmp_path, damage, message):
    damage(like_img2dataset(tmp_path, [3, 3]) / "00001.parquet")
    with pytest.raises(DataError, match=message):
        contents(open_dataset(tmp_path))


def test_img2datasets_other_leftovers_are_told_apart(tmp_path):
    write_parquet(tmp_path / "00000.parquet", [{"key": "0", "url": "a"}]), write(tmp_path / "00000_stats.json", "{}")
    with pytest.raises(DataError, match=r"00000\.tar is missing"):
        open_dataset(tmp_path)
    write(tmp_path / "00000/0.jpg", jpeg())
    with pytest.raises(DataError, match="streamdata pack"):
        open_dataset(tmp_path)
