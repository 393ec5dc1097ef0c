"""Saying what was left out of some shards, with a count and an example."""

from collections import Counter
from typing import NamedTuple

from streamdata.formats.extensions import kind_of
from streamdata.shards.table import Table

_UNREAD_IMAGES = {".heic": "HEIC", ".heif": "HEIC", ".jxl": "JPEG XL", ".jp2": "JPEG 2000", ".exr": "OpenEXR"}
_ARCHIVES = (".tar", ".tgz", ".zip")


class _LeftOut(NamedTuple):
    groups: int
    example: str
    members: dict[str, int]  # By extension.


class Oddities:
    def __init__(self) -> None:
        # Lists, so that several threads can add to them.
        self._left_out: list[_LeftOut] = []
        self._unterminated: list[str] = []
        self._rows_without_image: dict[str, int] = {}

    def add(self, shard: str, table: Table) -> None:
        if not table.is_terminated:
            self._unterminated.append(shard)
        left_out = table.counts.with_image + table.counts.without_image - table.samples
        if left_out:
            example = f"{shard}/{next(table.left_out())}" if table.version > 1 else shard
            self._left_out.append(_LeftOut(left_out, example, table.counts.members_without_image))

    def add_rows_without_image(self, shard: str, count: int) -> None:
        if count:
            self._rows_without_image[shard] = count

    def messages(self, where: str) -> dict[str, str]:
        """By topic."""
        messages = {}
        if self._left_out:
            groups = sum(shard.groups for shard in self._left_out)
            example = min(shard.example for shard in self._left_out)
            members: Counter[str] = Counter()
            for shard in self._left_out:
                members.update(shard.members)
            messages["left out"] = (
                f"{where} has {groups:,} group(s) of files with no image, which are not samples, such "
                f"as {example}. {explain(members)} `streamdata check` lists them."
            )
        if self._rows_without_image:
            messages["rows left out"] = (
                f"{where} has {sum(self._rows_without_image.values()):,} row(s) without the bytes of an image, which "
                f"are not samples, such as in {min(self._rows_without_image)}. To load them, pass image=False."
            )
        if self._unterminated:
            others = len(self._unterminated) - 1
            more = f" (nor do {others:,} more shards)" if others else ""
            messages["unterminated"] = (
                f"{min(self._unterminated)} has no end-of-archive blocks{more}. "
                "It is read, but may have been cut off between members."
            )
        return messages


def explain(members: Counter[str]) -> str:
    """Why members with these names or extensions made no sample, and what to do."""
    kinds: Counter[str] = Counter()
    for name, count in members.items():
        kinds[kind_of(name)] += count
    formats: Counter[str] = Counter()
    for extension, name in _UNREAD_IMAGES.items():
        formats[name] += kinds[extension]
    if formats.total():
        listed = " and ".join(f"{count:,} {name}" for name, count in formats.items() if count)
        return f"Among them are {listed} image(s), which streamdata cannot decode: convert them to JPEG."
    archives = sum(kinds[extension] for extension in _ARCHIVES)
    if archives:
        return f"It holds {archives:,} archives, not samples: extract them first."
    return "To load them, name the member with image=, or pass image=False."
