"""Text is UTF-8, or what its byte order mark or the user says. Nothing is guessed."""

import json

import pytest

from streamdata import DataError, Loader, SampleError, build_datapipe, open_dataset
from streamdata.cli.main import main
from tests.support.shards import jpeg, write, write_tar

CAPTIONS = {"shift_jis": "猫の写真", "gbk": "小猫的照片", "cp1252": "café €"}


def write_captioned(folder, encoding):
    caption = CAPTIONS[encoding]
    document = json.dumps({"title": caption}, ensure_ascii=False)
    members = [("a.jpg", jpeg()), ("a.txt", caption.encode(encoding)), ("a.json", document.encode(encoding))]
    write_tar(folder / "0.tar", members)
    return folder


@pytest.mark.parametrize("encoding", CAPTIONS)
def test_a_caption_is_bad_until_its_encoding_is_named(tmp_path, encoding):
    folder = write_captioned(tmp_path / "data", encoding)
    caption = CAPTIONS[encoding]
    with pytest.raises(SampleError, match=r"not UTF-8.*encoding="):
        open_dataset(folder)[0]["text"]
    data = open_dataset(folder, encoding=encoding)
    assert (data[0]["text"], data[0]["texts"], data[0][".json"]) == (caption, [caption], {"title": caption})
    assert len(data.where(f"title = '{caption}'")) == 1


def test_the_encoding_reaches_workers_subsets_pipes_and_commands(tmp_path, monkeypatch):
    folder = write_captioned(tmp_path / "data", "gbk")
    open_dataset(folder, encoding="gbk").save(tmp_path / "a.subset")
    loader = Loader(open_dataset(tmp_path / "a.subset"), 1, fields="text", worker_type="process", num_workers=1)
    assert list(loader) == [["小猫的照片"]]
    assert (main(["check", str(folder)]), main(["check", str(folder), "--encoding", "gbk"])) == (1, 0)

    write(tmp_path / "new.csv", "stem,better\na,café\n".encode("cp1252"))
    registry = (
        "old: {root: data, encoding: gbk}\n"
        "new: {root: data, encoding: gbk, text: better, join: {table: new.csv, on: stem, encoding: cp1252}}"
    )
    monkeypatch.setenv("STREAMDATA_REGISTRY", str(write(tmp_path / "registry.yaml", registry)))
    assert [text for _, text, _ in build_datapipe(tmp_path, "old")] == ["小猫的照片"]
    assert [text for _, text, _ in build_datapipe(tmp_path, "new")] == ["café"]


def test_columns_that_were_cached_under_one_encoding_do_not_serve_another(tmp_path):
    folder = write_captioned(tmp_path / "data", "cp1252")
    for encoding, title in [("latin-1", "café \x80"), ("cp1252", "café €")]:
        data = open_dataset(folder, encoding=encoding)
        assert data.column("title").to_pylist() == [title]
        assert next(iter(Loader(data, 1, fields="title"))) == [title]


@pytest.mark.parametrize("codec", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_overrules_the_encoding(tmp_path, codec):
    write_tar(tmp_path / "0.tar", [("a.jpg", jpeg()), ("a.txt", "é猫".encode(codec))])
    assert open_dataset(tmp_path / "0.tar", encoding="cp1252")[0]["text"] == "é猫"


def test_class_names_and_registries_in_another_encoding_are_refused_with_the_line(tmp_path):
    folder = write_captioned(tmp_path / "data", "cp1252")
    write(folder / "classnames.txt", "tea\r\ncafé\r\n".encode("cp1252"))
    with pytest.raises(DataError, match=r"(?s)classnames\.txt, line 2, is not UTF-8.*encoding="):
        open_dataset(folder)
    assert open_dataset(folder, encoding="cp1252").classes == ["tea", "café"]
    with pytest.raises(DataError, match=r"(?s)r\.yaml, line 1, is not UTF-8.*Save the registry as UTF-8"):
        open_dataset(folder, registry=write(tmp_path / "r.yaml", "a: {root: café}".encode("cp1252")))


@pytest.mark.parametrize("name", ["klingon", "base64", ""])
def test_an_unknown_encoding_is_refused_at_once(name):
    with pytest.raises(ValueError, match="There is no encoding"):
        open_dataset("no/such/folder", encoding=name)
