"""`columns`, `column`, `where` and `select_keys(column=)`."""

import hashlib
import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

from streamdata import DataError, DataWarning, Field, Loader, OneOf, Order, mix, open_dataset, write_ffcv_dataset
from tests.datasets.test_dataset import contents
from tests.loading.test_resume import restored
from tests.support.ranks import labels, loaders
from tests.support.shards import jpeg, picture, write, write_shards, write_tar
from tests.support.tables import facts, write_described_shards, write_parquet


@pytest.mark.parametrize("in_json", [False, True])
def test_columns_come_from_the_parquet_file_beside_each_tar_or_from_json(tmp_path, in_json):
    data = open_dataset(write_described_shards(tmp_path, [3, 0, 4], in_json=in_json))
    assert data.columns == ["shard", "stem", "key", "uid", "similarity", "width", "url"]
    assert data.column("similarity").equals(pa.array([number / 100 for number in range(7)]))
    assert data[::-3].column("shard").to_pylist() == ["00002.tar", "00002.tar", "00000.tar"]
    assert contents(data.where("similarity > 0.015 AND least(WIDTH, 999) >= 110")) == [2, 3, 4, 6]
    assert contents(data[::-1].where("stem LIKE '%1' OR shard = '00002.tar'").where("width != 100")) == [6, 4, 3, 1]


@pytest.mark.parametrize("workers", [{"num_workers": 0}, {"num_workers": 1, "worker_type": "process"}], ids=str)
def test_a_column_is_a_field_a_source_and_a_place(folder, data, workers):
    fields = {"y": "label", "s": "similarity", "w": Field("width", float), "u": OneOf("url"), "stem": "stem"}
    for batch in Loader(data, 8, fields=fields, **workers):
        for y, *row in zip(batch["y"].tolist(), batch["s"].tolist(), batch["w"].tolist(), batch["u"], batch["stem"]):
            assert row == [facts(y)[name] for name in ("similarity", "width", "url", "key")]
    sample = open_dataset(folder, text="url", label="width")[21]
    assert (sample["text"], sample["texts"], sample["label"]) == (facts(21)["url"], [facts(21)["url"]], 110)


def test_a_mix_is_filtered_source_by_source_and_keeps_its_weights(data, tmp_path):
    other = open_dataset(write_described_shards(tmp_path / "other", [10], first=100, in_json=True))
    blend = mix([data, other], weights=[1, 1], length=40).where("width = 100")
    assert blend.column("key").to_pylist() == [f"{label:06d}" for label in contents(blend)]
    epoch = labels(loaders(blend, 4, 2))
    assert (sum(label >= 100 for label in epoch), {label % 5 for label in epoch}) == (20, {0})
    with pytest.raises(DataError, match="no column 'width'"):
        mix([data, open_dataset(write_shards(tmp_path / "plain", [2]))]).where("width = 100")


def test_an_ffcv_files_numbers_are_columns(tmp_path):
    data = open_dataset(write_ffcv_dataset([(picture(0), n) for n in range(6)], write_path=tmp_path / "a.ffcv"))
    assert (data.columns, contents(data.where("label % 2 = 1"))) == (["shard", "stem", "label"], [1, 3, 5])


def test_json_values_of_different_types_still_make_a_column(tmp_path):
    documents = [[{"n": 1, "odd": 1}, {"odd": "a"}, []], [{"n": 0.5, "deep": {"x": 2}}, {"n": None}]]
    for shard, own in enumerate(documents):
        members = [
            (f"{n}.{kind}", data)
            for n, one in enumerate(own)
            for kind, data in [("jpg", jpeg()), ("json", json.dumps(one))]
        ]
        write_tar(tmp_path / f"{shard}.tar", members)
    data = open_dataset(tmp_path)
    assert data.column("n").to_pylist() == [1, None, None, 0.5, None]
    with pytest.warns(DataWarning, match=r"1 shard\(s\), such as .*, have no column"):
        assert data.column("odd").to_pylist() == ["1", "a", None, None, None]
        assert len(data.where("deep.x = 2")) == 1


def test_samples_that_the_parquet_file_lacks_are_counted(folder):
    write_parquet(folder / "00002.parquet", [facts(15) | {"key": 15}, facts(17) | {"key": 17}])
    with pytest.warns(DataWarning, match="no row for 3 of its tar's 5 samples, such as 000016"):
        assert contents(open_dataset(folder).where("similarity BETWEEN 0.14 AND 0.2")) == [14, 15, 17, 20]
    write(folder / "00002.parquet", "<html>")
    with pytest.raises(DataError, match=r"00002\.parquet cannot be read as Parquet"):
        open_dataset(folder).where("width > 0")


def test_the_result_is_cached_by_what_it_depends_on(folder, data):
    assert len(data.where("similarity < 0.2")) == 20
    code = f"""
import streamdata, sys
data = streamdata.open_dataset({str(folder)!r}).where("similarity < 0.2")
print(len(data), "duckdb" in sys.modules, "pyarrow" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["20", "False", "False"]
    write_parquet(folder / "00002.parquet", [facts(number) | {"similarity": 1.0} for number in range(15, 20)])
    assert len(open_dataset(folder).where("similarity < 0.2")) == 15


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        (
            "width > 1 AND simlarity > 1",
            r"character 15: there is no column 'simlarity'.\n.*\n {18}\^\nThe columns are shard, stem, key",
        ),
        ("url = 'é' AND AND 1", r"character 15: syntax error"),
        ("width >", "syntax error"),
        ("", "Cannot filter"),
        ("width", "gives int64, not true or false"),
        ("url > 3", r"(?s)Cannot compare.*url is string"),
        ("random() < 0.5", r"(?s)random is not a function.*md5\(stem\)"),
        ("year(now()) > 2000", "now is not a function"),
        ("year(current_date) > 2000", "no column 'current_date'"),
        ("getenv('HOME') = ''", "getenv is not a function"),
        ("sum(width) > 1", "sum is not a function"),
        ("row_number() OVER () < 5", "it has a window"),
        ("url IN (SELECT * FROM read_csv('secret.csv'))", "it has a subquery"),
        ("true FROM read_text('secret.csv')", "more than one expression"),
        ("true; COPY (SELECT 1) TO 'written.csv'", "Cannot filter"),
        ("true) FROM samples; COPY (SELECT 1) TO 'written.csv'; SELECT (true", "syntax error"),
        ("true UNION SELECT true", "more than one expression"),
    ],
)
def test_a_wrong_or_unsafe_expression_is_refused_with_its_place(data, tmp_path, monkeypatch, expression, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(DataError, match=message):
        data.where(expression)
    assert not (tmp_path / "written.csv").exists()


@pytest.mark.parametrize(
    ("expression", "count"),
    [
        ("true -- all", 40),
        ("width IN (100, 110) AND NOT url ILIKE '%/1_.JPG'", 12),
        ("CASE WHEN width = 100 THEN NULL ELSE similarity::FLOAT >= 0.2 END", 16),
        ("len(list_filter(string_split(url, '/'), lambda part: part = '7.jpg')) > 0", 1),
        ("regexp_matches(url, '/\\d\\.') AND hash(stem) % 1 = 0 AND nullif(width, 100) IS NOT NULL", 8),
    ],
)
def test_ordinary_sql_works(data, expression, count):
    assert len(data.where(expression)) == count


def test_a_wrong_name_lists_the_right_ones_and_an_empty_result_is_pointed_out(data):
    with pytest.raises(DataError, match="The columns are shard, stem, key, uid"):
        data.column("score")
    with pytest.raises(ValueError, match="Did you mean similarity"):
        Loader(data, fields="simlarity")
    with pytest.warns(DataWarning, match="None of the 40 samples passes"):
        nothing = data.where("width > 999")
    assert (len(nothing.where("width > 0")), len(nothing.column("width"))) == (0, 0)


@pytest.mark.filterwarnings("ignore:.*of which there is no trace")
@pytest.mark.parametrize("in_json", [False, True])
@pytest.mark.parametrize("on_a_new_node", [False, True])
def test_a_filtered_run_resumes_past_a_lost_shard(tmp_path, monkeypatch, in_json, on_a_new_node):
    def loader(*skipped):
        data = open_dataset(folder, skip_shards=skipped).where("width > 100").where("similarity > 0.02")
        return loaders(data, 4, 1, shuffle=Order(lanes=2, window=6))

    folder = write_described_shards(tmp_path / "data", [12, 13, 15], in_json=in_json)
    expected, first = labels(loader()), loader()
    labels(first, 1)
    (folder / "00001.tar").unlink()
    if on_a_new_node:
        monkeypatch.setenv("STREAMDATA_CACHE", str(tmp_path / "new"))
    rest = labels(restored(loader("00001.tar"), first[0].state_dict()))
    assert all(new == old or 12 <= old < 25 for new, old in zip(rest, expected[4:], strict=True))
    assert not set(rest) & set(range(12, 25))


def uids(*numbers):
    return np.array([(int(facts(n)["uid"][:16], 16), int(facts(n)["uid"][16:], 16)) for n in numbers], "u8,u8")


def test_datacomps_uids_select_samples_and_a_repeated_one_comes_twice(data, tmp_path):
    np.save(tmp_path / "subset.npy", uids(30, 2, 16, 2))
    assert contents(data.select_keys(tmp_path / "subset.npy", column="uid")) == [2, 2, 16, 30]
    assert contents(data[::-1].select_keys(uids(30, 2, 16, 2), column="uid")) == [30, 16, 2, 2]
    with pytest.warns(DataWarning, match="1 of 2 keys match no sample's uid"):
        assert contents(data.select_keys(uids(3, 77), column="uid")) == [3]
    with pytest.raises(DataError, match=r"(?s)None of the 1 keys.*look like '0000"):
        data.select_keys(uids(77), column="uid")


def test_keys_of_a_column_may_be_listed_or_in_any_usual_file(data, tmp_path):
    urls = [facts(number)["url"] for number in (9, 4, 9)]
    np.save(tmp_path / "keys.npy", np.array(urls))
    files = [
        write(tmp_path / "keys.txt", "\ufeff" + "\r\n".join(urls) + "\r\n\r\n"),
        write(tmp_path / "keys.csv", "n,url\n" + "".join(f"1,{url}\n" for url in urls)),
        write_parquet(tmp_path / "keys.parquet", [{"url": url} for url in urls]),
    ]
    for keys in (urls, pa.array(urls), str(tmp_path / "keys.npy"), *files):
        assert contents(data.select_keys(keys, column="url")) == [4, 9]
    assert contents(data[:9].select_keys(write(tmp_path / "widths.txt", "140\n"), column="width")) == [4]
    with pytest.raises(DataError, match="holds int64, such as 100, 110, 120, and the keys are string"):
        data.select_keys(["wide"], column="width")
    with pytest.raises(DataError, match=r"empty\.txt has no keys"):
        data.select_keys(write(tmp_path / "empty.txt", "\n"), column="url")
    np.save(tmp_path / "objects.npy", np.array(urls, object))
    with pytest.raises(DataError, match="never unpickled"):
        data.select_keys(tmp_path / "objects.npy", column="url")


def test_neighbouring_shards_that_lack_a_column_keep_their_rows(tmp_path):
    for shard, document in enumerate([{}, {}, {"n": 1}, {"n": 2}]):
        write_tar(tmp_path / f"{shard}.tar", [("a.jpg", jpeg()), ("a.json", json.dumps(document))])
    with pytest.warns(DataWarning, match=r"2 shard\(s\)"):
        assert open_dataset(tmp_path).column("n").to_pylist() == [None, None, 1, 2]


def test_the_manuals_repeatable_tenth_is_that_of_md5(data):
    stems = data.column("stem").to_pylist()
    expected = [stem for stem in stems if int(hashlib.md5(stem.encode()).hexdigest()[:8], 16) % 10 == 0]
    assert data.where("('0x' || left(md5(stem), 8))::BIGINT % 10 = 0").column("stem").to_pylist() == expected != []
