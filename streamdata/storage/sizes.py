"""Sizes in bytes, as people write them."""

import re

_UNITS = ["", "k", "m", "g", "t", "p"]


def parse_size(size: int | float | str) -> int:
    found = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d+)?) *([kmgtp]?)(i?)b?", str(size).strip().lower())
    if not found:
        raise ValueError(f"{size!r} is not a size. Give bytes, or a text such as '50GB' or '1.5 TiB'.")
    number, unit, binary = found.groups()
    return int(float(number) * (1024 if binary else 1000) ** _UNITS.index(unit))


def show_size(size: float) -> str:
    power = min(len(_UNITS) - 1, (len(str(int(size))) - 1) // 3)
    return f"{size / 1000**power:.{1 if power else 0}f} {_UNITS[power].upper()}B"
