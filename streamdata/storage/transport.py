"""One attempt at a remote operation: the protocol, and its implementation over fsspec."""

import os
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

from streamdata.errors import StorageError
from streamdata.storage.folder import Listing, Stamp, is_hidden
from streamdata.storage.urls import redact

_BLOCK = 16 << 20
_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "sha", "LastModified", "last_modified", "mtime", "created")
_EXTRAS = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "hf": "huggingface_hub"}


class ObjectChanged(Exception):
    """The object no longer has the stamp that was expected."""


class UnconfirmedEnd(ConnectionError):
    """The server closed a body that had no length. A cut looks just the same."""


class Transport(Protocol):
    def list(self, url: str, depth: int | None) -> Listing | None: ...

    def stamp(self, url: str) -> Stamp: ...

    def stream(self, url: str, start: int, stop: int | None, expect: Stamp | None) -> Iterator[bytes]: ...


def timeout() -> float:
    """How many seconds a server may keep us waiting."""
    return float(os.environ.get("STREAMDATA_TIMEOUT") or 30)


class FsspecTransport:
    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = dict(options)

    def list(self, url: str, depth: int | None) -> Listing:
        system, path = self._connect(url)
        system.invalidate_cache()
        found = _call(system, "find", path, maxdepth=depth, detail=True, patience=20)
        prefix = path.rstrip("/") + "/" if path else ""
        listing: Listing = {
            name.removeprefix(prefix): _stamp_of(info)
            for name, info in found.items()
            if name.startswith(prefix) and not name.endswith("/") and not is_hidden(name.removeprefix(prefix))
        }
        if not listing:  # In an object store, that is all that a missing folder is.
            raise FileNotFoundError(path)
        return listing

    def stamp(self, url: str) -> Stamp:
        system, path = self._connect(url)
        system.invalidate_cache()
        return _stamp_of(_call(system, "info", path))

    def stream(self, url: str, start: int, stop: int | None, expect: Stamp | None) -> Iterator[bytes]:
        system, path = self._connect(url)
        size = (expect or self.stamp(url)).size or 0
        end = size if stop is None else min(stop, size)
        for at in range(start, end, _BLOCK):
            wanted = min(_BLOCK, end - at)
            block = _call(system, "cat_file", path, start=at, end=at + wanted)
            if len(block) != wanted:
                self._check(url, expect)
                raise ConnectionError(f"got {len(block):,} bytes of {wanted:,}")
            yield block
        if stop is None:  # Blocks of two versions must not pass for one file.
            self._check(url, expect)

    def _check(self, url: str, expect: Stamp | None) -> None:
        if expect and self.stamp(url) != expect:
            raise ObjectChanged

    def _connect(self, url: str) -> tuple[Any, str]:
        import fsspec

        try:
            # Never kept: fsspec reuses a file system within a process, and makes a new one after a fork.
            return fsspec.core.url_to_fs(url, **self._options)
        except ImportError as error:
            protocols = [link.partition("://")[0] for link in url.split("::")]
            package = next((_EXTRAS[protocol] for protocol in protocols if protocol in _EXTRAS), None)
            remedy = f"Install it: pip install {package}" if package else str(error)
            raise StorageError(f"{redact(url)} needs an fsspec back end that is not installed.", f"{remedy}") from None


def _call(system: Any, method: str, path: str, patience: int = 1, **options: Any) -> Any:
    if not system.async_impl:
        return getattr(system, method)(path, **options)
    from fsspec.asyn import sync

    return sync(system.loop, getattr(system, f"_{method}"), path, timeout=patience * timeout(), **options)


def _stamp_of(info: Mapping[str, Any]) -> Stamp:
    return Stamp(info.get("size"), str(next((info[key] for key in _VERSION_KEYS if info.get(key)), "")))
