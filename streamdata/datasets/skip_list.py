"""Matching `skip_shards` to the shards of a dataset."""

import os
from collections.abc import Iterable

from streamdata.errors import ConfigError
from streamdata.storage.folder import Folder
from streamdata.storage.urls import is_url, redact


class SkipList:
    """An entry is a shard's path or URL, or as much of its end as tells it from the others."""

    def __init__(self, entries: Iterable[str | os.PathLike[str]]) -> None:
        listed = [entries] if isinstance(entries, str | os.PathLike) else entries
        self._matches: dict[str, set[str]] = {redact(os.fspath(entry)): set() for entry in listed}

    def names_in(self, folder: Folder, *, is_only_folder: bool) -> list[str]:
        """The names that entries have in a folder, which may no longer list them."""
        names = []
        for entry in self._matches:
            base = folder.identify().rstrip("/") + "/"
            if (path := entry if is_url(entry) else os.path.abspath(entry)).startswith(base):
                names.append(path.removeprefix(base))
            elif is_only_folder and not (is_url(entry) or os.path.isabs(entry)):
                names.append(entry)
        return names

    def skips(self, folder: Folder, name: str) -> bool:
        if not self._matches:
            return False
        path = folder.identify(name)
        entries = [entry for entry in self._matches if entry in (path, folder.show(name)) or path.endswith(f"/{entry}")]
        for entry in entries:
            self._matches[entry].add(path)
        return bool(entries)

    def check(self) -> None:
        for entry, paths in self._matches.items():
            if len(paths) != 1:
                found = " and ".join(sorted(paths)[:2]) or "no shard of this dataset"
                raise ConfigError(f"{entry} in skip_shards matches {found}.\nGive the path as the error showed it.")
