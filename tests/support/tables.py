"""Shards with columns, as img2dataset writes them."""

import json
import random

import pyarrow as pa
import pyarrow.parquet as pq

from tests.support.shards import sample, write_tar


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
