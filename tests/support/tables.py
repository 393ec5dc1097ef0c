"""Shards with columns, as img2dataset writes them."""

import json
import random

import pyarrow as pa
import pyarrow.parquet as pq

from streamdata import open_dataset
from tests.support.shards import jpeg, sample, write_tar


def facts(number):
    return {
        "key": f"{number:06d}",
        "uid": f"{number * 0x1234567890ABCDEF123:032x}",
        "similarity": number / 100,
        "width": 100 + 10 * (number % 5),
        "url": f"https://example.org/{number}.jpg",
    }


def write_parquet(path, rows, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), path, **options)
    return path


def write_described_shards(folder, counts, *, first=0, in_json=False):
    """The Parquet files are in another order than the tars, and list a failed download too."""
    for shard, count in enumerate(counts):
        numbers = range(first, first + count)
        first += count
        members = []
        for number in numbers:
            members += sample(number)
            members += [(f"{number:06d}.json", json.dumps(facts(number)))] if in_json else []
        write_tar(folder / f"{shard:05d}.tar", members)
        if not in_json:
            rows = [*map(facts, numbers), facts(900_000 + shard) | {"width": None}]
            write_parquet(folder / f"{shard:05d}.parquet", random.Random(shard).sample(rows, len(rows)))
    return folder


CONTAINERS = ["json", "beside", "parquet", "joined"]


def store_columns(folder, container, columns, shard_size=2):
    """Opens samples with these columns: in JSON members, beside the tars, in Parquet shards, or in a joined table.

    A column is a list or an Arrow array. Each sample's stem is its row.
    """
    count = len(next(iter(columns.values())))
    stems = [f"{number:06d}" for number in range(count)]
    table = None if container == "json" else pa.table({"key": stems} | {n: _typed(c) for n, c in columns.items()})
    (folder / "data").mkdir(parents=True)
    for shard, first in enumerate(range(0, count, shard_size)):
        numbers = range(first, min(count, first + shard_size))
        path = folder / f"data/{shard:05d}"
        if container == "parquet":
            files = [{"bytes": jpeg(), "path": None}] * len(numbers)
            pq.write_table(table.take(list(numbers)).append_column("image", [files]), path.with_suffix(".parquet"))
            continue
        members = []
        for number in numbers:
            members += sample(number, jpeg())
            if container == "json":
                document = {name: values[number] for name, values in columns.items()}
                members.append((f"{stems[number]}.json", json.dumps(document)))
        write_tar(path.with_suffix(".tar"), members)
        if container == "beside":
            pq.write_table(table.take(list(reversed(numbers))), path.with_suffix(".parquet"))
    data = open_dataset(folder / "data")
    if container != "joined":
        return data
    pq.write_table(table.take(list(reversed(range(count)))), folder / "table.parquet")
    return data.join(folder / "table.parquet", on={"stem": "key"})


def _typed(column):
    try:
        return column if isinstance(column, pa.Array) else pa.array(column)
    except OverflowError:
        return pa.array(column, pa.uint64())
