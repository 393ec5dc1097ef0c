"""Finding shards that hold the same samples as others, so that a folder or a wildcard would give them twice."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence

from streamdata.account import Account, Harm, Reason
from streamdata.discovery.numbering import Numbered, numbered
from streamdata.discovery.templates import group_by_template, series_of
from streamdata.formats.extensions import shard_stem, shard_suffix
from streamdata.storage.folder import Folder

_BYTES_COMPARED = 4096
_SEPARATOR = re.compile(r"[ ._(-]")
_HASH = re.compile(r"-[0-9a-f]{8,}\.\w+")

_REPEATS = Reason(
    "shard(s) that repeat the samples of another",
    Harm.CERTAIN,
    "Move one of each pair away, or name the shards that you want by a pattern. To read both, list both by name.",
)

_Pair = tuple[str, str]  # A shard, and the one that it repeats.


def account_for_repeats(folder: Folder, names: Sequence[str], account: Account) -> None:
    groups = group_by_template(names)
    pairs = [
        *_in_two_forms(groups),
        *_of_two_shardings(groups),
        *_copies(folder, groups),
        *_through_two_paths(folder, names),
    ]
    for name, original in dict(pairs).items():
        account.leave(_REPEATS, f"{name}, which repeats {original}")


def _in_two_forms(groups: Sequence[list[str]]) -> Iterator[_Pair]:
    """Finds `0.tar.gz` beside `0.tar`."""
    if len({shard_suffix(group[0]) for group in groups}) < 2:
        return
    by_stem: dict[str, str] = {}
    for group in groups:
        for name in group:
            first = by_stem.setdefault(shard_stem(name), name)
            if first != name:
                yield name, first


def _of_two_shardings(groups: Iterable[list[str]]) -> Iterator[_Pair]:
    """Finds `part-0-of-3.tar` beside `part-0-of-2.tar`, as is left when data is written again into one folder."""
    first_of_set: dict[str, Numbered] = {}
    first_with_number: dict[tuple[str, str], Numbered] = {}
    for name in numbered(groups):
        first = first_of_set.setdefault(name.start, name)
        twin = first_with_number.setdefault((name.start, name.number), name)
        if int(name.total) != int(first.total):
            yield "".join(name), "".join(first)
        elif twin is not name and _HASH.fullmatch(name.end):
            yield "".join(name), "".join(twin)


def _copies(folder: Folder, groups: Sequence[list[str]]) -> Iterator[_Pair]:
    """Finds `0 (1).tar` beside `0.tar`: a name that adds something to another's, on a file that begins the same."""
    if len(groups) < 2:
        return
    series = {series_of(shard_stem(group[0])) for group in groups}
    by_stem: dict[str, str] = {}
    for group in groups:
        stem = shard_stem(group[0])
        ends = [found.start() for found in _SEPARATOR.finditer(stem) if series_of(stem[: found.start()]) in series]
        if not ends:
            continue
        by_stem = by_stem or {shard_stem(name): name for others in groups for name in others}
        pairs = [(name, by_stem[name[: ends[-1]]]) for name in group if name[: ends[-1]] in by_stem]
        if pairs and _look_alike(folder, *pairs[0]):
            yield from pairs


def _look_alike(folder: Folder, name: str, other: str) -> bool:
    try:
        if folder.stamp(name).size != folder.stamp(other).size:
            return False
        start, other_start = (b"".join(folder.chunks(one, 0, _BYTES_COMPARED)) for one in (name, other))
    except FileNotFoundError:  # It is skipped, or will be reported as missing.
        return False
    return start == other_start and any(start)  # Two tars with no members hold nothing twice.


def _through_two_paths(folder: Folder, names: Sequence[str]) -> Iterator[_Pair]:
    """Finds `latest/0.tar` beside `v2/0.tar`, where `latest` is a link to `v2`."""
    if folder.is_remote:
        return
    first_path_to: dict[str, str] = {}
    for directory in dict.fromkeys(name.rpartition("/")[0] for name in names):
        first = first_path_to.setdefault(os.path.realpath(folder.identify(directory)), directory)
        if first == directory:
            continue
        for name in names:
            within, _, last_part = name.rpartition("/")
            if within == directory:
                yield name, f"{first}/{last_part}".lstrip("/")
