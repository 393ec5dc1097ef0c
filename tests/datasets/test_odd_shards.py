"""Names with dots, hidden folders, gaps and splits; and states from before those were read as they are now."""

import gzip
import json
import os

import pytest

from streamdata import DataError, DataWarning, Loader, mix, open_dataset
from streamdata.cli.main import main
from streamdata.datasets.dataset import blend_of
from streamdata.shards.recovery import as_in_version_1
from streamdata.shards.table import PREFIX
from tests.datasets.test_dataset import contents
from tests.support.shards import jpeg, sample, samples, tar_bytes, write, write_shards, write_tar


def stems(data):
    return data.column("stem").to_pylist()


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (
            "img.v1.jpg|img.v2.jpg|2021.03.04 12.00.01.jpg|2021.03.04 12.00.02.jpg",
            "img.v1|img.v2|2021.03.04 12.00.01|2021.03.04 12.00.02",
        ),
        ("cat.0.jpg|cat.1.jpg|dog.0.jpg|dog.1.jpg", "cat.0|cat.1|dog.0|dog.1"),
        ("1.5.jpg|1.5.txt|1.6.jpg|1.7.jpg", "1.5|1.6|1.7"),
        ("a.left.png|a.right.png|b.left.png|b.right.png", "a|b"),
        ("7.left.png|7.right.png", "7"),
        ("a.0.jpg|a.1.jpg|a.json", "a"),
        ("0.jpg|0.txt|0.mask.png|0.mask.json", "0"),
        ("0.jpg|0.json|0.mask.png|0.mask.json", "0"),
        ("a.jpg|a.txt|a.v2.jpg|a.v2.txt|b.jpg|b.json|b.v2.jpg|b.v2.json", "a|a.v2|b|b.v2"),
        ("a.v1.jpg|a.v1.txt.gz|a.v2.jpg|a.v2.txt.gz", "a.v1|a.v2"),
        ("pics/a.jpg|pics/.ipynb_checkpoints/a-checkpoint.jpg|pics/.ipynb_checkpoints/a-checkpoint.txt", "pics/a"),
        (".cache/v1.2/a.jpg|.cache/v1.2/.thumbs/a.jpg|.cache/v1.2/b.jpg", ".cache/v1.2/a|.cache/v1.2/b"),
    ],
)
def test_members_make_the_samples_that_their_writer_meant(tmp_path, names, expected):
    path = write_tar(tmp_path / "0.tar", [(name, jpeg()) for name in names.split("|")])
    assert stems(open_dataset(path)) == expected.split("|")


def test_a_compressed_caption_is_read(read, tmp_path):
    path = write_tar(tmp_path / "0.tar", [("a.jpg", jpeg()), ("a.txt.gz", gzip.compress("é".encode()))])
    assert read(path)[0][1] == "é"


def with_masks(folder):
    masks = [(f"{number:06d}.mask.{kind}", jpeg()) for number in (1, 4) for kind in ("png", "json")]
    write_tar(folder / "0.tar", [*samples(range(6)), *masks])
    write_tar(folder / "1.tar", samples(range(6, 12)))
    return folder


def store_index_of_version_1(folder):
    """Writes the `streamdata.index` that streamdata 0.1 made of the shards, whose groups must all have an image."""
    directory = {}
    tables = b""
    for shard in blend_of(open_dataset(folder)).shards:
        table = as_in_version_1(shard).index.table()
        _, _, length = PREFIX.unpack_from(table.data)
        today = json.loads(bytes(table.data[PREFIX.size : PREFIX.size + length]))
        kept = {name: today[name] for name in ("stamp", "members", "stem_bytes", "shapes", "terminated", "plain")}
        summary = json.dumps({**kept, "samples": table.samples, "strays": 0}).encode()
        data = PREFIX.pack(b"sd-table", 1, len(summary)) + summary + table.data[PREFIX.size + length :]
        directory[shard.file.name] = [table.samples, table.stamp.size, True, len(data)]
        tables += data
    text = json.dumps(directory).encode()
    path = folder / "streamdata.index"
    path.write_bytes(PREFIX.pack(b"sd-index", 1, len(text)) + text + tables)
    return path


def rest_of(loader):
    return [key.rpartition("/")[2] for keys in loader for key in keys]


@pytest.mark.parametrize("is_indexed", [False, True])
@pytest.mark.parametrize(
    "derive",
    [
        lambda data: data,
        lambda data: data.select([9, 7, 6, 1, 0, 3]),
        lambda data: data.select_keys(f"{n:06d}" for n in range(3, 11)),
    ],
    ids=["whole", "indices", "keys"],
)
def test_a_state_from_the_first_grouping_resumes_to_the_same_samples(tmp_path, derive, is_indexed):
    def loader():
        return Loader(derive(open_dataset(folder)), 2, fields="key", num_workers=0)

    folder = with_masks(tmp_path)
    old_index = store_index_of_version_1(folder)
    expected = rest_of(loader())
    first = loader()
    assert len(open_dataset(folder)) == 14
    next(first.stream())
    state = first.state_dict()
    old_index.unlink()
    assert not is_indexed or main(["index", "--store", str(folder)]) == 0
    second = loader()
    second.load_state_dict(state)
    assert next(second.stream())[0].endswith(expected[2])
    third = loader()  # The states that follow it go on likewise.
    third.load_state_dict(second.state_dict())
    assert (rest_of(third), len(open_dataset(folder))) == (expected[4:], 12)


@pytest.mark.parametrize(
    "derive",
    [lambda data: data[:-1], lambda data: mix([data], length=2 * len(data))],
    ids=["slice", "mix"],
)
def test_a_state_that_depends_on_the_length_under_the_first_grouping_resumes_with_the_old_index(tmp_path, derive):
    def loader():
        return Loader(derive(open_dataset(tmp_path)), 2, fields="key", num_workers=0)

    old_index = store_index_of_version_1(with_masks(tmp_path))
    expected = rest_of(loader())
    first = loader()
    next(first.stream())
    state = first.state_dict()
    old_index.unlink()
    with pytest.raises(DataError, match=r"run `streamdata index --store` on the shards with that release"):
        loader().load_state_dict(state)

    store_index_of_version_1(tmp_path)
    resumed = loader()
    resumed.load_state_dict(state)
    assert rest_of(resumed) == expected[2:]


def test_a_shard_that_is_replaced_by_one_with_other_names_is_an_error(tmp_path):
    data = open_dataset(write_tar(tmp_path / "0.tar", [("a.jpg", jpeg()), ("a.txt", "first")]))
    write_tar(tmp_path / "0.tar", [("b.jpg", jpeg()), ("b.txt", "other")])
    with pytest.raises(DataError, match="is not where it was"):
        list(Loader(data, 1))


def test_nodes_whose_copies_have_other_times_each_keep_their_index(shards, monkeypatch):
    for time in (1, 2):
        os.utime(shards / "00000.tar", (time, time)), open_dataset(shards)
    monkeypatch.setattr("streamdata.shards.tar.scan", None)
    os.utime(shards / "00000.tar", (1, 1))
    assert len(open_dataset(shards)) == 62


@pytest.mark.parametrize(("numbers", "gap"), [((0, 1, 3), 2), ((0, 1, 2), 3), ((1, 2, 4), 3)])
def test_a_gap_that_the_names_give_away_gets_a_warning(tmp_path, numbers, gap):
    for number in numbers:
        write_tar(tmp_path / f"part-{number:05d}-of-00004.tar", sample(number))
    for source in (tmp_path, f"{tmp_path}/*.tar"):
        with pytest.warns(DataWarning, match=f"lacks 1 of them: part-0000{gap}-of-00004"):
            assert len(open_dataset(source)) == 3
    write_tar(tmp_path / f"part-{gap:05d}-of-00004.tar", sample(gap))
    assert (len(open_dataset(tmp_path)), len(open_dataset(f"{tmp_path}/part-00001*"))) == (4, 1)


@pytest.mark.parametrize(
    ("names", "split"),
    [
        (("train-0.tar", "test-0.tar"), "test"),
        (("train/0.tar", "val/0.tar"), "val"),
        (("coco_train2017-0.tar", "coco_val2017-0.tar"), "val"),
    ],
)
def test_splits_that_only_the_names_show_get_a_warning_and_can_be_chosen(tmp_path, names, split):
    for number, name in enumerate(names):
        write_tar(tmp_path / name, sample(number))
    with pytest.warns(DataWarning, match="several splits: (test, train|train, val)"):
        assert len(open_dataset(tmp_path)) == 2
    assert (contents(open_dataset(tmp_path, split="train")), contents(open_dataset(tmp_path, split=split))) == (
        [0],
        [1],
    )


def test_a_word_that_merely_holds_a_splits_name_is_none(tmp_path):
    assert len(open_dataset(write_shards(write_shards(tmp_path, [1], name="contest.tar"), [1], name="trains.tar"))) == 2


def test_a_tar_of_tars_is_told_what_it_holds(tmp_path, capsys):
    path = write_tar(tmp_path / "imagenet.tar", [(f"n0{number}.tar", tar_bytes(sample(number))) for number in range(3)])
    assert main(["check", str(path)]) == 1 and "holds 3 archives" in capsys.readouterr().out
    with pytest.warns(DataWarning, match="holds 3 archives"):
        assert len(open_dataset(path)) == 0


def test_images_that_cannot_be_decoded_are_named_by_their_format(tmp_path):
    path = write_tar(tmp_path / "0.tar", [*sample(0), ("a.HEIC", ""), ("a.txt", ""), ("b.heic", ""), ("c.jxl", "")])
    with pytest.warns(DataWarning, match=r"3 group.* such as .*a\.HEIC.* 2 HEIC and 1 JPEG XL image"):
        assert len(open_dataset(path)) == 1


def test_timms_alt_label_is_the_label_of_its_split(tmp_path):
    splits = {"train": {"filenames": ["0.tar"]}, "real": {"filenames": ["1.tar"], "alt_label": "real_label"}}
    for number in range(2):
        write_tar(tmp_path / f"{number}.tar", [*sample(number), (f"{number:06d}.json", '{"real_label": 7}')])
    write(tmp_path / "_info.json", json.dumps({"splits": splits}))
    assert [contents(open_dataset(tmp_path, split=split)) for split in splits] == [[0], [7]]
    assert contents(open_dataset(tmp_path, split="real", label=".cls")) == [1]
