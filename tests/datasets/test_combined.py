"""Mixes and sums: filtering nested ones, splitting those that repeat, and the names of their classes."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from torch.utils.data import random_split

from streamdata import DataError, Loader, mix, open_dataset
from tests.support.shards import jpeg, write, write_shards
from tests.support.tables import write_parquet


@pytest.fixture
def parts(tmp_path):
    return [open_dataset(write_shards(tmp_path / str(first), [20], first=first)) for first in (0, 20, 40)]


def labels(data):
    return sorted(data[index]["label"] for index in range(len(data)))


@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize("how", ["where", "keys", "column", "join"])
def test_a_nested_mix_is_curated_as_its_parts_would_be(parts, tmp_path, how, is_saved):
    stems = [f"{number:06d}" for number in range(0, 60, 4)]
    table = write_parquet(tmp_path / "table.parquet", [{"stem": stem, "a": 1} for stem in stems])
    curate = {
        "where": lambda data: data.where("CAST(stem AS INTEGER) % 4 = 0"),
        "keys": lambda data: data.select_keys(stems),
        "column": lambda data: data.select_keys(stems, column="stem"),
        "join": lambda data: data.join(table, "stem", missing="drop"),
    }[how]
    nested = mix(parts[:2], repeats=[2, 1]) + parts[2]
    if is_saved:
        nested.save(tmp_path / "a.subset")
        nested = open_dataset(tmp_path / "a.subset")
    assert labels(curate(nested)) == sorted([*range(0, 60, 4), *range(0, 20, 4)])


@pytest.mark.parametrize(
    "repeated",
    [
        lambda a, b: mix([a, b], repeats=[2, 1]),
        lambda a, b: mix([a, b], weights=[9, 1]),
        lambda a, b: mix([a, b], length=10**12),
        lambda a, b: mix([a, a]),
        lambda a, b: a + a,
        lambda a, b: a[:5] + b + a[:3],
        lambda a, b: a.select([0, 1, 2, 3, 4, 0]),
    ],
)
def test_a_part_that_shares_a_sample_with_the_rest_is_refused(parts, repeated):
    data = repeated(*parts[:2])
    for part in (slice(3), slice(3, None)):
        with pytest.raises(DataError, match="Slice or split each dataset first"):
            data[part]
    assert len(data[:]) == len(data)


def test_a_random_split_is_refused_only_if_its_parts_share_a_sample(parts):
    a, b, _ = parts
    with pytest.raises(DataError, match="more than once"):
        Loader(random_split(mix([a, b], repeats=[3, 2]), [99, 1])[1])
    with pytest.raises(DataError, match="more than once"):
        Loader(random_split(a + a, [39, 1])[1])
    assert len(Loader(random_split(mix([a, b]), [30, 10])[1]).dataset) == 10
    assert labels((a[10:] + a[:10])[:10]) == list(range(10, 20))
    assert labels((a + a + b)[40:]) == list(range(20, 40))


def with_classes(folder, names):
    write(write_shards(folder, [2]) / "classnames.txt", "\n".join(names))
    return open_dataset(folder)


def parquet_files(folder):
    for number, names in enumerate([["cat", "dog"], ["bus", "dog"]]):
        features = {"label": {"_type": "ClassLabel", "names": names}}
        table = pa.table({"image": [jpeg()] * 2, "label": [0, 1]})
        table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
        pq.write_table(table, folder / f"{number}.parquet")
    return open_dataset(folder)


@pytest.mark.parametrize("kind", ["sum", "mix", "saved", "parquet"])
def test_labels_with_two_meanings_are_refused_when_they_are_asked_for(tmp_path, kind):
    if kind == "parquet":
        data = parquet_files(tmp_path)
    else:
        pets, vehicles = with_classes(tmp_path / "a", ["cat", "dog"]), with_classes(tmp_path / "b", ["bus", "car"])
        data = mix([pets, vehicles]) if kind == "mix" else pets + vehicles
    if kind == "saved":
        data.save(tmp_path / "a.subset")
        data = open_dataset(tmp_path / "a.subset")
    with pytest.raises(DataError, match=r"Label 0 is 'cat' in .*, and 'bus' in"):
        Loader(data, 2, fields=("image", "label"))
    assert data.classes is None and "label" not in data[0]
    assert len(list(Loader(data, 2, fields="key", num_workers=0))) == 2


def test_labels_are_delivered_if_the_class_names_agree(tmp_path):
    data = with_classes(tmp_path / "a", ["cat", "dog"]) + with_classes(tmp_path / "b", ["cat", "dog"])
    assert data.classes == ["cat", "dog"]
    assert labels(data) == [0, 0, 1, 1]
