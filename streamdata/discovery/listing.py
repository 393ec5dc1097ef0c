"""Which shards a location holds, from one listing and its side files."""

import os
import posixpath
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace

from streamdata.discovery.location import (
    FFCV_NAME,
    PARQUET_NAME,
    TAR_NAME,
    Location,
    empty_folder,
    is_shard_name,
    missing_folder,
)
from streamdata.discovery.naming import gaps_among, splits_by_name
from streamdata.discovery.side_files import SideFiles
from streamdata.errors import ConfigError, NotFoundError, ShardError, suggest, warn
from streamdata.formats.sources import Places
from streamdata.shards import index
from streamdata.shards.beside import ABSENT, ParquetBeside
from streamdata.shards.ffcv import looks_like_ffcv
from streamdata.shards.ffcv_shard import FfcvShard
from streamdata.shards.shard import Shard
from streamdata.shards.skipped_shard import RememberedIndex, SkippedShard
from streamdata.shards.table import SampleRule
from streamdata.shards.tar_index import TarIndex
from streamdata.shards.tar_shard import TarShard
from streamdata.storage.cache import Cache
from streamdata.storage.folder import Folder, Listing
from streamdata.storage.patterns import is_glob, matches, natural_key
from streamdata.storage.retry import AccessDenied
from streamdata.storage.stored_file import StoredFile
from streamdata.storage.urls import is_http, redact


@dataclass(frozen=True)
class ShardListing:
    folder: Folder
    names: list[str]  # In dataset order. Some may be promised, but not there.
    listing: Listing | None
    side_files: SideFiles

    def file(self, name: str, cache: Cache) -> StoredFile:
        self._check_present(name)
        return StoredFile(self.folder, name, cache, (self.listing or {}).get(name))

    def shard(self, name: str, rule: SampleRule, cache: Cache) -> Shard:
        """A tar shard still has to be counted. A file with another name is known by its content."""
        file = self.file(name, cache)
        if PARQUET_NAME.fullmatch(name):
            from streamdata.shards.parquet_shard import ParquetShard  # With it, pyarrow.

            return ParquetShard(file, rule)
        if not TAR_NAME.fullmatch(name):
            with file.open() as local:
                if FFCV_NAME.fullmatch(name) or looks_like_ffcv(os.pread(local.fileno(), 2, 0)):
                    return FfcvShard(file)
        stored = self.side_files.stored.get(name)
        claim = self.side_files.claims.get(name)
        return TarShard(TarIndex(file, rule, stored, claim), self._beside(name, cache))

    def skipped_shard(self, name: str, rule: SampleRule, cache: Cache, count: int | None) -> Shard:
        """Without a `count` from the user, it has the one that an index or a side file remembers."""
        file = StoredFile(self.folder, name, cache)
        stored = self.side_files.stored.get(name)
        if count is None:
            count = self._remembered_count(file, rule)
        if count is None and self.listing is not None and name not in self.listing:
            warn(f"skip_shards names {file.shown}, of which there is no trace. It is taken for a lost shard.")
        return SkippedShard(RememberedIndex(file, count, rule, stored), self._beside(name, cache))

    def places(self, name: str, asked: Places) -> Places:
        label = self.side_files.labels.get(name)
        return asked.over(Places(label=label)) if label else asked

    def _beside(self, name: str, cache: Cache) -> ParquetBeside:
        parquet = re.sub(r"(?i)\.(tar(\.\w+)?|t[gbx]z2?)$", "", name) + ".parquet"
        if self.listing is None:
            return ParquetBeside(StoredFile(self.folder, parquet, cache), is_certain=False)
        if parquet in self.listing:
            return ParquetBeside(StoredFile(self.folder, parquet, cache, self.listing[parquet]), is_certain=True)
        return ABSENT

    def _remembered_count(self, file: StoredFile, rule: SampleRule) -> int | None:
        if file.name in self.side_files.stored:
            return self.side_files.stored[file.name].rows[file.name].counts.under(rule)
        if file.name in self.side_files.claims:
            return self.side_files.claims[file.name].samples
        table = index.last_table(file)
        return table.counts.under(rule) if table else None

    def _check_present(self, name: str) -> None:
        if self.listing is None or name in self.listing:
            return
        with suppress(OSError):  # A listing leaves out hidden files.
            self.folder.stamp(name)
            return
        shown = self.folder.show(name)
        if not (promiser := self.side_files.promised.get(name)):
            raise ShardError.of(shown, "is missing", "Check the path, download the shard")
        remedy = f"Download it, name the shards that you have by the pattern {self.folder.show('*.tar')}"
        raise ShardError.of(shown, f"is missing, though {promiser} lists it", remedy)


def list_shards(
    location: Location,
    split: str | None,
    *,
    gone: Callable[[Collection[str]], list[str]] | None = None,
    keep: Callable[[str], object] | None = None,
    all_splits: bool = False,
    use_index: bool = True,
) -> ShardListing:
    """Lists a location.

    Args:
        gone: Given the names listed, those of removed shards that keep their place in the order.
        keep: Which of a whole folder's files to take. By default its tars, or else its Parquet files of images.
        all_splits: Whether no `split` means all of them, rather than an error if there are several.
        use_index: Whether a stored index is believed.
    """
    folder = location.folder
    patterns = location.patterns
    shared = location.shared
    if shared and patterns and not split:
        if shared.found is None:
            whole = list_shards(shared.whole, None, gone=gone, use_index=use_index)
            shared.found = whole, set(whole.names)
        whole, all_names = shared.found
        if all_names.issuperset(patterns):  # And so none of them stands for a folder.
            return replace(whole, names=patterns)
    listing = _list(location)
    if listing is None and any(map(is_glob, patterns or ())):
        raise NotFoundError(
            f"{folder.show()} cannot be listed: access is denied, or it has no index page.",
            f"Name its shards by a range: {folder.show('{00000..00099}.tar')}",
        )
    removed = gone(listing or ()) if gone else []
    present = [*(listing or ()), *removed]
    names = present if patterns is None else _expand(folder, patterns, present)
    directories = {"", *map(posixpath.dirname, names), *([split] if split else [])}
    side_files = SideFiles(folder, listing, directories, use_index=use_index)
    if patterns is None:
        missing = set(side_files.missing_among(present))
        misplaced = {name for name in removed if any(promised.endswith(f"/{name}") for promised in missing)}
        if keep is None and _holds_parquet_shards(folder, listing or {}, missing):
            keep = PARQUET_NAME.fullmatch
            missing = {name.removesuffix(".tar") + ".parquet" for name in missing}
        elif missing and listing:
            _refuse_loose_files(folder, listing, missing)
        names = sorted(filter(keep or TAR_NAME.fullmatch, {*present, *missing} - misplaced), key=natural_key)
        if not names and listing is None:
            raise NotFoundError(
                f"{folder.show()} cannot be listed.", f"Name its shards by a range: {folder.show('{00000..00099}.tar')}"
            )
        if not names:
            raise empty_folder(folder.show())
    if split or (patterns is None and not all_splits):
        names = _of_split(folder, names, side_files, split)
    if patterns is None or any(map(is_glob, patterns)):
        _warn_of_gaps(folder, names, present)
    side_files.read_stats(names)
    return ShardListing(folder, names, listing, side_files)


def _holds_parquet_shards(folder: Folder, listing: Listing, missing: set[str]) -> bool:
    """If side files promise tars, Parquet files may as well be what is left of those. The first one tells."""
    names = list(filter(PARQUET_NAME.fullmatch, listing))
    if not names or any(map(TAR_NAME.fullmatch, listing)):
        return False
    if not missing:
        return True
    from streamdata.shards.parquet import Footer

    with suppress(ShardError):
        return bool(Footer.read(StoredFile(folder, min(names), Cache(), listing[min(names)])).images)
    return False


def _refuse_loose_files(folder: Folder, listing: Listing, missing: set[str]) -> None:
    """img2dataset's `files` output has a folder where each tar would be."""
    inside = min(missing).removesuffix(".tar") + "/"
    if not any(map(TAR_NAME.fullmatch, listing)) and any(name.startswith(inside) for name in listing):
        raise NotFoundError(
            f"{folder.show()} holds loose files, as img2dataset's --output_format files writes them, and no shards.",
            f"Make shards of them: streamdata pack {folder.show()} OUTPUT",
        )


def _warn_of_gaps(folder: Folder, names: list[str], present: list[str]) -> None:
    """Only of what is not in the folder: a pattern may leave the rest out on purpose."""
    gaps = sorted(set(gaps_among(names)).intersection(gaps_among(filter(is_shard_name, present))))
    if gaps:
        listed = ", ".join(gaps[:3]) + (", …" if len(gaps) > 3 else "")
        warn(f"By the names of its shards, {folder.show()} lacks {len(gaps):,} of them: {listed}. The rest is read.")


def _list(location: Location) -> Listing | None:
    folder, patterns = location.folder, location.patterns
    essential = patterns is None or any(map(is_glob, patterns))
    if not essential and is_http(folder.show()):
        return None
    is_deep = patterns is None or any("**" in pattern for pattern in patterns)
    try:
        return folder.list(None if is_deep else max(pattern.count("/") for pattern in patterns or ()) + 1)
    except FileNotFoundError:
        raise missing_folder(folder.show()) from None
    except (PermissionError, AccessDenied):
        if essential:
            raise
        return None


def _expand(folder: Folder, patterns: list[str], present: list[str]) -> list[str]:
    names, literal = [], set(present)
    for pattern in patterns:
        if pattern in literal or not is_glob(pattern):
            if is_shard_name(pattern) or pattern in literal or len(patterns) == 1:
                names.append(pattern)
                continue
            pattern += "/**"  # One of `{train,extra}`.
        found = sorted((name for name in present if matches(name, pattern)), key=natural_key)
        if not found:
            raise NotFoundError(f"Nothing matches {redact(folder.show(pattern))}.", "Check the pattern and the folder.")
        names += list(filter(TAR_NAME.fullmatch, found)) or list(filter(PARQUET_NAME.fullmatch, found)) or found
    return names


def _of_split(folder: Folder, names: list[str], side_files: SideFiles, split: str | None) -> list[str]:
    splits = side_files.splits
    is_certain = bool(splits) or bool(PARQUET_NAME.fullmatch(names[0]))
    if not splits:
        splits = splits_by_name(names)
    if split is None:
        if sum(not set(shards).isdisjoint(names) for shards in splits.values()) > 1:
            problem = f"{folder.show()} holds several splits: {', '.join(sorted(splits))}."
            if is_certain:
                raise ConfigError(problem, "Choose one with split=.", command_remedy="Choose one with --split.")
            warn(f"Going by its shards' names, {problem} All are read: choose one with split=, or --split.")
        return names

    in_its_folder = [name for name in names if name.startswith(f"{split}/")]
    listed = set(splits.get(split, ()) if is_certain or not in_its_folder else ())
    chosen = [name for name in names if name in listed or name.startswith(f"{split}/")]
    if chosen:
        return chosen
    known = {*splits, *(name.partition("/")[0] for name in names if "/" in name)}
    problem = f"{folder.show()} has no split {split!r}."
    if known:
        raise ConfigError(f"{problem} {suggest(split, known)}")
    raise ConfigError(
        problem, "It has no splits: leave split= out.", command_remedy="It has no splits: leave --split out."
    )
