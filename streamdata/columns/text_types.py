"""The type of a column of a text table. A column is converted only if that loses nothing in any row."""

import json
from collections.abc import Collection, Sequence
from enum import Enum, auto
from itertools import accumulate
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from streamdata.errors import ConfigError, warn
from streamdata.formats.arrow import as_valid_text
from streamdata.formats.values import is_empty

EXACT_IN_FLOAT = 2**53  # From here on, one float stands for several integers.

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


def column_of_json(values: list[Any], name: str, shown: str) -> pa.Array:
    """Returns JSON values as one column. NaN is null, and a single value among lists becomes a list of one."""
    values = list(map(without_nan, values))
    kinds = {type(value) for value in values} - {type(None)}
    if str in kinds and len(kinds) > 1:  # Among other values, an empty text stands for none.
        values = [None if value == "" else value for value in values]
        kinds = {type(value) for value in values} - {type(None)}
    if not kinds:
        return pa.nulls(len(values))
    if list in kinds:
        return _lists(values, name, shown)
    if dict in kinds:
        return _structs(values, name, shown)
    if kinds == {bool}:
        return pa.array(values, pa.bool_())
    if kinds == {int}:
        return whole_numbers(values)
    if kinds <= {int, float} and all(abs(value) <= EXACT_IN_FLOAT for value in values if isinstance(value, int)):
        return pa.array(values, pa.float64())
    texts = pa.array(map(_as_text, values), pa.string())
    if kinds != {str}:
        warn_of_mostly_numbers(texts, name, shown)
    return texts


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
            columns[name] = column_of_json([value for piece in pieces for value in piece.to_pylist()], name, shown)
        else:
            type = types.pop() if types else pa.null()
            columns[name] = pa.chunked_array([piece.cast(type) for piece in pieces], type)
    return pa.table(columns)


def without_nan(value: Any) -> Any:
    """Returns None for NaN, which Python writes into JSON for a value that pandas lacks."""
    return None if is_empty(value) else value


def whole_numbers(values: list[Any]) -> pa.Array:
    """Returns integers as int64, or else as uint64, or else as the text of their digits."""
    for type in (pa.int64(), pa.uint64()):
        try:
            return pa.array(values, type)
        except (OverflowError, pa.ArrowInvalid):
            continue
    return pa.array(map(_as_text, values), pa.string())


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


def _lists(values: list[Any], name: str, shown: str) -> pa.Array:
    lists: list[list[Any]] = []
    for value in values:
        if value is None:
            lists.append([])
        else:
            lists.append(value if isinstance(value, list) else [value])
    items = column_of_json([item for one in lists for item in one], name, shown)
    offsets = pa.array(accumulate(map(len, lists), initial=0), pa.int32())
    return pa.ListArray.from_arrays(offsets, items, mask=pa.array([value is None for value in values]))


def _structs(values: list[Any], name: str, shown: str) -> pa.Array:
    for value in values:
        if not isinstance(value, dict | None):
            raise ConfigError(
                f"In {shown}, the column {name!r} holds objects in some rows, and {value!r:.60} in another.",
                "Give it one kind of value in all rows, or null.",
            )
    objects = [value or {} for value in values]
    keys = list(dict.fromkeys(key for one in objects for key in one))
    if not keys:
        return pa.nulls(len(values))
    fields = [column_of_json([one.get(key) for one in objects], f"{name}.{key}", shown) for key in keys]
    names = [_as_text(key) for key in keys]
    return pa.StructArray.from_arrays(fields, names, mask=pa.array([value is None for value in values]))


def _as_text(value: Any) -> str | None:
    if value is None:
        return None
    if isinstance(value, str):
        return as_valid_text(value)
    return json.dumps(value)


def _matches(texts: pa.ChunkedArray, pattern: str) -> pa.ChunkedArray:
    return pc.match_substring_regex(texts, rf"\A(?:{pattern})\z", ignore_case=True)


def _all_match(texts: pa.ChunkedArray, pattern: str) -> bool:
    return all(pc.all(_matches(chunk, pattern), min_count=0).as_py() for chunk in texts.chunks)


def _any_match(texts: pa.ChunkedArray, pattern: str) -> bool:
    return any(pc.any(_matches(chunk, pattern)).as_py() for chunk in texts.chunks)
