"""What the names of shards say, where no side file does: their splits, and that some are missing."""

import re
from collections import defaultdict
from collections.abc import Iterable

_USUAL_SPLIT = re.compile(r"(?<![a-z])(train(?:ing)?|val(?:id(?:ation)?)?|test|dev|eval)(?![a-z])")
_HUGGING_FACE_SPLIT = re.compile(r"(?:.*/)?(\w+)-\d+-of-\d+.*\.parquet")
_ONE_OF_MANY = re.compile(r"(.*?)(\d+)([-_]of[-_])(\d{1,7})(?!\d)")


def splits_by_name(names: Iterable[str]) -> dict[str, list[str]]:
    """`train-0.tar`, `coco_train2017/0.tar` and `data/train-00000-of-00004.parquet` are all of `train`."""
    splits = defaultdict(list)
    for name in names:
        words = _USUAL_SPLIT.findall(name.lower())
        as_on_the_hub = _HUGGING_FACE_SPLIT.fullmatch(name)
        if as_on_the_hub:
            splits[as_on_the_hub[1]].append(name)
        elif words:
            splits[words[-1]].append(name)
    return splits


def gaps_among(names: Iterable[str]) -> list[str]:
    """The starts of the names that should be there, since the others say `00003-of-00004`."""
    numbers: dict[tuple[str, str, str], set[str]] = defaultdict(set)
    for name in names:
        found = _ONE_OF_MANY.match(name) if "of" in name else None
        if found:
            start, number, of, total = found.groups()
            numbers[start, of, total].add(number)

    gaps = []
    for (start, of, total), present in numbers.items():
        values = set(map(int, present))
        first = 1 if int(total) in values and 0 not in values else 0
        width = min(map(len, present))
        for value in range(first, first + int(total)):
            if value not in values:
                gaps.append(f"{start}{value:0{width}}{of}{total}")
    return gaps
