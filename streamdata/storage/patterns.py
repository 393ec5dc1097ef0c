"""Brace ranges, globs and the order of names."""

import math
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from itertools import product

from streamdata.errors import ConfigError

MOST_NAMES = 2_000_000

_BRACES = re.compile(r"\{(\d{1,18}\.\.\d{1,18}(?:\.\.\d{1,18})?|[^{}]*,[^{}]*)\}")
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
    """`{08..10}` and `{a,b}`, as a shell expands them."""
    pieces = _BRACES.split(pattern)
    choices = [_choices(body) for body in pieces[1::2]]
    if (count := math.prod(len(options) for options, _ in choices)) > MOST_NAMES:
        raise ConfigError(
            f"{pattern} stands for {count:,} names, and the limit is {MOST_NAMES:,}.", "Check its ranges."
        )
    columns = [[str(option).zfill(width) for option in options] for options, width in choices]
    names = []
    for chosen in product(*columns):
        pieces[1::2] = chosen
        names.append("".join(pieces))
    return names


def _choices(body: str) -> tuple[Sequence[object], int]:
    if "," in body:
        return body.split(","), 0
    first, last, *step = body.split("..")
    padded = any(len(end) > 1 and end.startswith("0") for end in (first, last))
    direction = 1 if int(first) <= int(last) else -1
    stride = direction * max(1, int(step[0]) if step else 1)
    return range(int(first), int(last) + direction, stride), max(len(first), len(last)) if padded else 0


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
