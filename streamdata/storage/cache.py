"""The node's cache of downloaded and inflated shards.

The folder is the only state, and file locks are the only coordination, so a killed process leaves
nothing to repair. A shared lock on an entry means "in use"; its time means "last used".
"""

import fcntl
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from streamdata.errors import StorageError, warn
from streamdata.storage import cancellation
from streamdata.storage.files import cache_home, is_named, locked, make_cache_folder, take_lock
from streamdata.storage.sizes import parse_size, show_size

_ENTRY = re.compile(r"[0-9a-f]{32}\.(shard|partial)")


class Cache:
    """Where a node keeps remote and compressed shards, and how much of them.

    `dir` is by default `shards` in the user's cache folder. `limit` is bytes, or a text like "50GB".
    """

    def __init__(self, dir: str | os.PathLike[str] | None = None, limit: int | float | str = "50GB") -> None:
        self.dir = (cache_home() / "shards" if dir is None else Path(dir).expanduser()).absolute()
        self.limit = parse_size(limit)

    def __repr__(self) -> str:
        return f"Cache(dir={str(self.dir)!r}, limit={self.limit})"


def cache_or_default(cache: Cache | None) -> Cache:
    if not (cache is None or isinstance(cache, Cache)):
        raise TypeError(f"cache takes a Cache, such as Cache({str(cache)!r}), not a {type(cache).__name__}.")
    return cache or Cache()


class CacheFull(Exception):
    """Everything in the cache is in use."""


class Entry:
    """The place of one version of one shard in a cache."""

    def __init__(self, cache: Cache, key: str, shown: str) -> None:
        self._cache, self._shown = cache, shown
        self.path = cache.dir / f"{key}.shard"

    @contextmanager
    def open(self, fetch: Callable[[], Iterator[bytes]], size: int, *, urgent: bool) -> Iterator[BinaryIO]:
        """Holds the entry, fetching it first unless someone else has.

        With no room left, an urgent caller goes over the limit, and any other gets `CacheFull`.
        """
        with ExitStack() as stack:
            while not (file := _hold(self.path, stack)):
                make_cache_folder(self._cache.dir)
                with locked(self.path.with_suffix(".lock")):
                    if not self.path.exists():
                        file = self._fill(fetch, size, urgent, stack)
                        break
            with suppress(PermissionError):  # Another user's entry.
                os.utime(file.fileno())
            yield file

    def _fill(self, fetch: Callable[[], Iterator[bytes]], size: int, urgent: bool, stack: ExitStack) -> BinaryIO:
        partial = self.path.with_suffix(".partial")
        try:
            with self._room_for(size, size, urgent):
                partial.unlink(missing_ok=True)
                file = stack.enter_context(open(partial, "w+b"))  # noqa: SIM115
                take_lock(file, fcntl.LOCK_SH)
                stack.callback(take_lock, file, fcntl.LOCK_UN)
                file.truncate(size)  # Others count a download at its full size from the start.
            for chunk in fetch():
                cancellation.pause()
                if (needed := file.tell() + len(chunk)) > size:
                    with self._room_for(needed - size, needed, urgent):
                        file.truncate(size := needed)
                file.write(chunk)
            file.truncate()
            os.fsync(file.fileno())
            os.replace(partial, self.path)
        except OSError as error:
            if error.errno is None or isinstance(error, FileNotFoundError):
                raise
            raise StorageError(
                f"Cannot store {self._shown} in the cache, {self._cache.dir}: {error.strerror}.",
                "Give Cache another dir, or a limit that the disk has room for.",
            ) from None
        finally:
            partial.unlink(missing_ok=True)
        return file

    @contextmanager
    def _room_for(self, more: int, whole: int, urgent: bool) -> Iterator[None]:
        cache = self._cache
        if whole > cache.limit:
            raise StorageError(
                f"{self._shown} takes at least {show_size(whole)}, and the cache's limit is {show_size(cache.limit)}.",
                "Pass a larger one: cache=Cache(limit=...).",
            )
        with locked(cache.dir / "room.lock"):
            if not _evict(cache.dir, down_to=cache.limit - more):
                if not urgent:
                    raise CacheFull
                warn(
                    f"All of the cache, {cache.dir}, is in use, so it goes over its limit of "
                    f"{show_size(cache.limit)}. Give each job on the node its own, or raise the limit.",
                    once_for=f"full {cache.dir}",
                )
            yield


def _hold(path: Path, stack: ExitStack) -> BinaryIO | None:
    try:
        file = stack.enter_context(open(path, "rb"))  # noqa: SIM115
    except FileNotFoundError:
        return None
    stack.callback(take_lock, file, fcntl.LOCK_UN)
    while not take_lock(file, fcntl.LOCK_SH):
        cancellation.pause(0.001)
    return file if is_named(file, path) else None


def _evict(folder: Path, down_to: int) -> bool:
    """Removes abandoned downloads, then the least recently used entries. False if that is not enough."""
    entries = {}
    for name in filter(_ENTRY.fullmatch, os.listdir(folder)):
        # A download may be renamed between the listing and the look.
        for path in (folder / name, (folder / name).with_suffix(".shard")):
            with suppress(FileNotFoundError):
                status = path.stat()
                entries[status.st_ino] = (path.suffix == ".shard", status.st_mtime_ns, status.st_size, path)
                break
    total = sum(size for _, _, size, _ in entries.values())
    for is_whole, _, size, path in sorted(entries.values()):
        if is_whole and total <= down_to:
            break
        with suppress(FileNotFoundError, PermissionError), open(path, "r+b") as file:
            if take_lock(file, fcntl.LOCK_EX):
                path.unlink()
                total -= size
    return total <= down_to
