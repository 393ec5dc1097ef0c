"""Tars as people really have them, through `Loader` and through the datapipes."""

import bz2
import gzip
import lzma
import os
import shutil
import subprocess
import tarfile

import pytest
import webdataset

from streamdata import DataError, DataWarning, open_dataset
from streamdata.shards import tar
from streamdata.storage import compression
from tests.support.shards import jpeg, link, samples, tar_bytes, write, write_shards, write_tar

needs_gnu_tar = pytest.mark.skipif(
    not shutil.which("tar") or b"GNU" not in subprocess.check_output(["tar", "--version"]), reason="needs GNU tar"
)


def texts(rows):
    return [text for _, text, _ in rows]


def captions(*numbers):
    return [f"caption {number}" for number in numbers]


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_long_foreign_and_nested_names_are_read(read, tmp_path, format):
    stems = ["./plain", "größe/写真", "d" * 90 + "/" + "n" * 90, "v1.2/a"]
    members = [(stem + extension, data) for stem in stems for extension, data in ((".jpg", jpeg()), (".txt", stem))]
    shard = write_tar(tmp_path / "0.tar", [link("folder", "", tarfile.DIRTYPE), *members], format=format)
    assert [row[1:] for row in read(shard)] == [(stem, f"{shard}/{stem.removeprefix('./')}") for stem in stems]


@needs_gnu_tar
@pytest.mark.parametrize("format", ["gnu", "posix", "ustar", "v7", "oldgnu"])
def test_what_gnu_tar_makes_of_a_folder_is_read(read, tmp_path, format):
    for name, data in samples(range(12)):
        write(tmp_path / "files" / name, data)
    os.link(tmp_path / "files/000003.jpg", tmp_path / "files/hard.jpg")
    (tmp_path / "files/soft.jpg").symlink_to("000003.jpg")
    write(tmp_path / "files/hard.txt", "hard"), write(tmp_path / "files/soft.txt", "soft")
    subprocess.run(["tar", f"--format={format}", "-cf", tmp_path / "0.tar", "-C", tmp_path / "files", "."], check=True)
    images = {text: image.tobytes() for image, text, _ in read(tmp_path / "0.tar")}
    assert sorted(images) == sorted([*captions(*range(12)), "hard", "soft"])
    assert images["hard"] == images["soft"] == images["caption 3"]


@needs_gnu_tar
@pytest.mark.parametrize("format", ["gnu", "posix"])
def test_a_sparse_member_is_bad_and_the_rest_is_read(read, tmp_path, caplog, format):
    names = [write(tmp_path / name, data).name for name, data in samples([0, 1])]
    with open(tmp_path / names[0], "ab") as file:
        for island in range(1, 40):
            file.truncate(island << 16), file.write(b"x")
    subprocess.run(["tar", f"--format={format}", "-Scf", "0.tar", *names], cwd=tmp_path, check=True)
    assert texts(read(tmp_path / "0.tar")) == captions(1)
    assert "stored sparsely" in caplog.text


def test_what_webdataset_writes_is_read(read, tmp_path):
    with webdataset.ShardWriter(str(tmp_path / "%03d.tar"), maxcount=2, verbose=0) as writer:
        for number in range(5):
            writer.write({"__key__": f"s{number}", "jpg": jpeg(number), "json": {"caption": f"caption {number}"}})
    assert texts(read(tmp_path)) == captions(*range(5))


@pytest.mark.parametrize(
    ("name", "compress"),
    [
        ("0.tar.gz", gzip.compress),
        ("0.tgz", gzip.compress),
        ("0.tar", gzip.compress),
        ("0.tar.bz2", bz2.compress),
        ("0.tar.xz", lzma.compress),
        ("0.TAR", bytes),
    ],
)
def test_compressed_shards_are_inflated_once(read, tmp_path, monkeypatch, name, compress):
    write(tmp_path / name, compress(tar_bytes(samples([0, 1]))) + compress(tar_bytes(samples([2]))))
    assert texts(read(tmp_path)) == captions(0, 1, 2)
    monkeypatch.setattr("streamdata.storage.stored_file.inflate", None)
    assert texts(read(tmp_path)) == captions(0, 1, 2)


def test_a_tar_without_closing_blocks_is_read_with_a_warning_unless_a_side_file_disagrees(read, tmp_path):
    whole = tar_bytes(samples([0, 1]))
    write(tmp_path / "0.tar", whole[: -(-len(whole.rstrip(b"\0")) // 512) * 512])
    with pytest.warns(DataWarning, match="0.tar has no end-of-archive blocks"):
        assert texts(read(tmp_path)) == captions(0, 1)
    write(tmp_path / "sizes.json", '{"0.tar": 3}')
    with pytest.raises(DataError, match=r"0\.tar is cut off.*2 samples.*sizes\.json says 3"):
        read(tmp_path)


def test_links_to_members_shards_and_folders_are_followed(read, tmp_path):
    members = [link("x/a.jpg", "../b.jpg"), ("x/a.txt", "a"), link("b.jpg", "c.jpg"), ("b.txt", "b")]
    members += [("c.jpg", jpeg()), ("c.txt", "c"), link("d.jpg", "./c.jpg", tarfile.LNKTYPE), ("d.txt", "d")]
    (tmp_path / "data").mkdir()
    (tmp_path / "data/0.tar").symlink_to(write_tar(tmp_path / "blob", members))
    (tmp_path / "data/more").symlink_to(write_shards(tmp_path / "elsewhere", [1]))
    (tmp_path / "data/loop").symlink_to(tmp_path / "data")
    assert texts(read(tmp_path / "data")) == [*"abcd", "caption 0"]


def test_a_link_out_of_the_shard_is_bad_and_never_opened(read, tmp_path, caplog):
    outside = write(tmp_path / "outside.jpg", jpeg())
    members = [link("a.jpg", str(outside)), ("a.txt", "a"), link("b.jpg", "b.jpg"), ("b.txt", "b"), *samples([1])]
    assert texts(read(write_tar(tmp_path / "0.tar", members))) == captions(1)
    assert caplog.text.count("pack the shard with `tar -h`") == 2


def test_a_members_name_never_becomes_a_path(read, tmp_path):
    stems = ["../../escape", str(tmp_path / "absolute")]
    members = [(stem + extension, data) for stem in stems for extension, data in ((".jpg", jpeg()), (".txt", "x"))]
    write(tmp_path / "a/b/0.tar", gzip.compress(tar_bytes(members)))
    assert len(read(tmp_path)) == 2
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["0.tar"]


def test_what_operating_systems_leave_is_ignored_and_an_empty_tar_counts_as_none(read, tmp_path):
    junk = [(name, b"junk") for name in ("._000000.jpg", "__MACOSX/000000.jpg", ".DS_Store", "x/Thumbs.db")]
    write_tar(tmp_path / "0.tar", junk + samples([0]))
    write_tar(tmp_path / "1.tar", [])
    write(tmp_path / "._0.tar", "junk"), write(tmp_path / "__MACOSX/0.tar", "junk")
    assert texts(read(tmp_path)) == captions(0)


WHOLE = tar_bytes(samples(range(3)))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (WHOLE[:700], r"is cut off: 000000\.jpg needs \d+ bytes and 188 remain"),
        (WHOLE[: WHOLE.index(b"000001.jpg") + 100], r"is cut off inside the header after 000000\.cls"),
        (WHOLE[:100], "cut off inside its first header"),
        (WHOLE.replace(b"000001.txt", b"000001.txx"), r"is damaged: the header after 000001\.jpg"),
        (gzip.compress(WHOLE)[:-200], "is cut off"),
        (gzip.compress(WHOLE)[:-8] + bytes(8), "cannot be inflated"),
        (b"", "zero bytes"),
        (bytes(9 << 20), "only zeros"),
        (b"\n<!DOCTYPE html><html>" + b"x" * 900, "HTML"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "Git LFS pointer"),
        (b"\x28\xb5\x2f\xfd" + bytes(600), "zstd"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_a_damaged_shard_is_an_error_with_its_name_and_the_cause(read, tmp_path, data, cause):
    write_shards(tmp_path, [2])
    with pytest.raises(DataError, match=rf"{write(tmp_path / 'bad.tar', data)} .*{cause}"):
        read(tmp_path)


def test_a_missing_shard_or_a_pattern_without_matches_is_named(read, tmp_path):
    write_shards(tmp_path, [1, 1])
    assert texts(read(f"{tmp_path}/{{00001..00000}}.tar")) == captions(1, 0)
    with pytest.raises(DataError, match=r"00002\.tar is missing"):
        read(f"{tmp_path}/{{00000..00002}}.tar")
    with pytest.raises(DataError, match=r"Nothing matches .*/train-\*\.tar"):
        read(f"{tmp_path}/train-*.tar")


def test_shards_come_in_natural_order_and_keys_stay_distinct(read, tmp_path):
    names = ["2.tar", "10.tar", "part2/1.tar", "part10/1.tar"]
    for name in names:
        write_tar(tmp_path / name, samples([0]))
    assert [key for _, _, key in read(tmp_path)] == [f"{tmp_path}/{name}/000000" for name in names]


@pytest.mark.parametrize("tail", ["", "/*.tar", "/{00000..00001}.tar", "/**/0000[01].tar"])
def test_a_folders_name_is_taken_literally(read, tmp_path, tail):
    folder = write_shards(tmp_path / "my [new] {a,b} données", [1, 1])
    assert texts(read(f"{folder}{tail}")) == captions(0, 1)


def test_a_member_past_the_limit_is_bad(read, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(tar, "LARGEST_MEMBER", 5000)
    assert texts(
        read(write_tar(tmp_path / "0.tar", [("a.jpg", bytes(5001)), ("a.txt", ""), *samples([1])]))
    ) == captions(1)
    assert "larger than the limit" in caplog.text


def test_a_header_a_bomb_or_a_range_past_the_limit_is_refused(tmp_path, monkeypatch):
    with pytest.raises(DataError, match=r"header of 2,097,\d+ bytes, past the limit"):
        open_dataset(write_tar(tmp_path / "name.tar", [("n" * (2 << 20), b"")]))
    monkeypatch.setattr(compression, "ALLOWANCE", 1 << 20)
    with pytest.raises(DataError, match="inflates to more than 200 times"):
        open_dataset(write(tmp_path / "bomb.tar.bz2", bz2.compress(tar_bytes([("a.jpg", bytes(20 << 20))]))))
    with pytest.raises(DataError, match="too many names: the limit is 2,000,000"):
        open_dataset(f"{tmp_path}/{{0..999999}}/{{0..999999}}.tar")


def test_a_link_to_a_folder_that_is_gone_gets_a_warning(read, shards):
    (shards / "more").symlink_to("/not/mounted")
    with pytest.warns(DataWarning, match="to nothing, such as more"):
        assert len(read(shards)) == 62
