"""The type of a column of a text table. A column is converted only if that loses nothing in any row."""

from collections.abc import Collection, Sequence
from enum import Enum, auto
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from streamdata.errors import ConfigError, warn
from streamdata.formats.json_types import EXACT_IN_FLOAT, column_of_json
from streamdata.formats.values import is_empty

_DIGITS_OF_A_FLOAT = 17
_SPACES = " \t\xa0"
_EMPTY = r"|[-+]?nan|null|none|na|<na>|#n/a|\\n"  # As programs write an absent number.
_WHOLE = r"(?:0|[1-9]\d*)"
_INTEGER = r"0|-?[1-9]\d*"
_FLOAT = rf"[-+]?(?:(?:{_WHOLE}(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?|inf|infinity)"
_LIKE_A_NUMBER = r"[-+−(]?[$€£]?[.,]?\d[\d.,' \x{a0}\x{202f}]*(?:e[-+]\d+)?[%$€£)]?"


class Commas(Enum):
    """What a table shows of how it uses commas in numbers."""

    SEPARATE = auto()  # They part its cells, so "3,17" is as likely a list as a fraction.
    UNKNOWN = auto()
    DECIMAL = auto()  # They are likely to be decimal marks, so "1.200" may be thousands.


def use_of_commas(cells: pa.Table, separators: Collection[str]) -> Commas:
    if ";" in separators:
        return Commas.DECIMAL
    if "," in separators:
        return Commas.SEPARATE
    for column in cells.columns:
        if _all_match(column, r"[-+\d.,\s]*") and _any_match(column, r".*,(?:\d\d?|\d{4,})\s*|\s*-?0,.*"):
            return Commas.DECIMAL
    return Commas.UNKNOWN


def column_of_cells(cells: pa.ChunkedArray, name: str, shown: str, commas: Commas) -> pa.ChunkedArray:
    """Returns the cells of a CSV column as booleans, integers or floats if all are such, and otherwise as they are."""
    if cells.null_count == len(cells):
        return pa.chunked_array([pa.nulls(len(cells))])
    if not _all_match(cells, rf"[{_SPACES}]*(?:{_EMPTY}|true|false|{_FLOAT}|[-+]?\d[\d.,]*)[{_SPACES}]*"):
        warn_of_mostly_numbers(cells, name, shown)
        return cells
    values = pc.utf8_trim(cells, _SPACES)
    values = pc.if_else(_matches(values, _EMPTY), None, values)
    if values.null_count == len(values):
        is_surely_empty = _all_match(cells, r"\s*(?:nan|null|)\s*")  # "NA" alone is also a country.
        return pa.chunked_array([pa.nulls(len(cells))]) if is_surely_empty else cells
    if _all_match(values, "true|false"):
        return pc.equal(pc.utf8_lower(values), "true")
    numbers = _numbers(_with_plain_points(values, name, shown, commas))
    if numbers is not None:
        return numbers
    warn_of_mostly_numbers(values, name, shown)
    return cells


def column_of_records(values: list[Any], name: str, shown: str) -> pa.Array:
    """Returns the values of a key in a JSON table as one column, and warns if a few texts spoil its numbers."""
    column = column_of_json(values, name, shown)
    if column.type == pa.string() and not all(isinstance(value, str) or is_empty(value) for value in values):
        warn_of_mostly_numbers(column, name, shown)
    return column


def concatenate_json(blocks: Sequence[pa.Table], shown: str) -> pa.Table:
    """Lays blocks of JSON rows end to end. Each key of any row is a column, with one type for all rows."""
    columns = {}
    for name in dict.fromkeys(name for block in blocks for name in block.column_names):
        pieces: list[pa.Array] = []
        for block in blocks:
            is_there = block.schema.get_field_index(name) >= 0
            pieces += block[name].chunks if is_there else [pa.nulls(len(block))]
        types = {piece.type for piece in pieces} - {pa.null()}
        if len(types) > 1:
            columns[name] = column_of_records([value for piece in pieces for value in piece.to_pylist()], name, shown)
        else:
            type = types.pop() if types else pa.null()
            columns[name] = pa.chunked_array([piece.cast(type) for piece in pieces], type)
    return pa.table(columns)


def warn_of_mostly_numbers(texts: pa.Array | pa.ChunkedArray, name: str, shown: str) -> None:
    """Warns of a column that stays text though it was probably meant as numbers."""
    filled = len(texts) - texts.null_count
    numbers = texts.filter(_matches(texts, rf"\s*(?:{_LIKE_A_NUMBER})\s*"))
    if not filled or len(numbers) < filled / 2:
        return
    odd = texts.filter(pc.invert(_matches(texts, rf"\s*(?:{_FLOAT}|\d+)\s*")))
    if len(odd):
        example = odd[0].as_py()
        warn(f"In {shown}, {name} is read as text: {len(odd):,} of its values are no numbers, such as {example!r:.60}.")


def _numbers(values: pa.ChunkedArray) -> pa.ChunkedArray | None:
    if _all_match(values, _INTEGER):
        for type in (pa.int64(), pa.uint64()):
            try:
                return values.cast(type)
            except pa.ArrowInvalid:
                continue
        return None
    # Without such a sign of a float, "+49" is rather a dialling code, and "12e45" a hash.
    if not (_all_match(values, _FLOAT) and _any_match(values, r".*(?:\.|e[-+]|inf).*")):
        return None
    numbers = values.cast(pa.float64())
    if _any_match(values.filter(pc.is_inf(numbers)), r".*\d.*"):
        return None
    long = values.filter(pc.greater(pc.binary_length(values), 15))
    integers = long.filter(_matches(long, r"[-+]?\d+")).cast(pa.float64())
    if pc.any(pc.greater_equal(pc.abs(integers), float(EXACT_IN_FLOAT))).as_py():
        return None
    # With an exponent, more digits are a format's padding, as from numpy.savetxt.
    if _any_match(long, rf"[-+0.]*[1-9](?:\.?\d){{{_DIGITS_OF_A_FLOAT - 1},}}\.?[1-9]0*"):
        return None
    return numbers


def _with_plain_points(values: pa.ChunkedArray, name: str, shown: str, commas: Commas) -> pa.ChunkedArray:
    """Drops the marks between thousands, and makes a decimal comma a point, if the column fits only one reading."""
    marked = values.filter(pc.match_substring_regex(values, "[.,]" if commas == Commas.DECIMAL else ","))
    if not len(marked):
        return values
    has_decimal_points = _all_match(values, rf"{_FLOAT}|[-+]?[1-9]\d{{0,2}}(?:,\d{{3}})+(?:\.\d+)?")
    has_decimal_commas = _all_match(values, rf"[-+]?(?:{_WHOLE}|[1-9]\d{{0,2}}(?:\.\d{{3}})+)(?:,\d+)?(?:e[-+]\d+)?")
    if has_decimal_points and has_decimal_commas:
        raise ConfigError(
            f"In {shown}, the column {name!r} has {marked[0].as_py()!r}, which may be thousands or a fraction.",
            "Save the table with commas between its cells, decimal points, and no marks between thousands.",
        )
    if has_decimal_points:
        return pc.replace_substring(values, ",", "")
    if has_decimal_commas and commas != Commas.SEPARATE:
        return pc.replace_substring(pc.replace_substring(values, ".", ""), ",", ".")
    return values


def _matches(texts: pa.ChunkedArray, pattern: str) -> pa.ChunkedArray:
    return pc.match_substring_regex(texts, rf"\A(?:{pattern})\z", ignore_case=True)


def _all_match(texts: pa.ChunkedArray, pattern: str) -> bool:
    return all(pc.all(_matches(chunk, pattern), min_count=0).as_py() for chunk in texts.chunks)


def _any_match(texts: pa.ChunkedArray, pattern: str) -> bool:
    return any(pc.any(_matches(chunk, pattern)).as_py() for chunk in texts.chunks)
