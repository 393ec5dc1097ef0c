"""Which members of a tar make up a sample."""

from collections.abc import Sequence
from dataclasses import dataclass

from streamdata.formats.extensions import CAPTION_EXTENSIONS, IMAGE_EXTENSIONS, image_among
from streamdata.shards.tar import Member

_COMPANIONS = frozenset({*CAPTION_EXTENSIONS, ".cls", ".json"})

Group = tuple[str, dict[str, Member]]  # A stem, and its members by extension.


@dataclass(frozen=True)
class Grouping:
    samples: list[Group]
    strays: list[str]  # The first member of each group that has no image.


def group(members: Sequence[Member]) -> Grouping:
    """Groups members by stem, in order of first appearance; they need not be adjacent.

    A stem ends at the first dot of the file name, unless an image and a caption or label share a
    longer one. The k-th occurrence of a name belongs to the k-th sample of its stem.
    """
    groups: list[Group] = []
    by_stem: dict[str, dict[str, Member]] = {}
    repeats: dict[tuple[str, int], dict[str, Member]] = {}
    occurrences: dict[str, int] = {}
    dotted_stems: set[str] | None = None
    for member in members:
        name = member[0]
        base = name.rfind("/") + 1
        dot = name.find(".", base)
        if dot == base or "__MACOSX/" in name or name.endswith("Thumbs.db"):
            continue
        if dot < 0:
            dot = len(name)
        elif (last := name.rfind(".")) != dot:
            if dotted_stems is None:
                dotted_stems = _dotted_stems(members)
            dot = _longest_stem(name, dot, last, dotted_stems)
        stem, extension = name[:dot], name[dot:]
        fields = by_stem.get(stem)
        if fields is None:
            fields = by_stem[stem] = {}
            groups.append((stem, fields))
        elif extension in fields:
            turn = occurrences[name] = occurrences.get(name, 0) + 1
            if (stem, turn) not in repeats:
                groups.append((stem, repeats.setdefault((stem, turn), {})))
            fields = repeats[stem, turn]
        fields[extension] = member

    grouping = Grouping([], [])
    for stem, fields in groups:
        if image_among(tuple(fields)) is None:
            grouping.strays.append(next(iter(fields.values()))[0])
        else:
            grouping.samples.append((stem, fields))
    return grouping


def _dotted_stems(members: Sequence[Member]) -> set[str]:
    images, companions = set(), set()
    for name, _, _ in members:
        stem, dot, extension = name.rpartition(".")
        if (extension := dot + extension.lower()) in IMAGE_EXTENSIONS:
            images.add(stem)
        elif extension in _COMPANIONS:
            companions.add(stem)
    return images & companions


def _longest_stem(name: str, first_dot: int, last_dot: int, stems: set[str]) -> int:
    dot = last_dot
    for _ in range(8):  # No real extension has more parts, and a name of a million dots stays cheap.
        if dot == first_dot or name[:dot] in stems:
            return dot
        dot = name.rfind(".", 0, dot)
    return first_dot
