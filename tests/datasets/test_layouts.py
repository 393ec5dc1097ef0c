"""What the writers of shards leave beside them."""

import gzip
import json

import pytest

from streamdata import DataError, DataWarning, open_dataset
from streamdata.shards import tar
from tests.support.shards import encode, picture, write, write_shards, write_tar


def img2dataset(folder):
    for number, count in enumerate([3, 2]):
        write(folder / f"{number:05d}_stats.json", json.dumps({"count": 10, "successes": count}))
        write(folder / f"{number:05d}.parquet", "PAR1")
    return write_shards(folder, [3, 2])


def open_clip(folder):
    write(folder / "sizes.json", "\ufeff" + json.dumps({"00000.tar": 3, "00001.tar": "2"}))
    return write_shards(folder, [3, 2])


def composer(folder):
    write(folder / "meta.json", json.dumps({"n_shards": 1, "samples_per_shard": 3, "n_leftover": 2}))
    return write_shards(folder, [3, 2])


def timm(folder, **splits):
    splits = {"train": {"filenames": ["00000.tar", "00001.tar"], "shard_lengths": [3, 2]}, **splits}
    write(folder / "_info.json", json.dumps({"splits": splits}))
    return write_shards(folder, [3, 2])


def clip_benchmark(folder):
    for split, count in (("test", 2), ("train", 1)):
        write(folder / split / "nshards.txt", f"{count}\n")
        for shard in range(count):
            write_tar(folder / split / f"{shard}.tar", [("s.webp", encode(picture(0), "WEBP")), ("s.cls", str(shard))])
    write(folder / "classnames.txt", "\ufeffcat\r\ngreat dane\r\n\r\n")
    write(folder / "zeroshot_classification_templates.txt", "a photo of a {c}.\n")
    return folder


WRITERS = [img2dataset, open_clip, composer, timm]


@pytest.mark.parametrize("layout", WRITERS)
def test_counts_come_from_side_files_without_a_scan(read, tmp_path, monkeypatch, layout):
    with monkeypatch.context() as patch:
        patch.setattr(tar, "scan", None)
        assert len(open_dataset(layout(tmp_path))) == len(open_dataset(f"{tmp_path}/{{00000..00001}}.tar")) == 5
    assert [text for _, text, _ in read(tmp_path)] == [f"caption {number}" for number in range(5)]


@pytest.mark.parametrize("layout", WRITERS)
def test_a_wrong_count_is_an_error_every_time(read, tmp_path, layout):
    write_shards(layout(tmp_path), [3, 4])
    for _ in range(2):
        with pytest.raises(DataError, match=r"(?s)00001\.tar holds 4 samples, but .*json says 2.*streamdata index"):
            read(tmp_path)


@pytest.mark.parametrize("layout", WRITERS)
def test_a_shard_that_a_side_file_lists_must_be_there(read, tmp_path, layout):
    (layout(tmp_path) / "00001.tar").unlink()
    with pytest.raises(DataError, match=r"00001\.tar is missing, though .*json lists it"):
        read(tmp_path)
    assert len(read(f"{tmp_path}/*.tar")) == 3
    assert len(open_dataset(tmp_path, skip_shards=["00001.tar"])) == 5


def test_shards_may_have_been_compressed_since_their_side_files_were_written(tmp_path):
    for shard in list(img2dataset(tmp_path).glob("*.tar")):
        write(f"{shard}.gz", gzip.compress(shard.read_bytes())), shard.unlink()
    assert len(open_dataset(tmp_path)) == 5


def test_several_splits_need_a_choice(read, tmp_path):
    timm(tmp_path, validation={"filenames": ["val-0.tar"], "shard_lengths": [4]})
    write_shards(tmp_path, [4], name="val-{}.tar")
    with pytest.raises(DataError, match="several splits: train, validation"):
        read(tmp_path)
    with pytest.raises(DataError, match="Did you mean validation"):
        read(tmp_path, split="valdation")
    assert [len(read(tmp_path, split=split)) for split in ("train", "validation")] == [5, 4]
    assert len(read(f"{tmp_path}/val-*.tar")) == 4


def test_clip_benchmark_gives_classes_and_templates(tmp_path):
    with pytest.raises(DataError, match="several splits: test, train"):
        open_dataset(clip_benchmark(tmp_path))
    for data in (open_dataset(tmp_path, split="test"), open_dataset(tmp_path / "test").select([0, 1])):
        assert (data.classes, data.templates) == (["cat", "great dane"], ["a photo of a {c}."])
        assert [sample["label"] for sample in data] == [0, 1]
    (tmp_path / "test/1.tar").unlink()
    with pytest.raises(DataError, match=r"1\.tar is missing, though test/nshards\.txt"):
        open_dataset(tmp_path, split="test")


def test_open_clips_double_colon_joins_patterns(read, tmp_path):
    write_shards(tmp_path / "a", [1, 1], name="{:04d}.tar"), write_shards(tmp_path / "b", [3], name="{:02d}.tar")
    assert len(read(f"{tmp_path}/a/{{0000..0001}}.tar::{tmp_path}/b/{{00..00}}.tar")) == 5


def test_a_pipe_url_is_refused_with_its_equivalent(read, tmp_path):
    with pytest.raises(DataError, match=r"instead: s3://bucket/\{0\.\.9\}\.tar$"):
        read(f"pipe:touch {tmp_path}/ran; aws s3 cp s3://bucket/{{0..9}}.tar -")
    assert not (tmp_path / "ran").exists()


def test_a_side_file_of_another_kind_is_passed_over(tmp_path):
    write(write_shards(tmp_path, [3]) / "meta.json", '["about", "this"]')
    write(tmp_path / "00000_stats.json", '{"succ')
    with pytest.warns(DataWarning, match="00000_stats.json is not valid JSON"):
        assert len(open_dataset(tmp_path)) == 3
