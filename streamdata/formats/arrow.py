"""Arrow tables: in mapped files, from Python's values, and end to end."""

import json
from collections.abc import Sequence
from itertools import groupby
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray


def write_table(file: BinaryIO, table: pa.Table) -> None:
    with pa.ipc.new_file(file, table.schema) as writer:
        writer.write_table(table.combine_chunks())


def open_file(data: memoryview) -> pa.RecordBatchFileReader:
    """Its arrays point into `data`."""
    return pa.ipc.open_file(pa.py_buffer(data), options=pa.ipc.IpcReadOptions(use_threads=False))


def no_columns(rows: int) -> pa.Table:
    return pa.table({"": pa.nulls(rows)}).select([])


def array_of(values: list[Any]) -> pa.Array:
    """From JSON. Values that have no type in common become texts."""
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError, UnicodeError):
        return pa.array([_as_text(value) for value in values], pa.string())


def plain(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """In the usual form of its type, so that the same column of two files can be laid end to end."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if pa.types.is_string_view(column.type):
        return column.cast(pa.string())
    if pa.types.is_float16(column.type):
        return column.cast(pa.float32())
    return column


def concatenate_alike(tables: Sequence[pa.Table]) -> list[pa.Table]:
    """Neighbours with one schema become one table, so that what follows is done once for them all."""
    longer_tables = []
    for schema, group in groupby(tables, lambda table: table.schema):
        alike = list(group)
        if len(schema):
            longer_tables.append(pa.concat_tables(alike))
        else:  # Arrow would lose the rows.
            longer_tables.append(no_columns(sum(map(len, alike))))
    return longer_tables


def concatenate(columns: Sequence[pa.ChunkedArray]) -> pa.ChunkedArray:
    """Takes the widest of their types. Raises `TypeError` if there is none."""
    types = {column.type for column in columns} or {pa.null()}
    try:
        schemas = [pa.schema({"": type}) for type in types]
        widest = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
        chunks = []
        for column in columns:
            chunks += (column if column.type == widest else column.cast(widest, safe=False)).chunks
    except pa.ArrowException:
        raise TypeError(" and ".join(sorted(str(type) for type in types - {pa.null()}))) from None
    return pa.chunked_array(chunks, widest)


def kind_of_key(type: pa.DataType) -> str:
    """Keys of one kind can be compared."""
    if pa.types.is_string(type) or pa.types.is_large_string(type) or pa.types.is_string_view(type):
        return "text"
    if pa.types.is_integer(type) or pa.types.is_floating(type) or pa.types.is_decimal(type):
        return "number"
    if pa.types.is_binary(type) or pa.types.is_large_binary(type) or pa.types.is_fixed_size_binary(type):
        return "bytes"
    return str(type)


def _as_text(value: Any) -> str | None:
    if value is None:
        return None
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text.encode(errors="replace").decode()  # JSON may hold half a surrogate pair.


def true_rows(flags: pa.Array | pa.ChunkedArray) -> NDArray[np.int64]:
    """An empty value is not true. `to_numpy` is avoided, since it spends half a second on importing pandas."""
    return np.from_dlpack(pc.indices_nonzero(flags)).view(np.int64)
