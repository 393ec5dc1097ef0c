"""Tables of image paths and captions: CSV and TSV, however a spreadsheet saved them, and JSON lines."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from streamdata.errors import ConfigError
from streamdata.export.pictures import is_image

PATH_NAMES = ("path", "filepath", "image_path", "file_name", "filename", "image", "image_name", "img", "file")
CAPTION_NAMES = ("caption", "captions", "text", "title", "txt", "comment", "description")

_SEPARATORS = "\t,;|"
_MOST_TITLE_ROWS = 20


class NoColumns(ConfigError):
    """A table has no column of paths, or none of captions."""


class TableRow(NamedTuple):
    path: str
    caption: str | None
    other_cells: dict[str, Any]  # By the name of their column.


class Columns(NamedTuple):
    """The names to look for, in order of preference."""

    path: Sequence[str] = PATH_NAMES
    caption: Sequence[str] = CAPTION_NAMES

    def find(self, header: Sequence[str]) -> tuple[int, int] | None:
        names = [_plain(name) for name in header]
        found = [next((names.index(n) for n in map(_plain, wanted) if n in names), None) for wanted in self]
        return None if found[0] is None or found[1] is None else (found[0], found[1])


def read_table(text: str, shown: Path, columns: Columns) -> Iterator[TableRow]:
    """Title rows above the header, empty rows, and the header where it repeats are passed over."""
    lines = list(io.StringIO(text, newline=""))
    separator, first, header, (path_at, caption_at) = _layout(lines, shown, columns)
    width = len(header)
    for number, cells in _rows(lines, first, separator, path_at, shown):
        found = columns.find(cells)
        if not any(cell.strip() for cell in cells) or found == (path_at, caption_at):
            continue
        if found and found[0] == path_at:
            raise ConfigError(f"{shown}, line {number}, is a header with other columns.", "Pack each table by itself.")
        if any(cell.strip() for cell in cells[width:]):
            raise ConfigError(
                f"{shown}, line {number}, has more cells than the header.", f"Quote a caption that holds {separator!r}."
            )
        cells += [""] * (width - len(cells))
        if not cells[path_at].strip():
            raise ConfigError(f"{shown}, line {number}, lacks its path.", "Complete it, or remove it.")
        others = {name.strip(): cells[at] for at, name in enumerate(header) if at not in (path_at, caption_at)}
        yield TableRow(cells[path_at].strip(), cells[caption_at].replace("\r\n", "\n"), others)


def read_json_lines(text: str, shown: Path, columns: Columns) -> Iterator[TableRow]:
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        if line.strip():
            try:
                record = json.loads(line.removeprefix("\ufeff"))
            except (ValueError, RecursionError) as error:
                raise ConfigError(
                    f"{shown}, line {number}, is not JSON: {error}.", "Put one object on each line."
                ) from None
            yield from read_record(record, f"{shown}, line {number}", columns)


def read_record(record: Any, where: str, columns: Columns) -> Iterator[TableRow]:
    # A record with a path alone has no caption.
    if not (isinstance(record, dict) and (found := columns.find([*record, columns.caption[-1]]))):
        raise no_columns(where, columns)
    path, captions = ([*record.values(), None][at] for at in found)
    others = {name: value for at, (name, value) in enumerate(record.items()) if at not in found}
    for caption in (captions or [None]) if isinstance(captions, list) else [captions]:
        if not (isinstance(path, str) and isinstance(caption, str | None)):
            raise ConfigError(f"{where}: the path and the caption must be text, not {path!r:.40} and {caption!r:.40}.")
        yield TableRow(path.strip(), caption, others)


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _layout(lines: list[str], shown: Path, columns: Columns) -> tuple[str, int, list[str], tuple[int, int]]:
    """The separator, the first line of data, the header's cells, and which two are wanted."""
    start = [(at, line) for at, line in enumerate(lines[:1000]) if line.strip(_SEPARATORS + " \r\n")]
    for at, line in start[:_MOST_TITLE_ROWS]:
        for separator in _SEPARATORS:
            cells = next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True))
            while cells and not cells[-1].strip():
                cells.pop()
            if found := columns.find(cells):
                return separator, at + 1, cells, found
            images = [is_image(cell.strip()) for cell in cells]
            if columns == Columns() and sorted(images) == [False, True] and at == start[0][0]:  # No header.
                return separator, at, cells, (images.index(True), images.index(False))
    raise no_columns(str(shown), columns)


def _rows(lines: list[str], first: int, separator: str, path_at: int, shown: Path) -> list[tuple[int, list[str]]]:
    is_padded = separator != "\t" and first > 0 and f"{separator} " in lines[first - 1]
    reader = csv.reader(lines[first:], delimiter=separator, strict=True, skipinitialspace=is_padded)
    usual_limit = csv.field_size_limit(2**31 - 1)
    try:
        rows = [(first + reader.line_num, cells) for cells in reader]
        if separator != "\t" or not _has_swallowed_a_row(rows, lines, first, path_at):
            return rows
    except csv.Error as error:
        if separator != "\t":
            where = f"{shown}, line {first + reader.line_num}"
            raise ConfigError(
                f"{where}, is not valid CSV: {error}.", "Double each quote inside a quoted cell."
            ) from None
    finally:
        csv.field_size_limit(usual_limit)
    # Many a TSV is plain text with tabs, where a quote is only a character.
    return [(number, line.rstrip("\r\n").split("\t")) for number, line in enumerate(lines[first:], first + 1)]


def _has_swallowed_a_row(rows: list[tuple[int, list[str]]], lines: list[str], first: int, path_at: int) -> bool:
    """Whether a quote in a TSV that seems to open a cell of several lines is only a character."""
    start = first
    for stop, cells in rows:
        if any("\t" in cell and ("\n" in cell or "\r" in cell) for cell in cells):
            if not _names_an_image(cells, path_at):  # So a row cannot be told by its path.
                return True
            later_lines = lines[start + 1 : stop]
            if any(_names_an_image(line.split("\t"), path_at) for line in later_lines):
                return True
        start = stop
    return False


def _names_an_image(cells: list[str], path_at: int) -> bool:
    return path_at < len(cells) and is_image(cells[path_at].strip())


def no_columns(where: str, columns: Columns) -> NoColumns:
    return NoColumns(
        f"{where} has no column for the path ({', '.join(columns.path)}) or for the caption "
        f"({', '.join(columns.caption)}).",
        "Name them with --path-column and --caption-column.",
    )
