"""Telling an optional source that the data lacks, as a mistyped one, from a source that few samples have."""

from collections.abc import Iterator, Sequence

import numpy as np

from streamdata.datasets.blend import Blend
from streamdata.datasets.reading import BoundRow, Record, read_records, spread
from streamdata.datasets.source import Source
from streamdata.errors import DataError, MissingFieldError, SampleError
from streamdata.formats.sources import FieldSource, name_of

# How many shards of each dataset a round of the search looks into, and at how many of their samples in all.
_ROUNDS = ((1, 4), (4, 256), (1024, 50_000))
_ROUNDS_THROUGH_THE_CACHE = ((1, 4), (4, 64), (8, 2048))  # There a sample costs a request, and a shard may a download.
_READ_AT_ONCE = 64


def require_each(sources: Sequence[FieldSource], blend: Blend) -> None:
    """Raises `DataError` if one of the sources is found in no dataset of the blend."""
    absent = absent_sources(sources, blend)
    if absent:
        names = " or ".join(repr(name_of(source)) for source in absent)
        raise DataError(
            f"No sample that was looked at has the field {names}, so that would never be delivered.",
            "Check the name, or leave it out. `streamdata info` lists the fields.",
        )


def absent_sources(sources: Sequence[FieldSource], blend: Blend) -> list[FieldSource]:
    """Returns the sources that no sample of a wide spread has. The search ends as soon as all have been seen."""
    absent = tuple(sources)
    batches = _rows_to_search(blend)
    while absent:
        rows = next(batches, None)
        if rows is None:
            break
        records = read_records(rows, absent, by_range=True)
        absent = tuple(source for number, source in enumerate(absent) if not _any_has(records, number, source))
    return list(absent)


def _any_has(records: Sequence[Record], number: int, source: FieldSource) -> bool:
    for record in records:
        try:
            record.value(number, source)
        except MissingFieldError:
            continue
        except SampleError:  # A damaged `.json` says nothing of the paths within it.
            if record.error or ":" in name_of(source):
                continue
        return True
    return False


def _rows_to_search(blend: Blend) -> Iterator[list[BoundRow]]:
    for local, cached in zip(_ROUNDS, _ROUNDS_THROUGH_THE_CACHE):
        for dataset in blend.sources:
            most_shards, most_samples = cached if dataset.uses_cache else local
            rows = _spread_of_rows(dataset, most_shards, most_samples)
            for start in range(0, len(rows), _READ_AT_ONCE):
                yield rows[start : start + _READ_AT_ONCE]


def _spread_of_rows(dataset: Source, most_shards: int, most_samples: int) -> list[BoundRow]:
    filled = np.flatnonzero((dataset.counts > 0) & ~dataset.is_skipped)
    chosen = filled[spread(len(filled), most_shards)].tolist()
    total = int(dataset.counts[chosen].sum())
    rows = []
    for number in chosen:
        count = int(dataset.counts[number])
        share = max(1, count * most_samples // total)
        rows += [(dataset.bound[number], row) for row in spread(count, share)]
    return rows
