"""Joining a user's table to the rows of some shards, and looking up a list of keys in them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import BinaryIO

import duckdb
import numpy as np
import pyarrow as pa
from tqdm import tqdm

from streamdata.columns.engine import Engine, engine, quoted
from streamdata.columns.scanning import Scan
from streamdata.columns.tables import TableView, open_table, unreadable
from streamdata.errors import DataError
from streamdata.formats import arrow
from streamdata.order.hashing import Ints
from streamdata.shards.bound import MATCHED, BoundShard
from streamdata.storage.derived import mapped
from streamdata.storage.stored_file import StoredFile

_EXAMPLES = 3
_ROWS_AT_ONCE = 1 << 16


def write_join(
    out: BinaryIO,
    shards: Sequence[BoundShard],
    files: Sequence[StoredFile],
    on: Mapping[str, str],
    check_names: Callable[[list[str]], None],
    encoding: str | None,
) -> None:
    """Writes the table's other columns, and `MATCHED`, as an Arrow file with a batch for each shard."""
    with engine(reads_files=True) as duck:
        table = open_table(duck, files, list(on.values()), encoding)
        their_columns = [name for name in table.columns if name not in on.values()]
        check_names(their_columns)
        try:
            ours = register_keys(duck, Scan(shards, list(on), "Reading keys"))
            keys = _comparable_keys(duck, ours, table, on)
            _refuse_repeated_keys(duck, table, keys)
            others = [quoted(name) for name in their_columns]
            conditions = " AND ".join(f"ours.key_{number} = theirs.key_{number}" for number in range(len(keys)))
            named_keys = [f"{key} AS key_{number}" for number, key in enumerate(keys)]
            numbered = [f"{name} AS value_{number}" for number, name in enumerate(others)]
            selected = [f"value_{number} AS {name}" for number, name in enumerate(others)]
            result = duck.connection.sql(
                f"SELECT {', '.join([f'theirs.key_0 IS NOT NULL AS {quoted(MATCHED)}', *selected])} FROM ours "
                f"LEFT JOIN (SELECT {', '.join(named_keys + numbered)} FROM theirs) AS theirs ON {conditions} "
                "ORDER BY ours.stored"
            ).to_arrow_reader(_ROWS_AT_ONCE)
            matches = _write_by_shard(out, result, [bound.shard.count for bound in shards])
            if not matches:
                raise _no_match(duck, table, on)
        except (duckdb.Error, pa.ArrowException) as error:
            raise unreadable(table.shown, error) from None


def find_keys(scan: Scan, wanted: pa.Table) -> tuple[Ints, pa.ChunkedArray]:
    """`wanted` has each `key` once, with its `times`. Returns each row's times, and the keys that no row has."""
    [name] = scan.names
    with engine(reads_files=False) as duck:
        ours = register_keys(duck, scan)
        our_type = ours.schema.field("key_0").type
        times = np.zeros(len(ours), np.int64)
        if pa.types.is_null(our_type) or not len(wanted):
            return times, wanted["key"]
        if arrow.kind_of_key(our_type) == "number" and arrow.kind_of_key(wanted["key"].type) == "text":
            wanted = _as_numbers_if_all_are(wanted, our_type)  # As the lines of a file are text.
        if arrow.kind_of_key(our_type) != arrow.kind_of_key(wanted["key"].type):
            raise DataError(
                f"The column {name!r} holds {our_type}, such as {_examples(ours['key_0'])}, and the keys are "
                f"{wanted['key'].type}, such as {_examples(wanted['key'])}.",
                "Give keys of the column's type.",
            )
        duck.connection.register("wanted", wanted)
        found = duck.connection.sql("SELECT stored, times FROM ours JOIN wanted ON key_0 = key").to_arrow_table()
        times[found["stored"].to_numpy()] = found["times"].to_numpy()
        absent = duck.connection.sql("SELECT key FROM wanted ANTI JOIN ours ON key_0 = key").to_arrow_table()
        return times, absent["key"]


def register_keys(duck: Engine, scan: Scan) -> pa.Table:
    """As the table `ours`, of `stored`, `key_0` and so on. It is kept in files, as it may not fit in memory."""
    pieces = []
    for number, table in enumerate(scan):
        path = duck.scratch / f"keys-{number}"
        with open(path, "wb") as file:
            arrow.write_table(file, table)
        pieces.append(arrow.open_file(mapped(path)).read_all())
    columns = {"stored": pa.array(np.arange(sum(map(len, pieces))))}
    for number, name in enumerate(scan.names):
        columns[f"key_{number}"] = scan.end_to_end(pieces)[name]
    ours = pa.table(columns)
    duck.connection.register("ours", ours)
    return ours


def _as_numbers_if_all_are(wanted: pa.Table, type: pa.DataType) -> pa.Table:
    try:
        return pa.table({"key": wanted["key"].cast(type), "times": wanted["times"]})
    except pa.ArrowInvalid:
        return wanted


def _comparable_keys(duck: Engine, ours: pa.Table, table: TableView, on: Mapping[str, str]) -> list[str]:
    """Their keys, as expressions of the same kind as ours."""
    their_schema = duck.connection.sql("FROM theirs LIMIT 0").to_arrow_table().schema
    our_types = duck.connection.sql("FROM ours").types[1:]
    keys = []
    for number, (our_name, their_name) in enumerate(on.items()):
        key = quoted(their_name)
        our_column = ours[f"key_{number}"]
        our_kind = arrow.kind_of_key(our_column.type)
        their_kind = arrow.kind_of_key(their_schema.field(their_name).type)
        examples = f"{key} IS NOT NULL"
        if our_kind == "number" and their_kind == "text" and table.has_text_keys:
            examples += f" AND try_cast({key} AS DOUBLE) IS DISTINCT FROM try_cast({key} AS {our_types[number]})"
            examples = f"{examples} OR ({key} IS NOT NULL AND try_cast({key} AS DOUBLE) IS NULL)"
            if not _their_examples(duck, key, examples):
                key = f"CAST({key} AS {our_types[number]})"
                their_kind = our_kind
        if our_kind != their_kind and our_column.null_count < len(our_column):
            raise DataError(
                f"The keys differ in type: {our_name} is {our_kind} here, such as {_examples(our_column)}, and "
                f"{their_name} is {their_kind} in {table.shown}, such as {_their_examples(duck, key, examples)}.",
                "Save the table with keys of the same type.",
            )
        keys.append(key)
    return keys


def _refuse_repeated_keys(duck: Engine, table: TableView, keys: list[str]) -> None:
    """Hashes are compared first, since they take a tenth of the memory."""
    listed = ", ".join(keys)
    is_filled = " AND ".join(f"{key} IS NOT NULL" for key in keys)
    suspects = f"SELECT hash({listed}) FROM theirs WHERE {is_filled} GROUP BY ALL HAVING count(*) > 1"
    duck.connection.sql(f"CREATE TABLE suspects AS {suspects}")
    if not duck.rows("FROM suspects LIMIT 1"):
        return
    repeated = duck.rows(
        f"SELECT count(*) OVER (), {listed} FROM theirs WHERE {is_filled} AND hash({listed}) IN (FROM suspects) "
        f"GROUP BY {listed} HAVING count(*) > 1 ORDER BY {listed} LIMIT {_EXAMPLES}"
    )
    if repeated:
        examples = ", ".join(_shown(row[1] if len(keys) == 1 else row[1:]) for row in repeated)
        raise DataError(
            f"{repeated[0][0]:,} key(s) occur more than once in {table.shown}, such as {examples}.",
            "Keep one row for each key. Several captions can be a list in one cell.",
        )


def _write_by_shard(out: BinaryIO, result: pa.RecordBatchReader, counts: list[int]) -> int:
    """Returns how many rows matched."""
    matches = 0
    with pa.ipc.new_file(out, result.schema) as writer:
        for batch in tqdm(_cut(result, counts), "Joining", len(counts), unit=" shards", disable=None, delay=1):
            writer.write_batch(batch)
            matches += batch.column(MATCHED).true_count
    return matches


def _cut(result: pa.RecordBatchReader, counts: list[int]) -> Iterator[pa.RecordBatch]:
    rest = result.schema.empty_table()
    for count in counts:
        while len(rest) < count:
            rest = pa.concat_tables([rest, pa.Table.from_batches([result.read_next_batch()])])
        columns = [column.combine_chunks() for column in rest.slice(0, count).columns]
        yield pa.RecordBatch.from_arrays(columns, schema=result.schema)
        rest = rest.slice(count)
    result.read_all()  # Nothing is left, but DuckDB takes no other query until it has said so.


def _no_match(duck: Engine, table: TableView, on: Mapping[str, str]) -> DataError:
    our_name, their_name = next(iter(on.items()))
    ours = ", ".join(_shown(key) for (key,) in duck.rows(f"SELECT key_0 FROM ours LIMIT {_EXAMPLES}"))
    theirs = _their_examples(duck, quoted(their_name), f"{quoted(their_name)} IS NOT NULL")
    return DataError(
        f"No sample matches a row of {table.shown}. Here, {our_name} is such as "
        f"{ours}. There, {their_name} is such as {theirs or 'nothing'}.",
        "Check that both name the same thing, in the same spelling.",
    )


def _their_examples(duck: Engine, key: str, condition: str) -> str:
    return ", ".join(
        _shown(value) for (value,) in duck.rows(f"SELECT {key} FROM theirs WHERE {condition} LIMIT {_EXAMPLES}")
    )


def _examples(column: pa.ChunkedArray) -> str:
    return ", ".join(map(_shown, column.drop_null()[:_EXAMPLES].to_pylist()))


def _shown(key: object) -> str:
    return f"{key!r:.100}"
