"""A user's table, as people really save it, made into a view that DuckDB can query."""

import csv
import re
import shutil
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import duckdb

from streamdata.columns.engine import Engine, cause_of, literal, quoted
from streamdata.errors import ConfigError, ShardError, warn
from streamdata.formats.text import decode_file
from streamdata.storage.stored_file import StoredFile

LARGEST_TO_RECODE = 4 << 30

_SEPARATORS = ("\t", ",", ";", "|")
_HEAD_BYTES = 1 << 20
_MOST_TITLE_ROWS = 50
_LONGEST_LINE = 16 << 20


@dataclass(frozen=True)
class TableView:
    """In queries it is called `theirs`."""

    shown: str
    columns: list[str]
    has_text_keys: bool  # Whether its keys are text only because the file has no types.


def open_table(engine: Engine, files: Sequence[StoredFile], keys: Sequence[str], encoding: str | None) -> TableView:
    """The format is told by a file's content. Several files are matched up by their columns' names."""
    shown = files[0].shown if len(files) == 1 else f"{files[0].shown} and {len(files) - 1:,} more"
    paths = [_local_copy(file, engine.scratch / f"table-{number}") for number, file in enumerate(files)]
    parquet = [path for path in paths if _head(path, 4) == b"PAR1"]
    selects = []
    has_text_keys = False
    if parquet:
        listed = ", ".join(map(literal, parquet))
        selects.append(f"SELECT * FROM read_parquet([{listed}], union_by_name=true, hive_partitioning=false)")
    for number, (file, path) in enumerate(zip(files, paths)):
        if path not in parquet:
            _recode_unless_utf8(path, file.shown, encoding)
            has_text_keys |= _load_text(engine, path, file.shown, keys, f"text_{number}")
            selects.append(_select_from_text(engine, f"text_{number}", file.shown, keys))
    try:
        engine.connection.sql(f"CREATE VIEW in_files AS {' UNION ALL BY NAME '.join(selects)}")
        columns = engine.connection.sql("FROM in_files").columns
    except duckdb.Error as error:
        raise unreadable(shown, error) from None
    renamed = _spelt_as_asked(columns, keys)
    for key in keys:
        if key not in renamed:
            raise _no_key(shown, key, columns)
    listed = ", ".join(f"{quoted(old)} AS {quoted(new)}" for old, new in zip(columns, renamed))
    engine.connection.sql(f"CREATE VIEW theirs AS SELECT {listed} FROM in_files")
    return TableView(shown, renamed, has_text_keys)


def _spelt_as_asked(names: Sequence[str], keys: Sequence[str]) -> list[str]:
    """A key's column may have its name in other letters: `URL` for `url`."""
    asked = {key.lower(): key for key in keys}
    return [asked.get(name.lower(), name) for name in names]


def unreadable(shown: str, error: Exception) -> ConfigError:
    cause = re.sub(r"""["']?/\S*/table-\d+["']?""", "the file", cause_of(error))
    return ConfigError(f"{shown} cannot be read as a table: {cause}.", "Repair it, or save it again as Parquet.")


def _local_copy(file: StoredFile, path: Path) -> Path:
    """Under a name of ours, in which DuckDB can see no pattern. The cache may drop what it has, so that is copied."""
    try:
        with file.open() as local:
            original = Path(file.path.decode(errors="surrogateescape"))
            if original != file.cache_entry.path:
                path.symlink_to(original)
                return path
            with open(path, "wb") as copy:
                local.seek(0)
                shutil.copyfileobj(local, copy)
            return path
    except ShardError as error:
        raise ConfigError(error.problem, "Check the table's path.") from None


def _head(path: Path, size: int) -> bytes:
    with open(path, "rb") as file:
        return file.read(size)


def _load_text(engine: Engine, path: Path, shown: str, keys: Sequence[str], name: str) -> bool:
    """Loads CSV, TSV or JSON lines into a table. Returns whether the file has no types."""
    head = _head(path, _HEAD_BYTES).decode("utf-8", "ignore")
    if head.startswith("PK\3\4"):
        raise ConfigError(f"{shown} is a zip file or a workbook, not a table.", "Save it as CSV or Parquet.")
    is_json = bool(re.match(r'\s*(\[\s*)?\{\s*["}]', head))
    errors = []
    for query in _json_queries(path) if is_json else _csv_queries(path, head, shown, keys):
        try:
            engine.connection.sql(f"CREATE TABLE {name} AS {query}")
            return not is_json
        except duckdb.Error as error:
            errors.append(error)
    raise unreadable(shown, errors[0])


def _select_from_text(engine: Engine, table: str, shown: str, keys: Sequence[str]) -> str:
    """Warns of a column that is text though it is mostly numbers. JSON values of mixed types become text too."""
    relation = engine.connection.sql(f"FROM {table}")
    selected = []
    for name, type in zip(relation.columns, map(str, relation.types)):
        value = f"({quoted(name)} ->> '$')" if type == "JSON" else quoted(name)
        selected.append(f"{value} AS {quoted(name)}")
        if type not in ("JSON", "VARCHAR") or name.lower() in map(str.lower, keys):
            continue
        is_odd = f"try_cast(replace({value}, ',', '.') AS DOUBLE) IS NULL"
        query = f"SELECT count({value}) FILTER ({is_odd}), count({value}), min({value}) FILTER ({is_odd}) FROM {table}"
        [(odd, filled, example)] = engine.connection.sql(query).fetchall()
        if 0 < odd <= filled / 2:
            warn(f"In {shown}, {name} is read as text: {odd:,} of its values are no numbers, such as {example!r:.60}.")
    return f"SELECT {', '.join(selected)} FROM {table}"


def _json_queries(path: Path) -> Iterator[str]:
    options = f"sample_size=-1, maximum_object_size={_LONGEST_LINE}, dateformat='none', timestampformat='none'"
    yield f"SELECT * FROM read_json({literal(path)}, {options}, hive_partitioning=false)"


def _tidy_lines(path: Path) -> None:
    """DuckDB wants one kind of line end, and no line of only spaces."""
    tidy = path.with_suffix(".tidy")
    with open(path, encoding="utf-8") as lines, open(tidy, "w", encoding="utf-8") as file:
        file.writelines(line if line.strip() else "\n" for line in lines)
    tidy.replace(path)


def _recode_unless_utf8(path: Path, shown: str, encoding: str | None) -> None:
    """DuckDB takes UTF-8, and without a byte order mark. `path` is our own link or copy, and is replaced."""
    try:
        with open(path, encoding="utf-8", newline="") as file:
            has_mark = file.read(1) == "\ufeff"
            while file.read(1 << 24):
                pass
        if not (has_mark or encoding):
            return
    except UnicodeDecodeError:
        pass
    if path.stat().st_size > LARGEST_TO_RECODE:
        raise ConfigError(f"{shown} is not plain UTF-8, and past the limit of 4 GiB for that.", "Save it as Parquet.")
    text = decode_file(path.read_bytes(), shown, encoding)
    path.unlink()
    path.write_bytes(text.encode())


def _csv_queries(path: Path, head: str, shown: str, keys: Sequence[str]) -> Iterator[str]:
    """To be tried in turn. Keys stay text, so that none loses its leading zeros."""
    lines = re.split(r"\r\n?|\n", head)
    titles, separator, header = _find_header(lines, shown, keys)
    keys = [name for name, spelt in zip(header, _spelt_as_asked(header, keys)) if spelt in keys]
    options = [f"delim={literal(separator)}", f"skip={titles}", "header=true", "comment=''", "sample_size=-1"]
    options += ["auto_type_candidates=['BOOLEAN', 'BIGINT', 'DOUBLE', 'VARCHAR']", f"max_line_size={_LONGEST_LINE}"]
    options += ["hive_partitioning=false", "types={" + ", ".join(f"{literal(key)}: 'VARCHAR'" for key in keys) + "}"]
    cells = [cell.strip('" ') for line in lines[titles + 1 : -1] for cell in line.split(separator)]
    if separator != "," and _has_cell(cells, r"-?\d+,\d+") and not _has_cell(cells, r"-?\d+\.\d+"):
        options.append("decimal_separator=','")

    named = [quoted(name) for name in header if name and name not in keys]
    selected = ", ".join([*(f"nullif(trim({quoted(key)}), '') AS {quoted(key)}" for key in keys), *named])
    quotings = ["""quote='"', escape='"'"""]
    if separator == "\t":  # Many a TSV is plain text with tabs, where a quote is only a character.
        quotings.append("quote='', escape=''")
    queries = []
    for quoting in quotings:
        queries.append(f"SELECT {selected} FROM read_csv({literal(path)}, {', '.join(options)}, {quoting})")
    yield queries[0]
    _tidy_lines(path)
    yield from queries


def _find_header(lines: list[str], shown: str, keys: Sequence[str]) -> tuple[int, str, list[str]]:
    """The first line that names the keys. Returns how many lines come before it, its separator, and its names."""
    widest: list[str] = []
    for number, line in enumerate(lines[:_MOST_TITLE_ROWS]):
        found = []
        for separator in _SEPARATORS:
            names = [
                name.strip()
                for name in next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True), [])
            ]
            widest = max(widest, names, key=len)
            if set(keys) <= set(_spelt_as_asked(names, keys)):
                found.append((separator, names))
        if found:
            separator, names = max(found, key=lambda candidate: len(candidate[1]))
            filled = [name.lower() for name in names if name]
            if len(set(filled)) < len(filled):
                raise ConfigError(f"{shown} has two columns of one name: {', '.join(names)}.", "Rename one.")
            return number, separator, names
    raise _no_key(shown, next((key for key in keys if key not in widest), keys[0]), widest)


def _has_cell(cells: list[str], pattern: str) -> bool:
    return any(re.fullmatch(pattern, cell) for cell in cells)


def _no_key(shown: str, key: str, columns: Collection[str]) -> ConfigError:
    names = [name[:60] for name in columns if name]
    if not names:
        return ConfigError(f"{shown} is empty.", "A table needs a first row that names its columns.")
    return ConfigError(
        f"{shown} has no column {key!r}. Its columns are {', '.join(names)}.",
        "If the key has another name there, give both: on={ours: theirs}.",
        command_remedy="If the key has another name there, give both: --on ours=theirs.",
    )
