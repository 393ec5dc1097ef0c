"""Local files that several processes share: written whole, locked and mapped."""

import ctypes
import errno
import fcntl
import hashlib
import mmap
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from streamdata.errors import StorageError
from streamdata.storage import cancellation
from streamdata.storage.urls import is_url_as_path, redact

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def cache_home() -> Path:
    if chosen := os.environ.get("STREAMDATA_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "streamdata"


def make_cache_folder(path: Path) -> None:
    with suppress(OSError):
        path.mkdir(parents=True, exist_ok=True)
    if not (path.is_dir() and os.access(path, os.W_OK)):
        raise StorageError(f"Cannot write to the cache, {path}.", "Set STREAMDATA_CACHE to a writable folder.")


def digest(*parts: object) -> str:
    text = "\0".join(map(str, parts))
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).hexdigest()


@contextmanager
def write_whole(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """A file that takes the name `path` once it is complete. Writers of one path take turns."""
    partial = path.with_name(f".{path.name}.partial")  # One name, so that a killed writer's is reused.
    with locked(partial) as file:
        file.truncate(0)
        yield file
        file.flush()
        if durable:
            os.fsync(file.fileno())
        os.replace(partial, path)


@contextmanager
def write_output(path: Path) -> Iterator[BinaryIO]:
    """`write_whole` for a file that the user named, with errors to match."""
    if is_url_as_path(str(path)):
        raise ValueError(f"Cannot write to a URL, {redact(str(path))}.\nWrite to a local file, and upload that.")
    if path.is_dir():
        raise StorageError(f"Cannot write {path}: it is a folder.", "Give the name of a file.")
    started = False
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_whole(path.resolve()) as file:  # Through a link, as to a scratch disk.
            started = True
            yield file
    except OSError as error:
        if started and error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise  # From reading the input.
        raise StorageError(f"Cannot write {path}: {error.strerror}.", "Make room, or choose another place.") from None


@contextmanager
def locked(path: Path) -> Iterator[BinaryIO]:
    """Creates and locks `path`, and removes it afterwards. A dead holder's lock is free at once."""
    while True:
        with try_locked(path) as file:
            if file:
                yield file
                return
        cancellation.pause(0.005)


@contextmanager
def try_locked(path: Path) -> Iterator[BinaryIO | None]:
    """Like `locked`, but gives None where that would wait."""
    with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
        if not (take_lock(file, fcntl.LOCK_EX) and is_named(file, path)):
            yield None
            return
        try:
            yield file
        finally:
            if is_named(file, path):
                path.unlink(missing_ok=True)
            take_lock(file, fcntl.LOCK_UN)  # Closing is not enough: a forked child may share the lock.


def take_lock(file: BinaryIO, kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise StorageError(
                f"The file system has no file locks ({error.strerror}).",
                "Keep STREAMDATA_CACHE and what you export on a local disk, or mount the file system with flock.",
            ) from None
        raise
    return True


def is_named(file: BinaryIO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


def map_file(file: BinaryIO) -> memoryview:
    """Maps a file for reading. Unlike the `mmap` module it keeps no descriptor, so thousands can be."""
    size = os.fstat(file.fileno()).st_size
    if not size:
        return memoryview(b"")
    address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), file.name)
    memory = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(memory, _libc.munmap, address, size).atexit = False
    return memoryview(memory).cast("B").toreadonly()
