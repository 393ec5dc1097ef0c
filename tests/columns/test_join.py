"""`join`, with tables as people really save them."""

import gzip
import json
import logging
from types import SimpleNamespace

import pytest

from streamdata import DataError, DataWarning, Loader, OneOf, build_dataloader, build_datapipe, mix, open_dataset
from streamdata.cli.main import main
from streamdata.columns import joining
from tests.datasets.test_dataset import contents
from tests.support.server import Server
from tests.support.shards import write
from tests.support.tables import facts, write_described_shards, write_parquet


def recaptions(path, numbers=range(40), **more):
    return write_parquet(path, [{"uid": facts(n)["uid"], "better": f"better {n}", **more} for n in numbers][::-1])


@pytest.fixture
def table(tmp_path):
    return recaptions(tmp_path / "root/recaptions/all.parquet")


def test_joined_columns_serve_as_any_other_in_any_worker(data, table, start_method, caplog):
    caplog.set_level(logging.INFO)
    joined = data.join(table, on="uid").where("better NOT LIKE '%7'")
    assert "40 of 40 samples have a row" in caplog.text
    assert (joined.columns[-1], joined[0]["better"], len(joined)) == ("better", "better 0", 36)
    fields = ("label", "better", OneOf("text", "better"))
    rows = [
        row for batch in Loader(joined, 9, fields=fields, worker_type="process", num_workers=1) for row in zip(*batch)
    ]
    assert all(better == f"better {label}" and drawn in (better, f"caption {label}") for label, better, drawn in rows)
    assert {drawn.split()[0] for _, _, drawn in rows} == {"better", "caption"}


def test_a_join_stays_with_its_samples_through_subsets_sums_and_mixes(data, table, tmp_path):
    other = open_dataset(write_described_shards(tmp_path / "other", [4], first=100))
    both = recaptions(tmp_path / "both.parquet", [*range(40), *range(100, 104)])
    for joined in (
        other.join(both, "uid") + data[30:].join(table, "uid")[::-1],
        mix([data, other], repeats=[0.5, 2]).join(both, "uid"),
    ):
        assert joined.column("better").to_pylist() == [f"better {label}" for label in contents(joined)]


def test_samples_that_the_table_lacks_are_an_error_or_dropped_or_kept(data, tmp_path, caplog):
    table = recaptions(tmp_path / "some.parquet", range(2, 50, 2))
    with pytest.raises(
        DataError, match=r"(?s)19 of 40 samples have a row.*21 do not, such as those with uid '0000.*missing='drop'"
    ):
        data.join(table, "uid")
    assert len(data[2::2].join(table, "uid")) == 19
    dropped, kept = data.join(table, "uid", missing="drop"), data.join(table, "uid", missing="keep")
    assert contents(dropped) == list(range(2, 40, 2)) and "They are left out" in caplog.text
    captions = next(iter(Loader(kept, 3, fields=OneOf("text", "better", weights=[0, 1]), shuffle=False)))
    assert captions == ["caption 0", "caption 1", "better 2"]
    Loader(kept).load_state_dict(Loader(data).state_dict())
    with pytest.raises(DataError, match="subset"):
        Loader(dropped).load_state_dict(Loader(data).state_dict())


ROWS = [("000003", 'a "cat", é', 0.5), ("000021", "two\nlines", 2.0)]
CSV = 'stem,better,score\n000003,"a ""cat"", é",0.5\n000021,"two\nlines",2\n'
SPREADSHEET = 'Captions;;\n\nstem;better;score\n000003;"a ""cat"", é";0,5\n;;\n000021;"two\nlines";2\n'
JSONL = "".join(json.dumps(dict(zip(("stem", "better", "score"), row))) + "\n" for row in ROWS)
TABLES = {
    "plain.csv": CSV.encode(),
    "mark.csv": CSV.encode("utf-8-sig"),
    "utf16.txt": SPREADSHEET.replace(";", "\t").encode("utf-16"),
    "excel.csv": SPREADSHEET.encode(),
    "spaced [1].csv": CSV.replace("stem,better", " stem , better").replace("000003", " 000003 ").encode(),
    "edited.csv": CSV.replace("stem", "Stem").replace("0.5\n", "0.5\r\n  \n").encode(),
    "packed.csv.gz": gzip.compress(CSV.encode()),
    "lines.jsonl": (JSONL + "\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "array.json": f"[{JSONL.strip().replace(chr(10), ',')}]".encode(),
}


@pytest.mark.parametrize("name", TABLES)
def test_an_ordinary_table_is_read_correctly(data, tmp_path, name):
    joined = data.join(write(tmp_path / name, TABLES[name]), "stem", missing="drop")
    assert list(zip(*(joined.column(name).to_pylist() for name in ("stem", "better", "score")))) == ROWS


def test_a_table_that_is_not_utf8_or_has_stray_quotes_is_read(data, tmp_path):
    table = write(tmp_path / "a.tsv", 'Image Path\tbetter\n000001\t"café € \n000002\t5" nails\n'.encode("cp1252"))
    with pytest.raises(DataError, match=r"(?s)a\.tsv, line 2, is not UTF-8.*encoding="):
        data.join(table, on={"stem": "Image Path"}, missing="drop")
    joined = data.join(table, on={"stem": "Image Path"}, missing="drop", encoding="cp1252")
    assert joined.column("better").to_pylist() == ['"café € ', '5" nails']


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "stem,score\n000001,1\n000002,n/a\n"),
        ("a.jsonl", '{"stem": "000001", "score": 1}\n{"stem": "000002", "score": "n/a"}'),
    ],
)
def test_a_column_of_numbers_that_has_to_be_text_is_pointed_out(data, tmp_path, name, content):
    with pytest.warns(DataWarning, match="score is read as text: 1 of its values are no numbers, such as 'n/a'"):
        joined = data.join(write(tmp_path / name, content), "stem", missing="drop")
    assert joined.column("score").to_pylist() == ["1", "n/a"]


def test_a_table_may_be_many_files_a_url_or_have_numbers_for_keys(data, tmp_path):
    for part in range(2):
        recaptions(tmp_path / f"parts/lang=en/{part}.parquet", range(20 * part, 20 * part + 20))
    expected = [f"better {number}" for number in range(40)]
    with Server(tmp_path) as server:
        for table in (
            tmp_path / "parts",
            f"{tmp_path}/parts/*/*.parquet",
            f"{server.url}/parts/lang=en/{{0..1}}.parquet",
        ):
            joined = data.join(table, "uid")
            assert (joined.column("better").to_pylist(), joined.columns[7:]) == (expected, ["better"])
    names = write(tmp_path / "names.csv", "width,shard,name\n100,00000.tar,narrow\n140,00003.tar,wide\n")
    assert contents(data.join(names, {"width": "width", "shard": "shard"}, missing="drop")) == [
        0,
        5,
        10,
        24,
        29,
        34,
        39,
    ]


@pytest.mark.parametrize(
    ("name", "content", "on", "message"),
    [
        ("a.csv", "stem,x\n000001,a\n7,b\n7,c\n", "stem", r"1 key\(s\) occur more than once in .*a.csv, such as '7'"),
        ("a.csv", "stem,URL\n000001,a\n", "stem", "(?s)has already: URL.*prefix="),
        ("a.csv", "stem,text\n000001,a\n", "stem", "has already: text"),
        (
            "a.jsonl",
            '{"stem": 1, "x": 2}\n',
            "stem",
            "stem is text here, such as '000000', .* is number in .*, such as 1",
        ),
        ("a.csv", "width,x\n100,a\nwide,b\n", "width", "width is number here, .* such as 'wide'"),
        ("a.csv", "stem,x\n1,a\n", "stem", "No sample matches .* such as '000000', .* such as '1'"),
        ("a.csv", "id,x\n1,a\n", "stem", "no column 'stem'. Its columns are id, x"),
        ("a.csv", "id,x\n1,a\n", "id", "(?s)no column 'id'.*The columns are shard, stem"),
        ("a.csv", "stem,x\n000001,a,b\n000002,a\n", "stem", "a.csv, line 2, has more cells than the header"),
        ("a.csv", "", "stem", "a.csv is empty"),
        ("a.parquet", "PAR1 cut off", "stem", "a.parquet cannot be read as a table"),
    ],
)
def test_a_table_that_cannot_be_joined_is_an_error_with_examples(data, tmp_path, name, content, on, message):
    with pytest.raises(DataError, match=message):
        data.join(write(tmp_path / name, content), on, missing="keep")


def test_a_prefix_settles_a_clash_and_a_missing_file_is_named(data, tmp_path):
    table = recaptions(tmp_path / "a.parquet", url="new")
    assert data.join(table, "uid", prefix="re_").columns[-3:] == ["url", "re_better", "re_url"]
    with pytest.raises(DataError, match=r"no file .*absent\.csv"):
        data.join(tmp_path / "absent.csv", "uid")


def test_a_join_is_worked_out_once_until_the_table_changes(folder, table, monkeypatch):
    calls, real = [], joining.write_join
    monkeypatch.setattr(joining, "write_join", lambda *arguments: calls.append(1) or real(*arguments))
    for _ in range(2):
        assert open_dataset(folder).join(table, "uid")[5]["better"] == "better 5"
    recaptions(table, more=1)
    assert (open_dataset(folder).join(table, "uid")[5]["more"], len(calls)) == (1, 2)


REGISTRY = """
clean:
  root: described
  join: {table: recaptions/*.parquet, on: uid}
  where: similarity >= 0.3 AND better != 'better 35'
  text: better
twice:
  mix: {repeats: {clean: 2}}
  where: width = 100
"""


def test_the_registrys_join_and_where_reach_every_way_of_loading(folder, table, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("STREAMDATA_REGISTRY", str(write(tmp_path / "registry.yaml", REGISTRY)))
    root, expected = folder.parent, [f"better {number}" for number in range(30, 40) if number != 35]
    args = SimpleNamespace(data_root=root, data_name="clean", input_size=8, batch_size=9, num_workers=1, pin_mem=False)
    assert [texts for _, texts, _ in build_dataloader(args, 0, 1, is_train=False)] == [expected]
    assert [text for _, text, _ in build_datapipe(root, "clean")] == expected
    assert contents(open_dataset("twice", root=root)) == [30, 30]

    def facts_of(*words):
        assert main([*map(str, words), "clean", "--root", str(root), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    assert facts_of("info")["columns"][-2:] == ["url", "better"]
    preview = facts_of("preview", "--where", "width = 110", "-o", tmp_path / "preview.png")
    assert {sample["caption"] for sample in preview["samples"]} == {"better 31", "better 36"}
    assert facts_of("check")["bad_samples"] == []
