"""The columns of a tar: those of the Parquet file beside it, or else the top-level keys of its JSON members."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from streamdata.account import is_many
from streamdata.errors import ConfigError, ShardError, warn
from streamdata.formats import arrow
from streamdata.shards.json_columns import JsonColumns
from streamdata.shards.shard import Shard
from streamdata.shards.table import Table
from streamdata.storage.stored_file import StoredFile

_KEY_COLUMNS = ("key", "__key__")
_MOST_DIGITS = 18  # So many fit an int64.
_MOST_SPREAD = 8  # Of counted keys, in numbers for each.


def read_columns(table: Table, beside: StoredFile | None, names: Sequence[str], shard: Shard) -> pa.Table:
    stems = _stems_of(table)
    others = [name for name in names if name != "stem"]
    if not others:
        columns = arrow.no_columns(len(stems))
    elif beside:
        columns = _columns_beside(beside, stems, others)
    else:
        columns = JsonColumns(shard).typed(others)
    return columns.append_column("stem", stems) if "stem" in names else columns


def _stems_of(table: Table) -> pa.Array:
    """Without a copy of each, as millions are needed."""
    offsets, data, samples = table.raw_stems()
    stems = pa.Array.from_buffers(pa.binary(), len(offsets) - 1, [None, pa.py_buffer(offsets), pa.py_buffer(data)])
    if samples is not None:
        stems = stems.take(np.asarray(samples))
    try:
        return stems.cast(pa.string())
    except pa.ArrowInvalid:  # Names that are not UTF-8.
        return pa.array([stem.decode(errors="replace") for stem in stems.to_pylist()], pa.string())


def names_beside(file: StoredFile) -> list[str]:
    with _opened(file) as parquet:
        return list(parquet.schema_arrow.names)


def _columns_beside(file: StoredFile, stems: pa.Array, names: Sequence[str]) -> pa.Table:
    """Those of `names` that the file has, with a row for each stem. It lists failed downloads too, in any order."""
    with _opened(file) as parquet:
        present = parquet.schema_arrow.names
        key = next((name for name in _KEY_COLUMNS if name in present), None)
        if key is None:
            raise ConfigError(
                f"{file.shown} has no column `key`, so its rows cannot be matched to the tar's samples.",
                "Add one with each sample's stem; or move the file away, and join it by another column.",
            )
        wanted = [name for name in names if name in present]
        table = parquet.read(list(dict.fromkeys([key, *wanted])), use_threads=False)

    keys = arrow.plain(table[key]).combine_chunks()
    rows = _rows_of_counted(stems, keys)
    if rows is None:
        rows = _rows_of(stems, keys)
        _refuse_ambiguous_keys(file, table, keys, rows)
    if rows.null_count:
        example = stems.filter(rows.is_null())[0]
        count = f"{rows.null_count:,} of its tar's {len(stems):,} samples"
        problem = f"{file.shown} has no row for {count}, such as {example}."
        if is_many(rows.null_count, len(stems)):
            raise ConfigError(problem, "It may be from another download. Get this tar's own, or skip the tar.")
        topic = f"unlisted {file.folder.identify()}"
        warn(f"{problem} Their columns are empty, as are those of any others like them.", once_for=topic)
    return table.select(wanted).take(rows) if wanted else arrow.no_columns(len(stems))


@contextmanager
def _opened(file: StoredFile) -> Iterator[pq.ParquetFile]:
    try:
        file.confirm_unchanged()
        with file.open() as local:
            try:
                yield pq.ParquetFile(local, pre_buffer=False)
            except (pa.ArrowException, OSError) as error:
                raise ShardError(f"{file.shown} cannot be read as Parquet: {error}") from None
    except ShardError as error:  # The usual advice would be to skip it, and it is no shard.
        raise ConfigError(error.problem, "Download it again, or move it away from its tar.") from None


def _rows_of_counted(stems: pa.Array, keys: pa.Array) -> pa.Array | None:
    """Returns each stem's row where that takes no hashing, and else None.

    That is so if the file is in the tar's order, or if its keys count up in some order, as img2dataset's do.
    """
    if stems.equals(keys):
        return arrow.from_numpy(np.arange(len(stems)))
    if keys.type != pa.string() or keys.null_count or not len(keys) or not len(stems):
        return None
    both = pa.concat_arrays([stems, keys])
    lengths = pc.min_max(pc.binary_length(both))
    if not lengths["min"].as_py() == lengths["max"].as_py() <= _MOST_DIGITS or pc.ascii_is_decimal(both).false_count:
        return None
    numbers = np.from_dlpack(both.cast(pa.int64()))
    numbers = numbers - numbers.min()
    if numbers.max() > _MOST_SPREAD * len(both):
        return None
    row_by_number = np.full(numbers.max() + 1, -1)
    row_by_number[numbers[len(stems) :]] = np.arange(len(keys))
    rows = row_by_number[numbers[: len(stems)]]
    has_repeats = np.count_nonzero(row_by_number >= 0) < len(keys)
    return None if has_repeats or rows.min() < 0 else arrow.from_numpy(rows)


def _refuse_ambiguous_keys(file: StoredFile, table: pa.Table, keys: pa.Array, rows: pa.Array) -> None:
    """Raises if the key of one of these rows is also that of another row, which has other values."""
    if pc.count_distinct(keys).as_py() == len(keys) - keys.null_count:
        return
    used = set(rows.to_pylist())
    values = [repr(row) for row in table.to_pylist()]  # As text, so that NaN equals NaN.
    for row, first in enumerate(pc.index_in(keys, keys).to_pylist()):
        if first in used and values[row] != values[first]:
            raise ConfigError(
                f"{file.shown} has the key {keys[row]} more than once, with different values.",
                "Keep one row for each key, or give the file exactly the tar's samples, in the tar's order.",
            )


def _rows_of(stems: pa.Array, keys: pa.Array) -> pa.Array:
    """For each stem, the row with that key, or null."""
    if pa.types.is_integer(keys.type):  # As when a spreadsheet has dropped the leading zeros.
        keys = keys.cast(pa.string())
        stems = pc.replace_substring_regex(stems, "^(?:.*/)?0*(.)", r"\1")
    rows = pc.index_in(stems, keys.cast(pa.string()))
    if rows.null_count:  # The tar may have been packed with its folder.
        rows = pc.coalesce(rows, pc.index_in(pc.replace_substring_regex(stems, "^.*/", ""), keys.cast(pa.string())))
    return rows
