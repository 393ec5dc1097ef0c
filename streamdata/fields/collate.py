"""From a value for each sample to one for the batch."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from streamdata.imaging.patches import SequenceLength

StackTensors = Callable[[list[torch.Tensor]], torch.Tensor]

_Array = torch.Tensor | np.ndarray | np.generic


@dataclasses.dataclass(frozen=True)
class Stacking:
    """Tensors and arrays are stacked, also within dicts and tuples. The rest stays a list, unless this says more."""

    numbers: bool = False  # Python's numbers become a tensor.
    dicts: bool = False  # Dicts become a dict of lists, even if they hold no arrays.
    allows_ragged: bool = False  # Values that do not match stay a list, where they would be an error.
    never: bool = False


def stack(values: list[Any], rule: Stacking, stack_tensors: StackTensors = torch.stack) -> Any:
    if rule.never or not values:
        return values
    first = values[0]
    if isinstance(first, _Array):
        return _stack_arrays(values, rule, stack_tensors)
    if isinstance(first, SequenceLength):
        return int(first)
    if rule.numbers and isinstance(first, int | float):
        return _stack_numbers(values)
    if isinstance(first, Mapping) and (rule.dicts or _holds_arrays(first)):
        if all(isinstance(value, Mapping) and value.keys() == first.keys() for value in values):
            return {key: stack([value[key] for value in values], rule, stack_tensors) for key in first}
        return _ragged(values, rule, "dicts with different keys")
    if isinstance(first, tuple | list) and first and isinstance(first[0], torch.Tensor | np.ndarray):
        if all(isinstance(value, tuple | list) and len(value) == len(first) for value in values):
            return tuple(stack(list(items), rule, stack_tensors) for items in zip(*values))
        return _ragged(values, rule, "tuples of different lengths")
    return values


def squeezed(tokens: Any) -> Any:
    """Tokenizers return a batch of one."""
    if isinstance(tokens, torch.Tensor | np.ndarray):
        return tokens[0] if tokens.ndim == 2 and len(tokens) == 1 else tokens
    if isinstance(tokens, Mapping):
        return {key: squeezed(value) for key, value in tokens.items()}
    return tokens


def _stack_arrays(values: list[Any], rule: Stacking, stack_tensors: StackTensors) -> Any:
    first = values[0]
    kind = torch.Tensor if isinstance(first, torch.Tensor) else np.ndarray | np.generic
    for value in values:
        if not isinstance(value, kind):
            return _ragged(values, rule, f"a {type(first).__name__} and a {type(value).__name__}")
        if value.shape != first.shape:
            return _ragged(values, rule, f"the shapes {tuple(first.shape)} and {tuple(value.shape)}")
    if isinstance(first, torch.Tensor):
        return stack_tensors(values)
    if first.dtype.kind not in "biufc":  # Such as texts, which no tensor holds.
        return values
    return torch.from_numpy(np.stack(values))


def _stack_numbers(values: list[Any]) -> Any:
    if not all(isinstance(value, int | float) for value in values):
        return values
    array = np.array(values)
    is_too_large = array.dtype.kind not in "bif"
    return values if is_too_large else torch.from_numpy(array)


def _holds_arrays(mapping: Mapping[Any, Any]) -> bool:
    return any(isinstance(value, _Array) for value in mapping.values())


def _ragged(values: list[Any], rule: Stacking, what: str) -> list[Any]:
    if rule.allows_ragged:
        return values
    raise ValueError(
        f"A transform gave {what}, which cannot share a batch.\nCrop or pad to one size, or pass collate_fn."
    )
