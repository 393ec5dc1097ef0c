"""Grouping names that differ only in their digits.

A folder of 20,000 shards has two or three *templates*, such as `train-00000.tar` and `train-00000.json`. What a name
says is worked out once for each template, so that looking at every file costs next to nothing.
"""

import re
from collections import defaultdict
from collections.abc import Iterable

_TO_ZEROS = str.maketrans("123456789", "000000000")
_NUMBER = re.compile(r"[0-9]+")


def group_by_template(names: Iterable[str]) -> list[list[str]]:
    """Returns the names in groups. Those of one group have the same length, and their digits in the same places."""
    groups = defaultdict(list)
    for name in names:
        groups[name.translate(_TO_ZEROS)].append(name)
    return list(groups.values())


def series_of(name: str) -> str:
    """Returns a key that is the same for `9.tar` and `10.tar`, whose numbers have different lengths."""
    return _NUMBER.sub("0", name)
