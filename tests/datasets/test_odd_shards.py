"""Names with dots and hidden folders; and states from before those were read as they are now."""

import gzip
import json
import shutil
from dataclasses import replace

import pytest

from streamdata import DataError, DataWarning, Loader, mix, open_dataset
from streamdata.cli.main import main
from streamdata.datasets.blend import Blend
from streamdata.datasets.dataset import blend_of, with_blend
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


def as_version_1_opened(folder):
    data = open_dataset(folder)
    [source] = blend_of(data).sources
    bound = [replace(one, shard=as_in_version_1(one.shard)) for one in source.bound]
    return with_blend(data, Blend([source.with_shards(bound)]))


@pytest.mark.parametrize("index", ["none", "old", "new"])
@pytest.mark.parametrize(
    "derive",
    [
        lambda data: data,
        lambda data: data.select([9, 7, 6, 1, 0, 3]),
        lambda data: data.select_keys(f"{n:06d}" for n in range(3, 11)),
        lambda data: data[:-1],
        lambda data: data[len(data) // 2 :],
        lambda data: data[-9:-2],
        lambda data: mix([data], length=28),
    ],
    ids=["whole", "indices", "keys", "all but the last", "second half", "from the end", "mix"],
)
def test_a_state_from_the_first_grouping_resumes_to_the_same_samples(tmp_path, derive, index):
    def loader(opening=open_dataset):
        return Loader(derive(opening(folder)), 2, fields="key", num_workers=0)

    folder = with_masks(tmp_path)
    expected = rest_of(loader(as_version_1_opened))
    first = loader(as_version_1_opened)
    assert len(as_version_1_opened(folder)) == 14
    next(first.stream())
    if index == "old":
        store_index_of_version_1(folder)
    assert index != "new" or main(["index", "--store", str(folder)]) == 0
    second = loader()
    second.load_state_dict(first.state_dict())
    assert next(second.stream())[0].endswith(expected[2])
    third = loader()  # The states that follow it go on likewise.
    third.load_state_dict(second.state_dict())
    assert (rest_of(third), len(open_dataset(folder))) == (expected[4:], 12)


def test_a_mix_whose_length_came_from_the_first_grouping_is_told_to_write_it_out(tmp_path):
    then, now = as_version_1_opened(with_masks(tmp_path)), open_dataset(tmp_path)
    state = Loader(mix([then], length=2 * len(then)), 2).state_dict()
    with pytest.raises(DataError, match=r"(?s)28 samples in an epoch there.*write out any length"):
        Loader(mix([now], length=2 * len(now)), 2).load_state_dict(state)


def cats(folder, name="0.tar"):
    return write_tar(folder / name, [(f"cat.{number}.png", jpeg()) for number in range(4)])


def test_an_old_index_does_not_bring_its_grouping_to_a_new_run(tmp_path):
    store_index_of_version_1(cats(tmp_path).parent)
    assert stems(open_dataset(tmp_path)) == ["cat.0", "cat.1", "cat.2", "cat.3"]


def test_an_old_index_of_plain_names_still_spares_the_scan(shards, monkeypatch, tmp_path):
    store_index_of_version_1(shards)
    monkeypatch.setenv("STREAMDATA_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr("streamdata.shards.tar.scan", None)
    assert contents(open_dataset(shards)) == list(range(62))


def test_one_odd_shard_among_many_under_an_old_index_is_refused_when_it_is_used(tmp_path):
    store_index_of_version_1(cats(write_shards(tmp_path, [1] * 40), "00001.tar").parent)
    with pytest.raises(DataError, match=r"(?s)00001\.tar holds other samples than.*streamdata index --store"):
        list(Loader(open_dataset(tmp_path), 4, fields="key", num_workers=0))


def test_a_shard_that_is_replaced_by_one_with_other_names_is_an_error(tmp_path):
    data = open_dataset(write_tar(tmp_path / "0.tar", [("a.jpg", jpeg()), ("a.txt", "first")]))
    write_tar(tmp_path / "0.tar", [("b.jpg", jpeg()), ("b.txt", "other")])
    with pytest.raises(DataError, match="is not where it was"):
        list(Loader(data, 1))


def test_nodes_whose_copies_have_other_times_each_keep_their_index(shards, monkeypatch):
    copies = [shutil.copytree(shards, shards.with_name(node), copy_function=shutil.copy) for node in "ab"]
    mounted = shards.with_name("mounted")

    def open_on_node(copy):
        mounted.unlink(missing_ok=True)
        mounted.symlink_to(copy)
        return open_dataset(mounted)

    for copy in copies:
        open_on_node(copy)
    monkeypatch.setattr("streamdata.shards.tar.scan", None)
    assert len(open_on_node(copies[0])) == 62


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


def test_a_sample_whose_alt_label_is_negative_is_left_out_as_by_timm(tmp_path):
    members = []
    for number, label in enumerate([7, -1, 0]):
        members += [*sample(number), (f"{number:06d}.json", json.dumps({"real": label}))]
    write_tar(tmp_path / "0.tar", members)
    write(tmp_path / "_info.json", json.dumps({"splits": {"real": {"filenames": ["0.tar"], "alt_label": "real"}}}))
    assert contents(open_dataset(tmp_path)) == [7, 0]
    assert contents(open_dataset(tmp_path, label=".json:real")) == [7, -1, 0]
