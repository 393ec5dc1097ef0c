"""The batch of a rank that has no samples at some step.

It must have the structure that the loop expects, and only collating real samples shows that structure. So a sample
is collated twice, in batches of two lengths. Whatever differs in size between the two holds rows, along whichever
dimension. The empty batch copies the structure, and none of the values.
"""

import copy
from collections import deque
from collections.abc import Mapping
from numbers import Number
from typing import Any

import numpy as np
import torch

PROBE_LENGTHS = (2, 6)  # Even, since a `collate_fn` may pair its samples.

_DEEPEST = 16  # A batch may refer to itself.


def emptied(short: Any, long: Any, other: Any, *, keeps_numbers: bool, depth: int = 0) -> Any:
    """Returns a batch in the structure of `short`, in which every tensor has no elements, and every list no rows.

    `short` and `long` are batches of copies of one sample. `other` is a batch of another sample, and shows which
    keys of a dict depend on the sample. Numbers become 0, unless they are known not to come from a sample.
    """

    def inner(*values: Any) -> Any:
        return emptied(*values, keeps_numbers=keeps_numbers, depth=depth + 1)

    if isinstance(short, str | bytes | bytearray):
        return short[:0]
    if isinstance(short, Number | np.generic):
        return short if keeps_numbers else type(short)()
    if short is long:  # It was not made from the samples, as a dtype or a tokenizer is not.
        return short
    if type(short) is not type(long) or depth > _DEEPEST:
        return None
    if type(other) is not type(short):
        other = short

    if isinstance(short, torch.Tensor):
        return _empty_tensor(short, long)
    if isinstance(short, np.ndarray):
        return np.zeros(_empty_shape(short.shape, long.shape), short.dtype)
    if isinstance(short, set | frozenset | deque):
        return type(short)()
    if isinstance(short, list | tuple):
        return _like_sequence(short, _empty_items(short, long, other, inner))
    if isinstance(short, dict):
        result = copy.copy(short)
        result.clear()
        for key in short:
            if key in long and key in other:
                result[key] = inner(short[key], long[key], other[key])
        return result
    return _empty_object(short, long, other, inner)


def _empty_tensor(short: torch.Tensor, long: torch.Tensor) -> torch.Tensor:
    shape: tuple[int, ...] = (0,)
    if not short.is_nested:
        shape = _empty_shape(short.shape, long.shape)
    return torch.zeros(shape, dtype=short.dtype, device=short.device)


def _empty_shape(short: tuple[int, ...], long: tuple[int, ...]) -> tuple[int, ...]:
    """Empties the dimensions that grow with the batch. If none does, it empties the first."""
    if not short:
        return ()
    if short == long or len(short) != len(long):
        return (0, *short[1:])
    return tuple(size if size == other_size else 0 for size, other_size in zip(short, long))


def _empty_items(short: Any, long: Any, other: Any, inner: Any) -> list[Any]:
    if not len(short) == len(long) == len(other):
        return []
    return [inner(*items) for items in zip(short, long, other)]


def _like_sequence(sequence: Any, items: list[Any]) -> Any:
    if hasattr(sequence, "_make"):  # A named tuple.
        return sequence._make(items)
    if isinstance(sequence, tuple):
        return tuple(items)
    return items


def _empty_object(short: Any, long: Any, other: Any, inner: Any) -> Any:
    """Empties the attributes of a dataclass, of a mapping that wraps a dict, or of a batch class of the user's."""
    names = list(getattr(short, "__dict__", ()))
    for base in type(short).__mro__:
        names += [name for name in vars(base).get("__slots__", ()) if not name.startswith("__")]
    if not names and isinstance(short, Mapping):
        return inner(dict(short), dict(long), dict(other))
    if not names:
        return None
    result = copy.copy(short)
    for name in names:
        values = [getattr(batch, name, None) for batch in (short, long, other)]
        object.__setattr__(result, name, inner(*values))  # It may be frozen.
    return result
