"""The one model of a value, whether it is stored in a member, in JSON, in Parquet or in a joined table.

- NaN, null and absent are all *empty*.
- A number or a vector is NumPy's, in the type in which it was written. Those of JSON have no type, and are Python's.
- Numbers change their type only if each of them stays exactly what it was.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Numbers = NDArray[Any]

_INTEGER_TYPES = (np.dtype(np.int64), np.dtype(np.uint64))


class NumberList(np.ndarray):
    """A cell of a column of lists that may have any length. It is a list to the user's code."""


def is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, float | np.floating) and bool(value != value))


def as_python(value: Any) -> Any:
    """Returns a value as a transform gets it. Arrays stay arrays, and the rest has Python's own types."""
    if isinstance(value, NumberList | np.generic):
        return value.tolist()
    return value


def as_numbers(value: Any) -> Numbers | None:
    """Returns a number, or lists of numbers that have one shape, as an array that holds them exactly, or else None."""
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value) if value.dtype.kind in "biufc" else None
    if not isinstance(value, int | float | list):
        return None
    try:
        cells = np.array(value, object)
    except ValueError:
        return None
    types = set(map(type, cells.ravel()))
    if types == {bool}:
        return cells.astype(bool)
    if types == {float}:
        return cells.astype(np.float64)
    if types == {int}:
        return _first_exact(cells, _INTEGER_TYPES)
    if types == {int, float}:
        return exactly(cells, np.float64)
    return None


def exactly(numbers: Numbers, dtype: DTypeLike) -> Numbers | None:
    """Returns the numbers in another type, or None if that would change one of them."""
    if numbers.dtype == dtype:
        return numbers
    if "b" in (numbers.dtype.kind, np.dtype(dtype).kind):  # True is not 1.
        return None
    try:
        with np.errstate(all="ignore"):
            cast = numbers.astype(dtype)
    except OverflowError:
        return None
    if numbers.dtype.kind == cast.dtype.kind and numbers.itemsize < cast.itemsize:
        return cast
    is_same = cast.astype(object) == numbers.astype(object)  # Python compares an integer with a float exactly.
    return cast if np.all(is_same | (cast != cast)) else None


def common_type(arrays: Sequence[Numbers]) -> np.dtype[Any] | None:
    """Returns the narrowest type that holds all these numbers exactly, if there is one."""
    types = {array.dtype for array in arrays}
    candidates = [np.result_type(*types)]
    if all(dtype.kind in "iu" for dtype in types) and candidates[0].kind == "f":  # Of int64 and uint64.
        candidates = list(_INTEGER_TYPES)
    for dtype in candidates:
        if all(exactly(array, dtype) is not None for array in arrays):
            return dtype
    return None


def _first_exact(numbers: Numbers, types: Iterable[DTypeLike]) -> Numbers | None:
    for dtype in types:
        cast = exactly(numbers, dtype)
        if cast is not None:
            return cast
    return None
