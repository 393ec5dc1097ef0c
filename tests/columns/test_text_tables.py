"""The one reader of text tables, and the types of what is joined."""

import datetime
import decimal
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from streamdata import DataError, DataWarning, Loader, OneOf, open_dataset
from streamdata.columns import json_rows
from streamdata.columns.engine import engine
from streamdata.storage import partials
from streamdata.storage.files import cache_home
from tests.datasets.test_dataset import contents
from tests.support.shards import jpeg, write, write_tar
from tests.support.tables import write_parquet

STEMS = ["000000", "000001", "000002"]
HASH = 2**63 + 1


def joined(data, table, name="x"):
    return data.join(table, "stem", missing="drop").column(name)


def cells(tmp_path, values, separator="\t"):
    lines = [f"{stem}{separator}{value}\n" for stem, value in zip(["stem", *STEMS], ["x", *values])]
    return write(tmp_path / "a.csv", "".join(lines))


def lines(tmp_path, values):
    rows = [json.dumps({"stem": stem, "x": value}) for stem, value in zip(STEMS, values)]
    return write(tmp_path / "a.jsonl", "\n".join(rows))


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (["007", "8"], pa.array(["007", "8"])),
        (["12:30", "2020-01-01", "NaN"], pa.array(["12:30", "2020-01-01", "NaN"])),
        (["12e45", "7e3"], pa.array(["12e45", "7e3"])),
        (["-1", "", "NaN"], pa.array([-1, None, None])),
        (["0.5", "null", "1e-05"], pa.array([0.5, None, 1e-05])),
        (["0.30000000000000004", "-inf", "2"], pa.array([0.1 + 0.2, -math.inf, 2])),
        ([HASH, 1], pa.array([HASH, 1], pa.uint64())),
        ([HASH, -1], pa.array([str(HASH), "-1"])),
        ([2**64, 1], pa.array([str(2**64), "1"])),
        ([2**53 + 1, 0.5], pa.array([str(2**53 + 1), "0.5"])),
        (["0.12345678901234567891"], pa.array(["0.12345678901234567891"])),
        (["1,200", "3,400,000", "5"], pa.array([1200, 3400000, 5])),
        (["0,5", "1.234,25"], pa.array([0.5, 1234.25])),
        (["TRUE", "false", ""], pa.array([True, False, None])),
        (['"Hello" she said', '"Hi"'], pa.array(['"Hello" she said', '"Hi"'])),
    ],
)
def test_cells_are_converted_only_where_nothing_is_lost(data, tmp_path, written, expected):
    assert joined(data, cells(tmp_path, written)).equals(expected)


@pytest.mark.parametrize("block_bytes", [1, 1 << 20])
@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (["12:30", "007"], pa.array(["12:30", "007"])),
        (["2020-01-01", "2020-01-02 10:00"], pa.array(["2020-01-01", "2020-01-02 10:00"])),
        (["a", math.nan, None], pa.array(["a", None, None])),
        ([1, 0.5, math.nan], pa.array([1, 0.5, None])),
        ([["a", "b"], "c", math.nan], pa.array([["a", "b"], ["c"], None])),
        ([HASH, 1], pa.array([HASH, 1], pa.uint64())),
        ([2**64, 1], pa.array([str(2**64), "1"])),
        ([{"a": HASH}, {"b": "x"}], pa.array([{"a": HASH}, {"b": "x"}], pa.struct({"a": pa.uint64(), "b": "string"}))),
        ([[], [None], None], pa.array([[], [None], None])),
        ([{}, None], pa.nulls(2)),
    ],
)
def test_json_values_keep_their_kind(data, tmp_path, monkeypatch, written, expected, block_bytes):
    monkeypatch.setattr(json_rows, "BLOCK_BYTES", block_bytes)
    assert joined(data, lines(tmp_path, written)).equals(expected)


def test_an_absent_json_caption_leaves_the_old_one(data, tmp_path):
    captioned = data[:2].join(lines(tmp_path, ["new", math.nan]), "stem")
    loader = Loader(captioned, 2, fields=OneOf("x", "text", weights=[1, 0]), shuffle=False)
    assert next(iter(loader)) == ["new", "caption 1"]


def test_each_key_of_any_json_row_is_a_column(data, tmp_path):
    rows = [json.dumps({"stem": f"{number:06d}", f"tag{number}": number}) for number in range(300)]
    table = write(tmp_path / "a.jsonl", "# exported today\n" + "\n".join(rows))
    assert joined(data, table, "tag2").to_pylist()[:4] == [None, None, 2, None]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('stem, x\n000000, de\n000001, "a, b"\n', ["de", "a, b"]),
        ("stem,x\n000000, de\n000001, en\n", ["de", "en"]),
        ("stem,x\n000000, de\n000001,en \n", [" de", "en "]),
        ('stem,x\n000000,"a \\"cat\\", \\\\"\n000001,C:\\new\n', ['a "cat", \\', "C:\\new"]),
        ('stem,x\n000000,"C:\\new\\"\n000001,5" nail\n', ["C:\\new\\", '5" nail']),
        (",stem,x\n0,000000,1\n\ufeff,stem,x\n0,000001,2\n", [1, 2]),
        ('stem\tx\n000000\t"two\nlines"\n000001\t"a ""b"""\n', ["two\nlines", 'a "b"']),
    ],
)
def test_quotes_and_spaces_are_read_as_they_were_meant(data, tmp_path, content, expected):
    assert joined(data, write(tmp_path / "a.csv", content)).to_pylist() == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", 'stem\tx\n000000\t"Hi\n000001\tb\n000002\t5"\n', "a quote in line 2 is closed in line 4"),
        ("a.tsv", "stem\tx\n000000\t7\n000001\t1,200\n", "column 'x' has '1,200'"),
        ("a.tsv", "stem\tx\ty\n000000\t1.200\t0,5\n", "column 'x' has '1.200'"),
        ("a.csv", "stem;x\n000000;7\n000001;1.200\n", "column 'x' has '1.200'"),
        ("a.csv", 'stem,x\n000000,a\n000001,"cut\noff', "line 3, is not valid CSV"),
        ("a.csv", 'stem,x\n000000,"5\\", long"\n', "backslash"),
        ("a.csv", "stem,x,y\n000000,a,b\n000001,a", "line 3, has 2 of the header's 3 cells"),
        ("a.csv", "stem,x\n000000,a\n".encode("utf-16-le"), "line 1, is not UTF-8"),
        ("a.jsonl", 'My export\n{"stem": "000000"}', "line 1, is not JSON"),
        ("a.jsonl", '{"stem": "000000"}\n{"stem": "0', "line 2, is not JSON"),
        ("a.jsonl", '{"stem": "000000", "x": {"a": 1}}\n{"stem": "000001", "x": 2}', "'x' holds objects .* and 2"),
    ],
)
def test_what_is_ambiguous_or_damaged_is_refused_with_its_place(data, tmp_path, name, content, message):
    with pytest.raises(DataError, match=message):
        joined(data, write(tmp_path / name, content))


def test_a_huge_file_of_zeros_is_refused_without_being_read_through(data, tmp_path):
    table = write(tmp_path / "a.csv", "stem,x\n000000,a\n".encode("utf-8-sig"))
    os.truncate(table, 5 << 30)
    with pytest.raises(DataError, match="zero bytes"):
        joined(data, table)


@pytest.mark.parametrize(
    "values",
    [
        pa.array(np.array([0.1, 65504], np.float16)),
        pa.array([0.1, math.nan], pa.float32()),
        pa.array([HASH, None], pa.uint64()),
        pa.array([-128, 127], pa.int8()),
        pa.FixedSizeListArray.from_arrays(pa.array(np.arange(4, dtype=np.float16)), 2),
        pa.array([1, 2], pa.timestamp("ns", "Europe/Paris")),
        pa.array([1, 2], pa.timestamp("ms", "Europe/Paris")),
        pa.array([datetime.timedelta(1), None]),
        pa.array([decimal.Decimal(10**45 + 1), None], pa.decimal256(50, 0)),
        pa.array([{"a": [0.5]}, {"a": [1]}], pa.struct({"a": pa.list_(pa.float32(), 1)})),
        pa.array([b"ab", b"cd"], pa.binary(2)),
        pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int8())),
        pa.array([[], []]),
        pa.nulls(2),
    ],
    ids=lambda values: str(values.type),
)
def test_a_parquet_column_keeps_its_type(data, tmp_path, values):
    pq.write_table(pa.table({"stem": STEMS[:2], "x": values}), tmp_path / "a.parquet")
    result = data[:3].join(tmp_path / "a.parquet", "stem", missing="keep")
    stored = result._blend.sources[0].bound[0].joins[0].read().column("x")
    assert stored.type == values.type
    assert stored[:3].to_string() == pa.concat_arrays([values, pa.nulls(1, values.type)]).to_string()


def test_files_of_one_table_agree_on_a_type_or_are_named(data, tmp_path):
    write_parquet(tmp_path / "t/0.parquet", [{"stem": "000000", "x": 0.5, "X": "upper"}])
    write_parquet(tmp_path / "t/1.parquet", [{"X": None, "x": 1, "stem": "000001"}])
    assert joined(data, tmp_path / "t").to_pylist() == [0.5, 1]
    assert joined(data, tmp_path / "t", "X").to_pylist() == ["upper", None]
    for value in ("text", 2**53 + 1):
        last = write_parquet(tmp_path / "t/2.parquet", [{"stem": "000002", "x": value}])
        with pytest.raises(DataError, match=r"(?=.*2\.parquet)(?=.*column 'x')"):
            joined(data, tmp_path / "t")
    last.write_bytes(last.read_bytes()[:-20])
    with pytest.raises(DataError, match=r"2\.parquet cannot be read"):
        joined(data, tmp_path / "t")


def test_a_folder_says_what_it_lacks(data, tmp_path):
    write(tmp_path / "t/_SUCCESS", "")
    with pytest.raises(DataError, match="has no tables"):
        joined(data, tmp_path / "t")
    write(tmp_path / "t/part-0.json", "")
    write(tmp_path / "t/part-1.json", '{"stem": "000001", "x": 1}')
    assert joined(data, tmp_path / "t").to_pylist() == [1]
    write(tmp_path / "t/part-2.json.snappy", "?")
    with pytest.raises(DataError, match=r"part-2\.json\.snappy"):
        joined(data, tmp_path / "t")


FRAME = {"stem": STEMS, "lang": ["en", "de", "en"], "x": ['a "cat", 5\\', None, "é"], "n": [1, 2, 2**62]}


def assert_joins_as_the_frame(data, table):
    result = data.join(table, "stem", missing="drop")
    assert sorted(result.columns[7:]) == ["lang", "n", "x"]
    assert {name: result.column(name).to_pylist() for name in FRAME} == FRAME


def test_what_pandas_writes_is_joined(data, tmp_path):
    frame = pytest.importorskip("pandas").DataFrame(FRAME, index=[7, 3, 5])
    frame.to_csv(tmp_path / "a.csv")
    frame.to_csv(tmp_path / "a.tsv.gz", sep="\t")
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    frame.to_json(tmp_path / "a.json", orient="records", indent=2)
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_parquet(tmp_path / "parts", partition_cols=["lang"])
    for name in ("a.csv", "a.tsv.gz", "a.jsonl", "a.json", "a.parquet", "parts"):
        assert_joins_as_the_frame(data, tmp_path / name)


def test_what_polars_writes_is_joined(data, tmp_path):
    frame = pytest.importorskip("polars").DataFrame(FRAME)
    frame.write_csv(tmp_path / "a.csv")
    frame.write_ndjson(tmp_path / "a.ndjson")
    frame.write_parquet(tmp_path / "parts", partition_by="lang")
    for name in ("a.csv", "a.ndjson", "parts"):
        assert_joins_as_the_frame(data, tmp_path / name)


@pytest.mark.parametrize("format", ["csv", "json", "parquet"])
def test_what_duckdb_writes_is_joined(data, tmp_path, format):
    with duckdb.connect() as connection:
        connection.register("frame", pa.table(FRAME))
        option = "PER_THREAD_OUTPUT" if format == "json" else "PARTITION_BY lang"
        connection.sql(f"COPY frame TO '{tmp_path}/parts' (FORMAT {format}, {option})")
    assert_joins_as_the_frame(data, tmp_path / "parts")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("java"), reason="Spark needs Java")
def test_what_spark_writes_is_joined(data, tmp_path):
    spark = pytest.importorskip("pyspark.sql").SparkSession.builder.master("local[1]")
    spark = spark.config("spark.ui.enabled", "false").config("spark.driver.host", "127.0.0.1").getOrCreate()
    try:
        frame = spark.read.parquet(str(write_parquet(tmp_path / "a.parquet", pa.table(FRAME).to_pylist())))
        for format in ("csv", "json", "parquet"):
            frame.write.partitionBy("lang").save(str(tmp_path / format), format, header=True)
            assert_joins_as_the_frame(data, tmp_path / format)
    finally:
        spark.stop()


def with_ids(tmp_path, ids, type):
    write_tar(tmp_path / "ids/0.tar", [(f"{stem}.jpg", jpeg()) for stem in STEMS])
    pq.write_table(pa.table({"key": STEMS, "id": pa.array(ids, type)}), tmp_path / "ids/0.parquet")
    return open_dataset(tmp_path / "ids")


def test_large_keys_are_compared_by_all_their_digits(tmp_path):
    data = with_ids(tmp_path, [HASH, HASH + 1, HASH + 2], pa.uint64())
    text = write(tmp_path / "a.csv", f"id,x\n{HASH + 1},a\n")
    as_json = write(tmp_path / "a.jsonl", f'{{"id": {HASH + 1}}}')
    listed = write(tmp_path / "a.txt", f"id\n{HASH + 1} \n")
    for keys in ([HASH + 1], np.array([HASH + 1], np.uint64), text, as_json, listed):
        assert data.select_keys(keys, column="id").column("stem").to_pylist() == ["000001"]
    assert data.join(text, "id", missing="keep").column("x").to_pylist() == [None, "a", None]


def test_keys_that_became_floats_serve_only_while_they_are_exact(tmp_path):
    data = with_ids(tmp_path, [7, 2**60, 2**60 + 1], pa.int64())
    small = write_parquet(tmp_path / "small.parquet", [{"id": 7.0, "x": 1}, {"id": math.nan, "x": 2}])
    for table in (small, write(tmp_path / "small.csv", "id,x\n7.0,1\n")):
        assert data.join(table, "id", missing="keep").column("x").to_pylist() == [1, None, None]
    large = write_parquet(tmp_path / "large.parquet", [{"id": 2.0**60, "x": 1}])
    for table in (large, write(tmp_path / "large.csv", f"id,x\n{2.0**60},1\n")):
        with pytest.raises(DataError, match=r"1\.15\d+e\+18"):
            data.join(table, "id", missing="keep")
        with pytest.raises(DataError, match=r"1\.15\d+e\+18"):
            data.select_keys(table, column="id")


def test_whole_keys_may_be_lines_with_spaces_or_a_file(data, tmp_path):
    assert contents(data.select_keys(["000001 \n", " 000002"])) == [1, 2]
    file = write(tmp_path / "keys.txt", 'key\n"000001"\n000002\t\ncafé\n'.encode("cp1252"))
    with pytest.raises(DataError, match="line 4, is not UTF-8"):
        data.select_keys(file)
    with pytest.warns(DataWarning, match="1 of 3 keys match no sample, such as 'café'"):
        assert contents(data.select_keys(file, encoding="cp1252")) == [1, 2]


@pytest.mark.parametrize("name", ["texts", "index", "key", "crop", "image", "images", "text", "label", ".jpg"])
def test_a_column_that_one_of_our_fields_would_hide_is_a_clash(tmp_path, name):
    write_tar(tmp_path / "0.tar", [("a.jpg", jpeg()), ("a.json", '{"caption": "old"}'), ("a.cls", "1")])
    data = open_dataset(tmp_path / "0.tar")
    table = write(tmp_path / "a.csv", f"stem,{name}\na,new\n")
    with pytest.raises(DataError, match=f"(?s)has already: {name}.*prefix="):
        data.join(table, "stem")
    assert data.join(table, "stem", prefix="new_")[0][f"new_{name}"] == "new"


def test_a_joined_caption_serves_where_the_json_members_have_none(tmp_path):
    write_tar(tmp_path / "0.tar", [("a.jpg", jpeg()), ("a.json", '{"width": 1}')])
    data = open_dataset(tmp_path / "0.tar").join(write(tmp_path / "a.csv", "stem,text\na,new\n"), "stem")
    assert data[0]["text"] == "new"


def test_ctrl_c_stops_a_query_as_itself():
    start = time.monotonic()
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background ignores it.
    try:
        with pytest.raises(KeyboardInterrupt), engine(reads_files=False) as duck:
            threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
            duck.rows("SELECT sum(hash(range)) FROM range(2_000_000_000)")
    finally:
        signal.signal(signal.SIGINT, usual)
    assert time.monotonic() - start < 3


def test_the_scratch_files_of_a_killed_join_go_with_the_next(data, tmp_path):
    ended = subprocess.Popen([sys.executable, "-c", ""])
    ended.wait()
    name = partials.new_path(tmp_path, "query").name.replace(f"-{os.getpid()}-", f"-{ended.pid}-")
    write(cache_home() / "scratch" / name / "table-0", "left")
    joined(data, cells(tmp_path, ["a"]))
    assert not list((cache_home() / "scratch").iterdir())
