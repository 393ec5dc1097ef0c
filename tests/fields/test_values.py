"""A value arrives as it was written, in one type, from whichever container."""

import io
import json
import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from torch.utils.data import default_collate

from streamdata import DataError, Field, Loader, OneOf, open_dataset
from tests.support.shards import encode, jpeg, npy, sample, write_tar
from tests.support.tables import CONTAINERS, store_columns

NAN = float("nan")
TYPED = [container for container in CONTAINERS if container != "json"]


def batches(data, field, batch_size=2, **options):
    return list(Loader(data, batch_size, fields=field, shuffle=False, num_workers=0, **options))


def rows(data):
    return [int(key.rpartition("/")[2]) for batch in batches(data, "key") for key in batch]


@pytest.mark.parametrize("container", CONTAINERS)
def test_nan_and_null_are_alike_in_a_filter_a_field_and_a_draw(tmp_path, container):
    data = store_columns(tmp_path, container, {"score": [0.5, NAN, None, 0.1], "other": [1.0, 2.0, 3.0, None]})
    assert rows(data.where("score > 0.3")) == [0]
    assert rows(data.where("NOT score < 0.3")) == [0]
    for expression in ("score IS NULL", "isnan(score)", "NOT isfinite(score)"):
        assert rows(data.where(expression)) == [1, 2]
    assert torch.cat(batches(data, "score")).tolist() == [0.5, 0.1]
    assert torch.cat(batches(data, Field("score", default=-1))).tolist() == [0.5, -1, -1, 0.1]
    assert torch.cat(batches(data, OneOf("score", "other", weights=[1, 0]))).tolist() == [0.5, 2, 3, 0.1]


@pytest.mark.parametrize("container", CONTAINERS)
def test_nan_is_empty_within_a_struct_or_a_list_and_as_a_quotient(tmp_path, container):
    columns = {"scores": [{"a": NAN}, {"a": 1.0}, None], "parts": [[1.0], None, [NAN, 0.0]], "side": [0, 2, 0]}
    data = store_columns(tmp_path, container, columns, shard_size=3)
    assert rows(data.where("scores.a > 0.5")) == [1]
    assert rows(data.where("list_max(parts) > 0.5")) == [0]
    assert rows(data.where("side / side > 0.5")) == [1]


@pytest.mark.parametrize("container", TYPED)
@pytest.mark.parametrize("dtype", ["int8", "int32", "uint64", "float16", "float32", "float64", "bool"])
def test_a_column_keeps_its_type(tmp_path, container, dtype):
    values = np.array([0, 1, 2**64 - 1 if dtype == "uint64" else 3, 1], dtype)
    data = store_columns(tmp_path, container, {"value": pa.array(values)})
    assert data.column("value").type == pa.array(values).type
    for batch, expected in zip(batches(data, "value"), np.split(values, 2), strict=True):
        assert batch.numpy().dtype == dtype
        assert batch.tolist() == expected.tolist()
    assert rows(data.where("value = 1")) == np.flatnonzero(values == 1).tolist()


@pytest.mark.parametrize("hook", [{"sample_transform": lambda value: value}, {"collate_fn": default_collate}])
def test_floats_keep_their_type_through_the_users_code_and_integers_do_not_wrap(tmp_path, hook):
    columns = {"score": pa.array([0.5, 1], pa.float32()), "side": pa.array([100, 120], pa.int8())}
    data = store_columns(tmp_path, "beside", columns)
    assert batches(data, "score", **hook)[0].dtype == torch.float32
    assert batches(data, "side", sample_transform=lambda side: side * side)[0].tolist() == [10_000, 14_400]
    assert json.dumps(batches(data, Field("score", json.dumps))) == '[["0.5", "1.0"]]'


@pytest.mark.parametrize("source", ["score", ".json:score"])
@pytest.mark.parametrize(
    ("values", "dtype"),
    [([1, 2, 0.5, 3], torch.float64), ([1, 2, 3, 4], torch.int64), ([1, 2, 2**64 - 1, 2**63 + 1], torch.uint64)],
)
def test_json_numbers_have_one_type_in_every_batch(tmp_path, source, values, dtype):
    found = batches(store_columns(tmp_path, "json", {"score": values}), source)
    assert [batch.dtype for batch in found] == [dtype, dtype]
    assert [value for batch in found for value in batch.tolist()] == values


@pytest.mark.parametrize("source", ["value", ".json:value"])
@pytest.mark.parametrize(
    "values",
    [[1, 2, "3", 4], [1, 2, 0.5, 2**53 + 1], [1, 2, True, 4], [1, 2, -1, 2**63], [[1], [2], [3, 4], [5]],
     [{"a": 1}, {"b": 2}, {}, {"a": "x"}]],
)  # fmt: skip
def test_json_values_with_no_type_in_common_arrive_as_written(tmp_path, source, values):
    found = batches(store_columns(tmp_path, "json", {"value": values}, shard_size=4), source)
    assert repr(found) == repr([values[:2], values[2:]])


def test_a_number_that_the_settled_type_cannot_hold_is_refused_with_a_remedy(tmp_path):
    values = [1] * 3000
    values[1500] = 0.5
    data = store_columns(tmp_path, "json", {"score": values}, shard_size=1000)
    with pytest.raises(DataError, match=r"(?s)int64.*001500.*0\.5.*numpy.float64"):
        batches(data, ".json:score", 1000)
    assert torch.cat(batches(data, Field(".json:score", np.float64), 1000)).tolist() == values


def test_shards_and_datasets_with_different_types_share_the_wider(tmp_path):
    halves = store_columns(tmp_path / "a", "parquet", {"score": pa.array([0.5, 1.5], pa.float32())})
    whole = store_columns(tmp_path / "b", "beside", {"score": pa.array([2**30 + 1, 3], pa.int32())})
    assert [batch.dtype for batch in batches(halves + whole, "score")] == [torch.float64] * 2
    assert (halves + whole).column("score").to_pylist() == [0.5, 1.5, 2**30 + 1, 3]

    hashes = store_columns(tmp_path / "c", "beside", {"score": [2**53 + 1, 2**53]})
    assert batches(halves + hashes, "score") == [[0.5, 1.5], [2**53 + 1, 2**53]]
    with pytest.raises(DataError, match="different types"):
        (halves + hashes).column("score")


def test_arrays_of_several_types_share_one_in_every_batch(tmp_path):
    types = ["float16", "float16", "float32", "float16"]
    write_tar(tmp_path / "0.tar", [(f"{n}.npy", npy(np.full(3, n, dtype))) for n, dtype in enumerate(types)])
    found = batches(open_dataset(tmp_path, image=False), Field(".npy"))
    assert [batch.dtype for batch in found] == [torch.float32] * 2


@pytest.mark.parametrize("container", TYPED)
@pytest.mark.parametrize("list_type", [lambda type: pa.list_(type, 3), pa.list_, pa.large_list])
def test_vectors_come_as_tensors_of_their_type(tmp_path, container, list_type):
    vectors = np.arange(12, dtype=np.float16).reshape(4, 3)
    column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), 3).cast(list_type(pa.float16()))
    data = store_columns(tmp_path, container, {"embedding": column})
    found = torch.cat(batches(data, "embedding"))
    assert found.dtype == torch.float16
    assert found.tolist() == vectors.tolist()
    given = batches(data, Field("embedding", lambda value: type(value).__name__))[0][0]
    assert given == ("ndarray" if pa.types.is_fixed_size_list(column.type) else "list")


@pytest.mark.parametrize("container", CONTAINERS)
def test_lists_of_one_shape_are_a_tensor_and_others_stay_lists(tmp_path, container):
    columns = {"boxes": [[[1, 2]], [[3, 4]], None, [[5, 6]]], "ids": [[1], [2], [3, 4], []]}
    data = store_columns(tmp_path, container, columns)
    assert torch.cat(batches(data, Field("boxes", default=0))).tolist() == [[[1, 2]], [[3, 4]], [[0, 0]], [[5, 6]]]
    assert batches(data, "ids") == [[[1], [2]], [[3, 4], []]]


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_default_widens_integers_only_if_it_must(tmp_path, container):
    data = store_columns(tmp_path, container, {"count": [1, 2, None, 4]})
    assert [batch.dtype for batch in batches(data, Field("count", default=0))] == [torch.int64] * 2
    with_nan = batches(data, Field("count", default=NAN))
    assert [batch.dtype for batch in with_nan] == [torch.float64] * 2
    assert math.isnan(with_nan[1][0])
    assert repr(batches(data, Field("count", default=None))) == "[[1, 2], [None, 4]]"


def test_captions_that_are_nan_or_lists_in_json(tmp_path):
    data = store_columns(tmp_path, "json", {"new": [NAN, ["a cat", None], "a dog", [None]]}, shard_size=4)
    old = [caption for batch in batches(data, "text") for caption in batch]
    for source in ("new", ".json:new"):
        assert batches(data, OneOf(source, "text", weights=[1, 0]), 4) == [[old[0], "a cat", "a dog", old[3]]]
    assert rows(data.where("list_contains(new, 'a dog')")) == [2]


def test_columns_that_differ_in_case_are_each_read_or_refused(tmp_path):
    data = store_columns(tmp_path, "beside", {"WIDTH": [1, 2, 3, 4], "width": [4, 3, 2, 1]})
    assert rows(data.where("WIDTH > 1").where("width > 1")) == [1, 2]
    for expression in ("WIDTH > width", "Width > 1"):
        with pytest.raises(DataError, match="WIDTH and width differ only in case"):
            data.where(expression)


@pytest.mark.parametrize("container", ["beside", "json", "parquet"])
def test_a_column_with_the_name_of_one_of_our_fields_is_had_with_a_dot(tmp_path, container):
    data = store_columns(tmp_path, container, {"index": [7, 8]})
    [(ours, theirs)] = batches(data, ("index", Field(".index")))
    assert (ours.tolist(), theirs.tolist()) == ([0, 1], [7, 8])


@pytest.mark.parametrize("texts", [[["a", "b"], ["c"]], [[{"user": "a"}], [{"user": "b"}]]])
def test_a_parquet_shards_own_texts_are_delivered(tmp_path, texts):
    assert batches(store_columns(tmp_path, "parquet", {"texts": texts}), "texts") == [texts]


def test_only_the_image_of_a_parquet_shard_becomes_rgb(tmp_path):
    mask = Image.fromarray(np.array([[0, 1], [2, 3]], np.uint8), "L")
    mask.putpalette(range(255, 243, -1))
    file = {"bytes": encode(mask, "PNG"), "path": "a.png"}
    pq.write_table(pa.table({"mask": [file], "photo": [{"bytes": jpeg(), "path": "a.jpg"}]}), tmp_path / "0.parquet")
    [([image], [found])] = batches(open_dataset(tmp_path), ("image", "mask"))
    assert (image.mode, image.size) == ("RGB", Image.open(io.BytesIO(jpeg())).size)
    assert np.asarray(found).tolist() == [[0, 1], [2, 3]]
    assert open_dataset(tmp_path, image="mask")[0]["image"].mode == "RGB"


def test_a_tuple_of_two_tokenizers_dicts_is_stacked(tmp_path):
    def tokenize(text):
        return {"ids": torch.ones(1, 4)}, {"ids": torch.zeros(1, 6), "mask": np.ones((1, 6))}

    [(first, second)] = batches(store_columns(tmp_path, "json", {"a": [1, 2]}), Field("text", tokenize))
    assert (first["ids"].shape, second["ids"].shape, second["mask"].shape) == ((2, 4), (2, 6), (2, 6))


def test_the_cache_of_json_columns_is_no_larger_than_the_tar(tmp_path, monkeypatch):
    monkeypatch.setenv("STREAMDATA_CACHE", str(tmp_path / "cache"))
    members = []
    for number in range(300):
        tags = {f"tag {number} {other}": 0.5 for other in range(10)}
        members += [*sample(number), (f"{number:06d}.json", json.dumps({"tags": tags, "n": number, **tags}))]
    tar = write_tar(tmp_path / "data/0.tar", members)
    data = open_dataset(tar).where("n < 2")
    assert [len(tags) for tags in batches(data, "tags")[0]] == [10, 10]
    assert sum(path.stat().st_size for path in (tmp_path / "cache").rglob("*")) < tar.stat().st_size


def test_deep_json_and_long_filters_work_or_are_refused(tmp_path):
    deep = json.loads("[" * 100 + "]" * 100)
    data = store_columns(tmp_path, "json", {"deep": [deep, None], "n": [1, 2]})
    assert rows(data.where("n = 2")) == [1]
    assert rows(data.where("deep IS NOT NULL")) == [0]
    assert batches(data, "deep") == [[deep]]
    assert rows(data.where(" OR ".join(f"n = {2 * n}" for n in range(900)))) == [1]
    with pytest.raises(DataError, match=r"too deeply|depth"):
        data.where(" + ".join(["n"] * 900) + " > 900")


def test_escape_codes_in_a_columns_name_are_shown_as_text(tmp_path):
    data = store_columns(tmp_path, "json", {"\x1b[2Jscore": [1]})
    with pytest.raises(ValueError, match="There is no field") as raised:
        batches(data, "zzz")
    assert "\x1b" not in str(raised.value)


def test_a_key_that_is_twice_in_the_parquet_file_beside_a_tar(tmp_path):
    write_tar(tmp_path / "0.tar", [*sample(0), *sample(1), *sample(0)])
    keys = ["000000", "000001", "000000"]
    pq.write_table(pa.table({"key": keys, "n": [1, 2, 3]}), tmp_path / "0.parquet")
    assert open_dataset(tmp_path).column("n").to_pylist() == [1, 2, 3]

    pq.write_table(pa.table({"key": sorted(keys), "n": [1, 3, 2], "same": [5, 5, 6]}), tmp_path / "0.parquet")
    assert open_dataset(tmp_path).column("same").to_pylist() == [5, 6, 5]
    with pytest.raises(DataError, match=r"0\.parquet has the key 000000 more than once"):
        open_dataset(tmp_path).column("n")


def test_a_parquet_column_with_the_name_of_a_field_goes_before_other_candidates(tmp_path):
    files = {name: [encode(Image.new("RGB", (side, side)))] for name, side in (("source_image", 3), ("image", 5))}
    pq.write_table(pa.table({**files, "txt": ["a"], "text": ["b"], "texts": [["c", "d"]]}), tmp_path / "0.parquet")
    [([image], text, texts)] = batches(open_dataset(tmp_path), ("image", "text", "texts"))
    assert (image.width, text, texts) == (5, ["b"], [["c", "d"]])


@pytest.mark.parametrize("container", TYPED)
def test_arrows_own_tensors_come_as_tensors(tmp_path, container):
    matrices = np.arange(24, dtype=np.float32).reshape(4, 2, 3)
    data = store_columns(tmp_path, container, {"matrix": pa.FixedShapeTensorArray.from_numpy_ndarray(matrices)})
    assert torch.equal(torch.cat(batches(data, "matrix")), torch.from_numpy(matrices))
