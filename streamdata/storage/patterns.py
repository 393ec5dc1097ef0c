"""Brace ranges, globs and the order of names."""

import math
import re
from fnmatch import fnmatchcase

from braceexpand import braceexpand

from streamdata.errors import ConfigError

MOST_NAMES = 2_000_000

_NUMBERS = re.compile(r"(-?\d+)\.\.(-?\d+)(?:\.\.-?(\d+))?")
_LETTERS = re.compile(r"[A-Za-z]\.\.[A-Za-z](?:\.\.-?\d+)?")
_BRACES = re.compile(rf"\{{({_NUMBERS.pattern}|{_LETTERS.pattern}|.*,.*)\}}", re.DOTALL)
_INNERMOST_BRACES = re.compile(r"\{([^{}]*)\}")
_COUNT = re.compile(r"\0(\d+)\0")
_WILDCARD = re.compile(r"[*?]|\[[^/]+\]")
_DIGITS = re.compile(r"([0-9]+)")


def is_glob(pattern: str) -> bool:
    return bool(_WILDCARD.search(pattern))


def has_braces(pattern: str) -> bool:
    return bool(_BRACES.search(pattern))


def after_slashes(path: str) -> list[int]:
    """Where each of a path's parts but the first begins."""
    return [at + 1 for at, character in enumerate(path) if character == "/"]


def expand_braces(pattern: str) -> list[str]:
    """`{08..10}` and `{a,b}`, also within each other, as a shell expands them."""
    if not has_braces(pattern):
        return [pattern]
    count = _count_names(pattern)
    if count > MOST_NAMES:
        raise ConfigError(
            f"{pattern} stands for {count:,} names, and the limit is {MOST_NAMES:,}.", "Check its ranges."
        )
    try:
        return list(braceexpand(pattern, escape=False))
    except (ValueError, RecursionError):
        raise ConfigError(f"The braces in {pattern} do not pair up.", "Close each one that is opened.") from None


def _count_names(pattern: str) -> int:
    """Without making them, as braceexpand does before it yields the first.

    From the inside out, each pair of braces is replaced by its number of choices, between two NULs.
    """
    replaced = 1
    while replaced:
        pattern, replaced = _INNERMOST_BRACES.subn(lambda braces: f"\0{_count_choices(braces[1])}\0", pattern)
    return _product_of_counts(pattern)


def _count_choices(body: str) -> int:
    numbers = _NUMBERS.fullmatch(body)
    if numbers:
        step = max(1, int(numbers[3] or 1))
        return abs(int(numbers[2]) - int(numbers[1])) // step + 1
    if _LETTERS.fullmatch(body):
        return len(list(braceexpand(f"{{{body}}}")))
    return sum(map(_product_of_counts, body.split(",")))


def _product_of_counts(text: str) -> int:
    return math.prod(map(int, _COUNT.findall(text)))


def matches(name: str, pattern: str) -> bool:
    """As in a shell: `*` stays within a folder, and `**` crosses any number of them."""

    def match(parts: list[str], rules: list[str]) -> bool:
        if not rules:
            return not parts
        if rules[0] == "**":
            return any(match(parts[skip:], rules[1:]) for skip in range(len(parts) + 1))
        if not parts or not (parts[0] == rules[0] or fnmatchcase(parts[0], rules[0])):
            return False
        return match(parts[1:], rules[1:])

    return match(name.split("/"), pattern.split("/"))


def natural_key(name: str) -> tuple[list[str | int], str]:
    """Sorts `2.tar` before `10.tar`."""
    pieces = _DIGITS.split(name.replace("/", "\0"))
    return [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)], name
