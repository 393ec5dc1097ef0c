"""Tables with awkward values and names, in every container, against plain Python."""

import csv
import json
import math
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from streamdata import Field, Loader
from streamdata.columns.engine import literal, quoted
from tests.support.tables import CONTAINERS, store_columns

TEXT_TABLES = {"jsonl": None, "csv": ",", "tsv": "\t"}
NAMES = ["score", "WIDTH", "select", "two words", 'a "quote"', "a.b", "größe", "1", "it's", "a;b", "index_"]
TEXTS = ["a cat", "007", "12:30", "1e5", "1,200", "2020-01-02", 'say "hi"', '12"', "猫", "a\nb", "a\tb", "true", "a\\"]
KINDS = {
    "integers": st.sampled_from([0, -1, 7, 2**53 + 1, -(2**63), 2**63 - 1]),
    "hashes": st.sampled_from([0, 2**63, 2**63 + 1, 2**64 - 1]),
    "floats": st.sampled_from([0.1, -2.5, 1e-300, 1e300, 1 / 3, math.nan]),
    "texts": st.sampled_from(TEXTS),
    "booleans": st.booleans(),
    "vectors": st.lists(st.sampled_from([0.5, -1.25, 1e10]), min_size=2, max_size=2),
}


@st.composite
def tables(draw, kinds):
    """The first row is filled, and its text is plain, since a text table has nothing else to show a column's type."""
    count = draw(st.integers(2, 6))
    columns = {}
    for name in draw(st.lists(st.sampled_from(NAMES), min_size=1, max_size=3, unique=True)):
        kind = draw(st.sampled_from(kinds))
        first = draw(KINDS[kind].filter(lambda value: not is_empty(value)))
        rest = draw(st.lists(st.none() | KINDS[kind], min_size=count - 1, max_size=count - 1))
        columns[name] = ["a dog" if kind == "texts" else first, *rest]
    return columns


def is_empty(value):
    return value is None or value != value


def stored(folder, container, columns):
    if container not in TEXT_TABLES:
        return store_columns(folder, container, columns)
    rows = [dict(zip(columns, values)) for values in zip(*columns.values())]
    rows = [{"key": f"{number:06d}", **row} for number, row in enumerate(rows)][::-1]
    path = folder / f"table.{container}"
    with open(path, "w", newline="", encoding="utf-8") as file:
        if container == "jsonl":
            file.writelines(json.dumps(row) + "\n" for row in rows)
        else:
            writer = csv.DictWriter(file, list(rows[0]), delimiter=TEXT_TABLES[container])
            writer.writeheader()
            writer.writerows(rows)
    return store_columns(folder, "json", {"unused": [0] * len(rows)}).join(path, on={"stem": "key"})


def batches(data, field):
    return list(Loader(data, 2, fields=field, shuffle=False, num_workers=0))


def passing(data, expression):
    return [int(stem) for stem in data.where(expression).column("stem").to_pylist()]


@pytest.mark.filterwarnings("ignore:None of the", "ignore:.*is read as text")
@pytest.mark.parametrize("container", [*CONTAINERS, *TEXT_TABLES])
@settings(max_examples=12)
@given(draw=st.data())
def test_batches_filters_and_joins_agree_with_plain_python(container, draw):
    kinds = [kind for kind in KINDS if kind != "vectors" or not TEXT_TABLES.get(container)]
    columns = draw.draw(tables(kinds))
    with tempfile.TemporaryDirectory() as folder:
        data = stored(Path(folder), container, columns)
        for name, values in columns.items():
            expected = [None if is_empty(value) else value for value in values]
            filled = [value for value in expected if value is not None]
            assert passing(data, f"{quoted(name)} IS NULL") == [n for n, value in enumerate(expected) if value is None]

            found = batches(data.where(f"{quoted(name)} IS NOT NULL"), name)
            assert len({getattr(batch, "dtype", list) for batch in found}) == 1
            assert all(torch.is_tensor(batch) != isinstance(filled[0], str) for batch in found)
            plain = [batch.tolist() if torch.is_tensor(batch) else batch for batch in found]
            assert repr([value for batch in plain for value in batch]) == repr(filled)

            if not isinstance(filled[0], list):
                with_gaps = [value for batch in batches(data, Field(name, default=None)) for value in batch]
                assert repr(with_gaps) == repr(expected)
                bound = filled[-1]
                above = [n for n, value in enumerate(expected) if value is not None and value > bound]
                assert passing(data, f"{quoted(name)} > {as_sql(bound)}") == above


def as_sql(value):
    if isinstance(value, str):
        return literal(value)
    return f"'{value}'::DOUBLE" if isinstance(value, float) else str(value)
