"""The keys that `select_keys(column=)` takes: in memory, as DataComp's array of uids, or in a file."""

import hashlib
import io
import os
from collections.abc import Iterable
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from streamdata.columns.engine import engine, quoted
from streamdata.columns.tables import open_table, unreadable
from streamdata.errors import ConfigError
from streamdata.formats import arrow
from streamdata.formats.text import decode_file, filled_lines
from streamdata.storage.stored_file import StoredFile

_TABLES = (".parquet", ".csv", ".tsv", ".jsonl", ".ndjson")
_UID_DIGITS = 32


def keys_in_memory(keys: Iterable[Any]) -> pa.Table:
    """A table with each `key` once, and the `times` that its samples are taken."""
    if isinstance(keys, np.ndarray) and keys.dtype.names:
        return _counted(_uids(keys), keeps_repeats=True)
    if isinstance(keys, pa.Array | pa.ChunkedArray):
        return _counted(keys)
    listed = keys.tolist() if hasattr(keys, "tolist") else list(keys)
    lines_cut = [key.rstrip("\r\n").removeprefix("\ufeff") if isinstance(key, str) else key for key in listed]
    try:
        return _counted(pa.array([key for key in lines_cut if key != ""]))
    except (pa.ArrowException, OverflowError) as error:
        raise TypeError(f"The keys must be of one type, such as all texts or all numbers: {error}.") from None


def keys_in_files(files: list[StoredFile], column: str, encoding: str | None) -> pa.Table:
    keys = _read_keys(files, column, encoding)
    if not len(keys):
        raise ConfigError(f"{files[0].shown} has no keys.", "If it was cut short, write or download it again.")
    return keys


def _read_keys(files: list[StoredFile], column: str, encoding: str | None) -> pa.Table:
    """A table's column of that name, a `.npy` array, or a key on each line."""
    if os.fspath(files[0].name).lower().removesuffix(".gz").endswith(_TABLES):
        with engine(reads_files=True) as duck:
            table = open_table(duck, files, [column], encoding)
            try:
                return _counted(duck.connection.sql(f"SELECT {quoted(column)} FROM theirs").to_arrow_table()[0])
            except duckdb.Error as error:
                raise unreadable(table.shown, error) from None
    contents = [_read(file, encoding) for file in files]
    if isinstance(contents[0], np.ndarray):
        return keys_in_memory(np.concatenate(contents))
    return keys_in_memory(line.strip() for lines in contents for line in lines)


def _read(file: StoredFile, encoding: str | None) -> Any:
    with file.open() as local:
        local.seek(0)
        data = local.read()
    if not (data.startswith(b"\x93NUMPY") or file.name.lower().endswith(".npy")):
        return filled_lines(decode_file(data, file.shown, encoding))
    try:
        array = np.lib.format.read_array(io.BytesIO(data), allow_pickle=False).ravel()
    except Exception as error:  # A damaged header raises errors of every type.
        raise ConfigError(
            f"{file.shown} cannot be read as an array: {error}.",
            "Save texts, numbers or DataComp's dtype 'u8,u8' with numpy.save. Objects are never unpickled.",
        ) from None
    return np.char.decode(array) if array.dtype.kind == "S" else array


def _uids(pairs: np.ndarray) -> pa.Array:
    """DataComp keeps the 32 hexadecimal digits of a uid as two numbers."""
    names = pairs.dtype.names or ()
    if len(names) != 2 or any(pairs.dtype[name].kind != "u" for name in names):
        raise TypeError(f"An array of records must have DataComp's dtype 'u8,u8', not {pairs.dtype}.")
    digits = np.stack([pairs[name] for name in names], axis=1).astype(">u8").tobytes().hex().encode()
    offsets = np.arange(len(pairs) + 1, dtype=np.int64) * _UID_DIGITS
    return pa.Array.from_buffers(pa.large_string(), len(pairs), [None, pa.py_buffer(offsets), pa.py_buffer(digits)])


def _counted(keys: pa.Array | pa.ChunkedArray, *, keeps_repeats: bool = False) -> pa.Table:
    """Only in DataComp's subsets does a key that is listed twice stand for a sample that is seen twice."""
    if not isinstance(keys, pa.ChunkedArray):
        keys = pa.chunked_array([keys])
    if keys.null_count == len(keys):
        return pa.table({"key": pa.array([], pa.string()), "times": pa.array([], pa.int64())})
    counted = arrow.plain(keys).drop_null().value_counts()
    times = counted.field("counts") if keeps_repeats else pa.array(np.ones(len(counted), np.int64))
    return pa.table({"key": counted.field("values"), "times": times})


def version_of(wanted: pa.Table) -> str:
    """Stands for the keys in the name of a cached result."""
    file = io.BytesIO()
    arrow.write_table(file, wanted)
    return hashlib.blake2b(file.getbuffer(), digest_size=16).hexdigest()
