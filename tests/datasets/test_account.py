"""Every file and member is used, or counted under a reason; and what would spoil a run is refused."""

import gzip
import json
import re
import shutil
import subprocess
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamdata import DataError, DataWarning, Loader, open_dataset
from streamdata.cli.main import main
from streamdata.datasets.dataset import account_of, blend_of
from tests.datasets.test_dataset import contents
from tests.support.ranks import labels, loaders
from tests.support.server import Server
from tests.support.shards import encode, jpeg, picture, sample, samples, tar_bytes, write, write_shards, write_tar


def tars(folder, *names):
    """The shard at place n holds sample n."""
    for number, name in enumerate(names):
        write_tar(folder / name, sample(number))
    return folder


def left_of(data):
    return {left["what"]: left["count"] for left in account_of(data).facts()["left"]}


def advised_pattern(error):
    return re.search(r"by the pattern ([^\s]*[^\s,.])", str(error.value))[1]


def parquet_of_images(path, count=2):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"jpg": [jpeg(n) for n in range(count)], "label": range(count)}), path)


# Splits


@pytest.mark.parametrize(
    ("names", "held_out"),
    [
        (("train-0.tar", "val-0.tar"), "val"),
        (("train/0.tar", "val/0.tar"), "val"),
        (("TRAIN/0.tar", "Test/0.tar"), "test"),
        (("coco_train2017-0.tar", "coco_val2017-0.tar"), "val"),
        (("cocoTrain0.tar", "cocoValidation0.tar"), "validation"),
        (("a/train/shards/0.tar", "a/holdout/shards/0.tar"), "holdout"),
        (("train/test_set-0.tar", "val/test_set-0.tar"), "val"),
        (("00000.tar", "val/00000.tar"), "val"),
        (("shard-0.tar", "shard-eval-0.tar"), "eval"),
    ],
)
def test_several_splits_are_refused_until_one_or_all_are_chosen(tmp_path, names, held_out):
    for source in (tars(tmp_path, *names), f"{tmp_path}/**/*.tar"):
        with pytest.raises(DataError, match=r'(?s)several splits.*split="train".*split="all"'):
            open_dataset(source)
        chosen = [sorted(contents(open_dataset(source, split=split))) for split in ("train", held_out, "all")]
        assert chosen == [[0], [1], [0, 1]]
    assert left_of(open_dataset(tmp_path, split="train")) == {"shard(s) of other splits": 1}
    assert len(open_dataset([tmp_path / name for name in names])) == 2


def test_splits_that_a_pattern_names_one_by_one_are_read_together(tmp_path):
    tars(tmp_path, "train-0.tar", "val-0.tar", "test-0.tar")
    assert contents(open_dataset(f"{tmp_path}/{{train,val}}-*.tar")) == [0, 1]


@pytest.mark.parametrize(
    "names", [("contest.tar", "trains.tar"), ("train-0.tar", "extra-0.tar"), ("test/0.tar", "test/more/0.tar")]
)
def test_names_that_hold_nothing_out_are_one_set(tmp_path, names):
    assert len(open_dataset(tars(tmp_path, *names))) == 2


def test_a_split_that_a_side_file_does_not_list_is_noticed_too(tmp_path):
    tars(tmp_path, "0.tar", "val-0.tar")
    write(tmp_path / "_info.json", json.dumps({"splits": {"train": {"filenames": ["0.tar"]}}}))
    with pytest.raises(DataError, match="several splits: train, val"):
        open_dataset(tmp_path)


def test_a_state_of_all_splits_resumes_with_the_argument(tmp_path):
    write_shards(tmp_path, [6], name="train-{}.tar"), write_shards(tmp_path, [6], first=6, name="val-{}.tar")
    [whole], [first] = (loaders(open_dataset([tmp_path / "train-0.tar", tmp_path / "val-0.tar"]), 2, 1) for _ in "ab")
    before = labels([first], 2)
    [second] = loaders(open_dataset(tmp_path, split="all"), 2, 1)
    second.load_state_dict(first.state_dict())
    assert before + labels([second]) == labels([whole])


def energon(folder, **split_parts):
    names = [f"parts/data-{number}.tar" for number in range(3)]
    for name in names:
        write(tars(folder, *names) / f"{name}.idx", bytes(16))
    write(folder / ".nv-meta/split.yaml", json.dumps({"exclude": [], "split_parts": split_parts}))
    write(folder / ".nv-meta/dataset.yaml", "field_map: {image: jpg}")
    return folder


def test_energons_splits_are_read_from_its_hidden_folder(tmp_path):
    assert len(open_dataset(energon(tmp_path, train=["parts/data-{0..2}.tar"], val=[], test=[]))) == 3
    energon(tmp_path, train=["parts/data-{0..1}.tar"], val=["parts/data-2.tar"], test=[])
    with pytest.raises(DataError, match="several splits: train, val"):
        open_dataset(tmp_path)
    assert [contents(open_dataset(tmp_path, split=split)) for split in ("train", "val")] == [[0, 1], [2]]


# Shards that are missing


@pytest.mark.parametrize(("numbers", "gap"), [((0, 1, 3), 2), ((0, 1, 2), 3), ((1, 2, 4), 3), ((1, 2, 3), 0)])
def test_a_gap_that_the_names_give_away_is_refused_and_a_pattern_opens_the_part(tmp_path, numbers, gap):
    tars(tmp_path, *(f"part-{number:05d}-of-00004.tar" for number in numbers))
    with pytest.raises(DataError, match=f"part-0000{gap}-of-00004.tar is missing") as raised:
        open_dataset(tmp_path)
    assert len(open_dataset(advised_pattern(raised))) == 3
    assert len(open_dataset(tmp_path, skip_shards={f"part-0000{gap}-of-00004.tar": 5})) == 8


def test_a_gap_in_one_split_does_not_keep_another_from_opening(tmp_path):
    tars(tmp_path, "train-0-of-1.tar", "val-0-of-2.tar")
    assert len(open_dataset(tmp_path, split="train")) == 1


def test_a_gap_among_parquet_shards_is_refused(tmp_path):
    parquet_of_images(tmp_path / "data/train-00000-of-00003-0a1b2c3d4e.parquet")
    parquet_of_images(tmp_path / "data/train-00002-of-00003-5f6a7b8c9d.parquet")
    with pytest.raises(DataError, match=r"train-00001-of-00003\.parquet is missing") as raised:
        open_dataset(tmp_path)
    assert len(open_dataset(advised_pattern(raised))) == 4


@pytest.mark.parametrize("companion", [".parquet", ".json", ".tar.idx", ".tar.md5", "_embeddings.xyz"])
def test_a_companion_without_its_shard_shows_that_the_shard_is_missing(tmp_path, companion):
    for number in (8, 9, 10):
        write(tmp_path / f"{number}{companion}", "about")
    assert len(open_dataset(tars(tmp_path, "8.tar", "9.tar", "10.tar"))) == 3
    (tmp_path / "10.tar").unlink()
    with pytest.raises(DataError, match=rf"10\.tar is missing, though 10{companion} is there"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    "others",
    [
        ["2.tar.zst"],
        ["2.tar.part"],
        ["2.tar.crdownload"],
        ["2.zip"],
        ["2.unheard_of"],
        ["more/extra.tar.lz4"],
        ["more/a.tar.aa", "more/a.tar.ab"],
        ["more/0.tfrecord", "more/1.tfrecord"],
    ],
    ids=str,
)
def test_shards_in_a_form_that_is_not_read_are_refused(tmp_path, others):
    for name in others:
        write(tars(tmp_path, "0.tar", "1.tar") / name, bytes(9000))
    with pytest.raises(DataError, match=f"seem to be shards, but cannot be read, such as {others[0]}") as raised:
        open_dataset(tmp_path)
    assert len(open_dataset(advised_pattern(raised))) == 2


@pytest.mark.parametrize("name", ["parquet/00000", "tars/00002", "extra"])
@pytest.mark.parametrize("has_stats", [False, True])
def test_parquet_shards_beside_tars_are_refused_for_what_they_are(tmp_path, name, has_stats):
    for number in range(2):
        write(tars(tmp_path, "tars/00000.tar", "tars/00001.tar") / f"tars/{number:05d}_stats.json", '{"successes": 1}')
        pq.write_table(pa.table({"key": [f"{number:06d}"]}), tmp_path / f"tars/{number:05d}.parquet")
    parquet_of_images(tmp_path / f"{name}.parquet")
    if has_stats:
        write(tmp_path / f"{name}_stats.json", '{"successes": 2}')
    with pytest.raises(DataError, match=rf"Parquet file\(s\) of images beside its tars, such as {name}\.parquet"):
        open_dataset(tmp_path)


def test_a_link_to_nothing_is_refused_if_its_fellows_are_folders_of_shards(tmp_path):
    (tars(tmp_path, "part1/0.tar") / "latest").symlink_to("nowhere")
    with pytest.warns(DataWarning, match=r"1 link\(s\) to nothing, such as latest"):
        assert len(open_dataset(tmp_path)) == 1
    (tmp_path / "part2").symlink_to("unmounted")
    for source in (tmp_path, f"{tmp_path}/part*/*.tar"):
        with pytest.raises(DataError, match="folder of shards that is gone, such as part2"):
            open_dataset(source)
    assert len(open_dataset(tmp_path / "part1")) == 1


def test_a_few_loose_images_get_a_warning_and_many_are_refused(tmp_path):
    write(write_shards(tmp_path, [30]) / "images/0.jpg", jpeg())
    with pytest.warns(DataWarning, match=r"1 image\(s\) outside its shards"):
        open_dataset(tmp_path)
    for number in range(20):
        write(tmp_path / f"images/{number}.jpg", jpeg())
    with pytest.raises(DataError, match=r"(?s)20 image\(s\) outside.*streamdata pack"):
        open_dataset(tmp_path)


def test_one_ending_of_several_is_enough_but_not_one_folder_of_several(tmp_path):
    tars(tmp_path, "a/0.tar", "a/1.tar")
    assert len(open_dataset(f"{tmp_path}/a/*.{{tar,tgz}}")) == 2
    for pattern in ("{a,b}/*.tar", "a/*.{tgz,txz}"):
        with pytest.raises(DataError, match="Nothing matches"):
            open_dataset(f"{tmp_path}/{pattern}")


# Shards that come twice


def again_as(name, change=lambda data: data):
    return lambda folder: write(folder / name, change((folder / "v2/0.tar").read_bytes()))


@pytest.mark.parametrize(
    "repeat",
    [
        again_as("v2/0.tar.gz", gzip.compress),
        again_as("v2/0.tgz", gzip.compress),
        again_as("v2/0 (1).tar"),
        again_as("v2/0 - Copy.tar"),
        again_as("v2/0.old.tar"),
        lambda folder: (folder / "latest").symlink_to("v2"),
    ],
)
def test_a_shard_that_is_there_twice_is_refused(tmp_path, repeat):
    repeat(tars(tmp_path, "v2/0.tar", "v2/1.tar"))
    for source in (tmp_path, f"{tmp_path}/*/*"):
        with pytest.raises(DataError, match="repeat the samples of another"):
            open_dataset(source)
    assert len(open_dataset(f"{tmp_path}/v2/{{0..1}}.tar")) == 2


def test_two_shardings_of_one_set_are_refused(tmp_path):
    tars(tmp_path, *(f"part-{number:05d}-of-{total:05d}.tar" for total in (2, 3) for number in range(total)))
    with pytest.raises(DataError, match="repeat the samples of another"):
        open_dataset(tmp_path)
    assert len(open_dataset(f"{tmp_path}/*-of-00003.tar")) == 3


@pytest.mark.parametrize(
    "names",
    [
        ("0.tar", "0_1.tar"),
        ("a/0.tar", "b/0.tar"),
        ("a-0-of-1.tar", "b-0-of-2.tar", "b-1-of-2.tar"),
        ("0.tar", "1.TAR"),
    ],
    ids=str,
)
def test_shards_that_only_resemble_each_other_are_all_read(tmp_path, names):
    assert sorted(contents(open_dataset(tars(tmp_path, *names)))) == list(range(len(names)))


# What is harmless, and what is unknown

HARMLESS = [
    "README.md",
    "LICENSE",
    "_SUCCESS",
    ".DS_Store",
    ".gitattributes",
    "MD5SUMS",
    "dataset_info.json",
    "download.log",
    "captions.csv",
    "00000.tar.md5",
    ".cache/huggingface/download/00000.tar.metadata",
    "slurm-1.out",
    "slurm-2.out",
    "best.subset",
    "metadata/0a1b.parquet",
    "embeddings/0.npy",
    "embeddings/1.npy",
    "set.ffcv",
]
UNKNOWN = ["annotations.zip", "notes.docx", "core"]


@given(st.sets(st.sampled_from(HARMLESS)), st.sets(st.sampled_from(UNKNOWN)))
def test_every_file_is_counted_once_and_only_unknown_ones_get_the_one_warning(tmp_path_factory, harmless, unknown):
    folder = write_shards(tmp_path_factory.mktemp("data"), [2, 1])
    for name in harmless | unknown:
        write(folder / name, "something")
    if unknown:
        with pytest.warns(DataWarning, match=rf"{len(unknown)} file\(s\) of an unknown kind") as caught:
            data = open_dataset(folder)
        assert len(caught) == 1
    else:
        data = open_dataset(folder)
    visible = [name for name in harmless | unknown if not name.startswith(".")]
    assert account_of(data).facts()["used"] == {"shards": 2, "samples": 3}
    assert sum(left_of(data).values()) == len(visible)


def test_a_readme_may_have_a_few_pictures(tmp_path):
    write(write_shards(tmp_path, [2]) / "README.md", "![](assets/teaser.png)")
    write(tmp_path / "assets/teaser.png", jpeg())
    assert len(open_dataset(tmp_path)) == 2


def test_the_account_takes_no_request_of_its_own(tmp_path):
    def requests():
        with Server(tmp_path) as server:
            assert len(open_dataset(f"{server.url}/data/")) == 3
            return sorted(request.name for request in server.log)

    folder = write_shards(tmp_path / "data", [2, 1])
    assert main(["index", str(folder), "--store", "--workers", "1"]) == 0
    bare = requests()
    for name in ("README.md", "00000.parquet", "00001.parquet", "scores.parquet", "a.csv"):
        write(folder / name, "something")
    assert requests() == bare


@pytest.mark.filterwarnings("ignore::streamdata.DataWarning")
@pytest.mark.parametrize("command", ["info", "check"])
def test_the_commands_show_the_account(tmp_path, capsys, command):
    write_tar(tmp_path / "0.tar", [*samples(range(3)), ("README.txt", "")])
    write(tmp_path / "notes.docx", "")
    assert main([command, str(tmp_path)]) == 0
    shown = capsys.readouterr().out
    assert "used: 1 shard, 3 samples" in shown and "left: 1 file(s) of an unknown kind, such as notes.docx" in shown
    assert re.search(r"left: 1 group\(s\) of files with no image.*README\.txt", shown)
    assert main([command, str(tmp_path), "--json"]) == 0
    assert [left["count"] for left in json.loads(capsys.readouterr().out)["account"]["left"]] == [1, 1]


def test_check_finds_fault_with_what_opening_refuses(tmp_path, capsys):
    write(tars(tmp_path, "0.tar") / "1.tar.zst", "")
    assert main(["check", str(tmp_path)]) == 1
    assert "too much is left: file(s) that seem to be shards" in capsys.readouterr().out


# Members


def cut_after(members):
    """A tar without its closing blocks."""
    data = tar_bytes(members, tarfile.USTAR_FORMAT).rstrip(b"\0")
    return data + bytes(-len(data) % 512)


BY_KIND = sorted(samples(range(4)), key=lambda member: member[0][-3:] != "jpg")


@pytest.mark.parametrize("members", [samples(range(4))[:-1], samples(range(4))[:-2], BY_KIND[:6], BY_KIND[:-1]])
def test_a_tar_that_is_cut_within_a_sample_is_refused(read, tmp_path, members):
    write(tmp_path / "0.tar", cut_after(members))
    with pytest.raises(DataError, match=r"0\.tar is cut off.*its last sample lacks 000003\."):
        read(tmp_path)


def test_a_cut_before_the_image_of_a_sample_is_refused(tmp_path):
    write(tmp_path / "0.tar", cut_after(sorted(samples(range(4)))[:-2]))
    with pytest.raises(DataError, match=r"its last sample lacks 000003\.jpg"):
        open_dataset(tmp_path)


def test_a_tar_without_closing_blocks_may_have_optional_members(tmp_path):
    members = [member for n in range(4) for member in [*sample(n), *[(f"{n:06d}.json", "{}")] * (n % 2 == 0)]]
    write(tmp_path / "0.tar", cut_after(members))
    with pytest.warns(DataWarning, match="no end-of-archive blocks"):
        assert len(open_dataset(tmp_path)) == 4


@pytest.mark.parametrize("name", ["000001.txt", "000001.jpg", "000001.cls"])
@pytest.mark.parametrize("has_count", [False, True])
def test_a_member_that_tar_appended_as_a_correction_is_refused(read, tmp_path, name, has_count):
    path = write_tar(tmp_path / "data/0.tar", samples(range(3)))
    write(tmp_path / name, "corrected")
    subprocess.run(["tar", "-rf", path, "-C", tmp_path, name], check=True)
    if has_count:
        write(tmp_path / "data/sizes.json", '{"0.tar": 3}')
    with pytest.raises(DataError, match=rf"(?s)has {name} twice.*tar -r.*pack it again"):
        read(path)


def test_a_caption_may_be_named_after_the_whole_image(read, tmp_path):
    members = [("a.jpg", jpeg()), ("a.jpg.txt", "one"), ("b.PNG", jpeg()), ("b.PNG.json", '{"caption": "two"}')]
    assert [text for _, text, _ in read(write_tar(tmp_path / "0.tar", members))] == ["one", "two"]


def test_captioned_images_that_would_make_one_sample_are_refused(tmp_path):
    members = [(f"img.v{n}.jpg{caption}", jpeg()) for n in (1, 2) for caption in ("", ".txt")]
    with pytest.raises(DataError, match=r"one sample of img\.v1\.jpg and img\.v2\.jpg"):
        open_dataset(write_tar(tmp_path / "0.tar", members))


@pytest.mark.parametrize(
    "kinds",
    [("depth", "image"), ("left", "rgb"), ("mask", "frame"), ("conditioning_image", "image"), ("seg", "normal", "x")],
    ids=str,
)
def test_the_picture_goes_before_a_map_that_describes_it(tmp_path, kinds):
    members = [(f"0.{kind}.png", encode(picture(0, 10 + place, 10), "PNG")) for place, kind in enumerate(kinds)]
    assert open_dataset(write_tar(tmp_path / "0.tar", members))[0]["image"].width == 9 + len(kinds)


@pytest.mark.parametrize("digits", [20, 30])
def test_a_pax_size_may_be_padded_with_zeros(tmp_path, digits):
    info = tarfile.TarInfo("a.jpg")
    info.pax_headers = {"size": f"{len(jpeg()):0{digits}}"}
    path = write_tar(tmp_path / "0.tar", [(info, jpeg()), ("a.txt", "caption")])
    assert b"size=00000" in path.read_bytes() and open_dataset(path)[0]["text"] == "caption"


@pytest.mark.filterwarnings("ignore::streamdata.DataWarning")
@pytest.mark.parametrize(
    ("kinds", "good", "lost", "is_refused"),
    [
        ((".heic", ".txt"), 20, 20, True),
        ((".heic", ".txt"), 5, 5, True),
        ((".unheard_of", ".txt"), 100, 20, True),
        ((".txt",), 100, 30, True),
        ((".heic", ".txt"), 500, 20, False),
        ((".heic", ".txt"), 50, 10, False),
        ((".txt",), 2, 2, False),
    ],
)
@pytest.mark.parametrize("is_indexed", [False, True])
def test_samples_without_a_readable_image_count_against_the_limit(tmp_path, kinds, good, lost, is_refused, is_indexed):
    write_tar(
        tmp_path / "0.tar", [*samples(range(good)), *((f"x{n}{kind}", "") for n in range(lost) for kind in kinds)]
    )
    assert not is_indexed or main(["index", str(tmp_path), "--store", "--workers", "1"]) == 0
    data = open_dataset(tmp_path)
    if is_refused:
        with pytest.raises(DataError, match=r"(?s)have no image that can be read.*max_bad_fraction"):
            list(Loader(data, 2, fields="label", num_workers=0))
    assert len(labels(loaders(data, 1, 1, **{"max_bad_fraction": 0.6} if is_refused else {}))) == good


# Subsets


def with_scores(folder):
    for shard in range(3):
        table = pa.table({"key": [f"{n:06d}" for n in range(30 * shard, 30 * shard + 30)], "score": [1.0] * 30})
        pq.write_table(table, write_shards(folder, [30] * 3) / f"{shard:05d}.parquet")
    return folder


def test_a_tar_without_the_parquet_file_of_its_fellows_is_refused_by_a_filter_or_join(tmp_path):
    (with_scores(tmp_path / "data") / "00001.parquet").unlink()
    data = open_dataset(tmp_path / "data")
    table = write(tmp_path / "names.csv", "score,name\n1.0,one\n")
    for query in [lambda: data.where("score > 0")] * 2 + [lambda: data.join(table, on="score", missing="drop")]:
        with pytest.raises(DataError, match=r"00001\.parquet is missing"):
            query()
    assert len(open_dataset(tmp_path / "data", skip_shards=["00001.tar"]).where("score > 0")) == 60


@pytest.mark.filterwarnings("ignore::streamdata.DataWarning")
def test_a_parquet_file_that_is_denied_is_refused_too(tmp_path):
    with Server(with_scores(tmp_path / "data")) as server:
        server.fault = lambda method, name: "403" if name == "00001.parquet" else None
        with pytest.raises(DataError, match=r"00001\.parquet is missing, or access to it is denied"):
            open_dataset(f"{server.url}/{{00000..00002}}.tar").where("score > 0")


def test_the_parquet_file_of_another_tar_is_refused(tmp_path):
    shutil.copy(with_scores(tmp_path) / "00000.parquet", tmp_path / "00001.parquet")
    with pytest.raises(DataError, match=r"00001\.parquet has no row for 30 of its tar's 30 samples"):
        open_dataset(tmp_path).where("score > 0")


def test_a_key_that_fits_samples_of_several_shards_is_refused(tmp_path):
    for name in ("a/0.tar", "a/1.tar", "b/0.tar"):
        write_tar(tmp_path / name, samples(range(3)))
    data = open_dataset(tmp_path)
    for key in ("000001", "0.tar/000001"):
        with pytest.raises(DataError, match=r"(?s)fits a sample of.*whole keys"):
            data.select_keys([key])
    assert len(data.select_keys(["1.tar/000001", "a/0.tar/000002"])) == 2
    assert len(data[:3].select_keys(["000001"])) == 1
    assert len((data[:3] + data[:3]).select_keys(["000001"])) == 2
    assert len(data.select_keys(["000001"], column="stem")) == 3


@pytest.mark.filterwarnings("ignore::streamdata.DataWarning")
@pytest.mark.parametrize("take", [lambda data: data[:10], lambda data: data.select([30])])
def test_indices_past_a_lost_shard_of_unknown_count_are_refused(shards, take):
    (shards / "00001.tar").unlink()
    with pytest.raises(DataError, match=r"(?s)Nothing says how many samples.*skip_shards=\{"):
        take(open_dataset(shards, skip_shards=["00001.tar"]))
    assert blend_of(take(open_dataset(shards, skip_shards={"00001.tar": 1}))).sources[0].stored_samples == 62
