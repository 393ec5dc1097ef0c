"""Version 1 of the grouping and of the index, which streamdata 0.1 wrote.

Old files are read by converting them to today's form here. Old states count samples under the old grouping,
so a scan that meets names with several dots also keeps the groups of `group`, in the table's `SECTION`.
That grouping made one sample of `cat.1.jpg` and `cat.2.jpg`, made a sample of a mask with its own JSON,
and looked into hidden folders.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from streamdata.formats.extensions import IMAGE_EXTENSIONS
from streamdata.shards.grouping import COMPANIONS, Group, group_by_stems, has_only_plain_names
from streamdata.shards.tar import Member

VERSION = 1
SECTION = "grouping 1"

REMEDY = (
    "if the run began with streamdata 0.1 or its index, which made other samples of these members, write out any "
    "length that the script derives from len(data) as the number that it was then"
)


def group(members: Sequence[Member]) -> list[Group]:
    """Groups members by their stems. A stem has dots only if an image shares it with a caption, a label or JSON."""
    extensions: dict[str, set[str]] = defaultdict(set)
    for name, _, _ in members:
        stem, dot, extension = name.rpartition(".")
        extensions[stem].add(dot + extension.lower())
    stems = {stem for stem, own in extensions.items() if own & IMAGE_EXTENSIONS and own & COMPANIONS}
    return group_by_stems(members, stems)


def groups_if_different(members: Sequence[Member], todays_groups: list[Group]) -> list[Group] | None:
    """Returns the groups of version 1, or None if they are the same as today's."""
    if has_only_plain_names(members):
        return None
    groups = group(members)
    if groups == todays_groups:
        return None
    return groups


def upgrade_summary(summary: dict[str, Any]) -> dict[str, Any]:
    """Converts a table's summary. The table had only the groups with an image, and counted the rest as strays."""
    samples = summary["samples"]
    return {**summary, "groups": samples, "counts": [samples, samples, summary["strays"], {}]}


def upgrade_directory_row(cells: list[Any]) -> list[Any]:
    """Converts a row of a stored index's directory, which had one count and did not give its table's version."""
    samples, size, is_plain, table_bytes = cells
    return [[samples, samples, 0, {}], size, is_plain, table_bytes, VERSION]
