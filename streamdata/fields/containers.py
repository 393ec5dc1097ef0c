"""Reaching the tensors of a batch, in whatever containers a `collate_fn` has put them.

Python's own containers are reached through their items, and every object through its attributes. So a mapping
that wraps a dict is copied with a new dict. Setting items on a copy of it would write to the dict that both share.
"""

import copy
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

import torch

_PLAIN = frozenset({str, bytes, int, float, bool, type(None)})


def tensors_in(batch: Any) -> list[torch.Tensor]:
    """Returns each tensor of a batch once."""
    found = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    map_leaves(note, batch, torch.is_tensor)
    return found


def map_leaves(function: Callable[[Any], Any], batch: Any, is_leaf: Callable[[Any], bool]) -> Any:
    """Returns `batch` with each leaf replaced by what `function` makes of it, and never changes `batch` itself.

    A container keeps its type. It is copied only if something within it is replaced.
    """
    return _Walk(function, is_leaf).visit(batch)


class _Walk:
    """One pass over a batch. What the batch holds twice is replaced once."""

    def __init__(self, function: Callable[[Any], Any], is_leaf: Callable[[Any], bool]) -> None:
        self._function = function
        self._is_leaf = is_leaf
        self._results: dict[int, Any] = {}
        self._originals: list[Any] = []  # They are kept, so that no id is given out again.

    def visit(self, value: Any) -> Any:
        if type(value) in _PLAIN:
            return value
        if id(value) in self._results:
            return self._results[id(value)]
        self._originals.append(value)
        self._results[id(value)] = value  # This ends a reference back to a container that is being visited.
        result = self._function(value) if self._is_leaf(value) else _rebuilt(value, self.visit)
        self._results[id(value)] = result
        return result


def _rebuilt(value: Any, visit: Callable[[Any], Any]) -> Any:
    """Returns a copy of `value` that holds what `visit` makes of its parts, or `value` if they are all the same."""
    is_code = callable(value) or isinstance(value, ModuleType)
    if is_code and not isinstance(value, Mapping):  # The weights of a model or transform are not part of the batch.
        return value
    attributes = _attributes_of(value)
    new_attributes = _replaced(attributes, visit)
    items = _items_of(value)
    new_items = _replaced(items or {}, visit)

    if not (new_items or new_attributes):
        if items is None and isinstance(value, Mapping):  # Its values are not in attributes, as in a mapping proxy.
            new_items = _replaced(value, visit)
        return {**value, **new_items} if new_items else value
    result = _blank(value) if items is None else _with_items(value, items, new_items)
    for name, attribute in (attributes | new_attributes).items():
        object.__setattr__(result, name, attribute)  # It may be frozen.
    return result


def _replaced(parts: Mapping[Any, Any], visit: Callable[[Any], Any]) -> dict[Any, Any]:
    """Returns the new value of each part that `visit` replaces."""
    replaced = {}
    for key, part in parts.items():
        result = visit(part)
        if result is not part:
            replaced[key] = result
    return replaced


def _items_of(value: Any) -> dict[Any, Any] | None:
    """Returns the items of one of Python's own containers by key or position, and None for any other object."""
    if isinstance(value, dict):
        return dict(value.items())
    if isinstance(value, list | tuple | deque | set | frozenset):
        return dict(enumerate(value))
    return None


def _blank(value: Any) -> Any:
    """Returns an object of the same type with no attributes. `copy.copy` fails where `__getattr__` is forwarded."""
    if isinstance(value, SimpleNamespace):
        return SimpleNamespace.__new__(type(value))
    return object.__new__(type(value))


def _with_items(container: Any, items: dict[Any, Any], new_items: dict[Any, Any]) -> Any:
    if isinstance(container, dict | list | deque):
        result = copy.copy(container)
        for key, item in new_items.items():
            result[key] = item
        return result
    make = getattr(container, "_make", type(container))  # A named tuple has `_make`.
    return make(list((items | new_items).values()))


def _attributes_of(value: Any) -> dict[str, Any]:
    """Returns what an object keeps in its `__dict__` and in its slots."""
    attributes = {}
    with suppress(AttributeError):
        attributes.update(object.__getattribute__(value, "__dict__"))
    for base in type(value).__mro__:
        if "__slots__" not in vars(base):
            continue
        for name, slot in vars(base).items():
            if isinstance(slot, MemberDescriptorType):
                with suppress(AttributeError):  # The slot is empty.
                    attributes[name] = slot.__get__(value)
    return attributes
