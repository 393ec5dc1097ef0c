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

    rows = _rows_of(stems, arrow.plain(table[key]).combine_chunks())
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
        with file.open() as local:
            try:
                yield pq.ParquetFile(local, pre_buffer=False)
            except (pa.ArrowException, OSError) as error:
                raise ShardError(f"{file.shown} cannot be read as Parquet: {error}") from None
    except ShardError as error:  # The usual advice would be to skip it, and it is no shard.
        raise ConfigError(error.problem, "Download it again, or move it away from its tar.") from None


def _rows_of(stems: pa.Array, keys: pa.Array) -> pa.Array:
    """For each stem, the row with that key, or null."""
    if pa.types.is_integer(keys.type):  # As when a spreadsheet has dropped the leading zeros.
        keys = keys.cast(pa.string())
        stems = pc.replace_substring_regex(stems, "^(?:.*/)?0*(.)", r"\1")
    rows = pc.index_in(stems, keys.cast(pa.string()))
    if rows.null_count:  # The tar may have been packed with its folder.
        rows = pc.coalesce(rows, pc.index_in(pc.replace_substring_regex(stems, "^.*/", ""), keys.cast(pa.string())))
    return rows
