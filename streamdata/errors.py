"""What streamdata raises and warns of."""

import difflib
import numbers
import warnings
from collections.abc import Iterable
from typing import Any


class DataError(Exception):
    """Something is wrong with the data, or with a file that describes it."""


class NotFoundError(DataError, FileNotFoundError):
    """A dataset, folder or file is not where it should be."""


class ShardError(DataError):
    """A shard is damaged, missing or not what its index says."""

    @classmethod
    def of(cls, shard: str, problem: str, remedy: str = "Download the shard again") -> "ShardError":
        return cls(f"{shard} {problem}.\n{remedy}, or go on without it: skip_shards=[{shard!r}].")


class StorageError(DataError):
    """A server or the cache failed."""


class ConfigError(DataError):
    """A registry, side file, pattern or table cannot be used as it is written."""


class StateError(DataError):
    """A saved state, or another rank, does not match this loader."""


class SampleError(DataError):
    """One sample cannot be used. A loader counts it as bad, and goes on."""


class MissingFieldError(SampleError):
    def __init__(self, field: str) -> None:
        super().__init__(field)
        self.field = field

    def __str__(self) -> str:
        return f"it has no {self.field}"


class DataWarning(UserWarning):
    """The data is usable, but not quite as expected."""

    topic: str | None = None


_topics_warned_of: dict[str, DataWarning] = {}


def warn(message: str, *, once_for: str | None = None) -> None:
    warning = DataWarning(message)
    warning.topic = once_for
    # `setdefault` is atomic, so of several threads one warns.
    if once_for is None or _topics_warned_of.setdefault(once_for, warning) is warning:
        warnings.warn(warning, stacklevel=2)


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the close matches of a mistyped word, or else all the choices."""
    choices = sorted(known)
    close = difflib.get_close_matches(word.lower(), choices)
    return f"Did you mean {' or '.join(close)}?" if close else f"The choices are {', '.join(choices)}."


def whole_number(name: str, value: Any, least: int | None = 0) -> int:
    """An argument as a plain int, which JSON can hold where NumPy's cannot."""
    if not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if least is not None and int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return int(value)
