"""From a value for each sample to one for the batch."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from streamdata.loading.outputs import Column


def collate(column: Column, values: list[Any]) -> Any:
    if column.field in ("label", "index"):
        return torch.from_numpy(np.array(values, np.int64))
    if column.field == "texts" or not values:
        return values
    # Parsed JSON stays a list whatever it holds. An FFCV file's numbers and arrays are NumPy's.
    return stack(values) if column.transform is not None or isinstance(values[0], np.generic | np.ndarray) else values


def stack(values: list[Any]) -> Any:
    """Stacks tensors and arrays, also within dicts and tuples. Anything else stays a list."""
    first = values[0]
    if isinstance(first, torch.Tensor | np.ndarray | np.generic):
        if other := next((value.shape for value in values if value.shape != first.shape), None):
            raise ValueError(
                f"A transform gave the shapes {tuple(first.shape)} and {tuple(other)}, which cannot share a batch.\n"
                "Crop or pad to one size."
            )
        return torch.stack(values) if isinstance(first, torch.Tensor) else torch.from_numpy(np.stack(values))
    if isinstance(first, Mapping):
        return {key: stack([value[key] for value in values]) for key in first}
    if isinstance(first, tuple | list) and first and isinstance(first[0], torch.Tensor | np.ndarray):
        return tuple(stack(list(items)) for items in zip(*values, strict=True))
    return values


def squeezed(tokens: Any) -> Any:
    """Tokenizers return a batch of one."""
    if isinstance(tokens, Mapping):
        return {key: squeezed(value) for key, value in tokens.items()}
    is_batch = isinstance(tokens, torch.Tensor | np.ndarray) and tokens.ndim == 2 and len(tokens) == 1
    return tokens[0] if is_batch else tokens


def emptied(batch: Any) -> Any:
    if isinstance(batch, dict):
        return {key: emptied(value) for key, value in batch.items()}
    return tuple(map(emptied, batch)) if isinstance(batch, tuple) else batch[:0]


def map_tensors(function: Callable[[torch.Tensor], Any], batch: Any) -> Any:
    """Over what `collate` made. Its lists hold no tensors, except the list of each sample's `texts`."""
    if isinstance(batch, torch.Tensor):
        return function(batch)
    if isinstance(batch, dict):
        return {key: map_tensors(function, value) for key, value in batch.items()}
    if isinstance(batch, tuple) or (batch and isinstance(batch, list) and isinstance(batch[0], torch.Tensor)):
        return type(batch)(map_tensors(function, value) for value in batch)
    return batch
