"""The index in the user's cache: a table for each shard that has been scanned."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from streamdata.errors import ShardError
from streamdata.shards import tar
from streamdata.shards.grouping import group
from streamdata.shards.table import VERSION, Table, encode_table
from streamdata.storage.files import cache_home, digest, locked, make_cache_folder, map_file, try_locked, write_whole
from streamdata.storage.stored_file import StoredFile


def table_path(*identity: object) -> Path:
    key = digest(*identity)
    return cache_home() / f"index-v{VERSION}" / key[:2] / key[2:]


def load_table(path: Path) -> Table | None:
    with suppress(OSError, ValueError), open(path, "rb") as file:
        return Table(map_file(file))
    return None


def save_table(path: Path, data: bytes) -> Table:
    make_cache_folder(path.parent)
    # A table that a crash cut short is noticed when it is loaded, and made again.
    with write_whole(path, durable=False) as file:
        file.write(data)
        file.flush()
        return Table(map_file(file))


def last_table(file: StoredFile) -> Table | None:
    """The table of the shard as it was when last scanned, whatever has become of it since."""
    return load_table(_path_of(file))


def current_table(file: StoredFile) -> Table | None:
    table = last_table(file)
    return table if table and table.stamp == file.stamp else None


def ensure_table(file: StoredFile, check: Callable[[Table], None], *, wait: bool = True) -> Table | None:
    """Scans the shard unless that has been done. A scan that `check` refuses is not kept.

    One process scans a shard at a time. Without `wait`, this gives None while another one does.
    """
    if table := current_table(file):
        return table
    path = _path_of(file)
    make_cache_folder(path.parent)
    with (locked if wait else try_locked)(path.with_suffix(".lock")) as turn:
        if not turn or (table := current_table(file)):
            return table
        stamp = file.stamp  # Taken first, so that a change during the scan makes the table stale.
        with file.open() as local:
            try:
                archive = tar.scan(local.fileno(), file.shown)
            except ShardError:
                file.cache_entry.path.unlink(missing_ok=True)  # Let the next run fetch it afresh.
                raise
        is_plain = archive.length == stamp.size
        data = encode_table(group(archive.members), stamp, is_terminated=archive.is_terminated, is_plain=is_plain)
        check(Table(memoryview(data)))
        return save_table(path, data)


def _path_of(file: StoredFile) -> Path:
    return table_path(file.folder.identify(file.name))
