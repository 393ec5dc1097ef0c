"""One attempt at an HTTP request.

This does not go through fsspec, whose HTTP back end holds a whole body in memory when the server
ignores Range, cannot go on from a broken body, and does not say which version a body belongs to.
"""

import html
import logging
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote, unquote, urljoin

import requests

from streamdata.errors import StorageError, suggest
from streamdata.storage.folder import CHUNK, Listing, Stamp, is_hidden
from streamdata.storage.transport import ObjectChanged, UnconfirmedEnd, timeout
from streamdata.storage.urls import redact, split_tail

_OPTIONS = ("auth", "cert", "cookies", "headers", "proxies", "verify")
_LINK = re.compile(r"""href\s*=\s*["']([^"'?#]+)["']""", re.IGNORECASE)
_DEEPEST = 8

_thread = threading.local()


def _redact_our_requests(record: logging.LogRecord) -> bool:
    """At DEBUG level, urllib3 logs each URL with its signature."""
    if getattr(_thread, "is_requesting", False):
        record.msg, record.args = redact(record.getMessage()), ()
    return True


logging.getLogger("urllib3.connectionpool").addFilter(_redact_our_requests)


class HttpTransport:
    def __init__(self, options: Mapping[str, Any]) -> None:
        for name in options.keys() - set(_OPTIONS):
            raise ValueError(
                f"HTTP has no storage option {name!r}. {suggest(name, _OPTIONS)}\n"
                "Open data from different back ends one by one, and mix it."
            )
        self._options = dict(options)

    def list(self, url: str, depth: int | None) -> Listing | None:
        """Follows the links of an index page, as web servers make them for folders."""
        head, query = split_tail(url)
        return self._list(head.rstrip("/") + "/", query, _DEEPEST if depth is None else depth) or None

    def _list(self, folder: str, query: str, levels: int) -> Listing | None:
        with self._request("GET", folder + query, tolerate=(400, 403, 404, 405)) as response:
            if not (response.ok and "html" in response.headers.get("Content-Type", "")):
                return None
            links = {unquote(urljoin(folder, html.unescape(link))) for link in _LINK.findall(response.text)}
        listing: Listing = {}
        base = unquote(folder)
        for name in (link.removeprefix(base) for link in links if link.startswith(base)):
            if not name or is_hidden(name) or name == "lost+found/":
                continue
            if not name.endswith("/"):
                listing[name] = None
            elif levels > 1:
                if (inner := self._list(folder + quote(name), query, levels - 1)) is None:
                    raise StorageError(
                        f"{redact(folder + name)} cannot be listed, though the folder above links to it.",
                        "Allow that on the server, or name the shards by a range.",
                    )
                listing.update(dict.fromkeys(name + one for one in inner))
        return listing

    def stamp(self, url: str) -> Stamp:
        # A URL that is signed for GET refuses HEAD.
        with self._request("HEAD", url, tolerate=(403, 405, 501)) as response:
            if response.ok:
                return _stamp_of(response)
        with self._request("GET", url, span="0-0", tolerate=(416,)) as response:
            return _stamp_of(response)

    def stream(self, url: str, start: int, stop: int | None, expect: Stamp | None) -> Iterator[bytes]:
        span = f"{start}-{'' if stop is None else stop - 1}" if start or stop else None
        with self._request("GET", url, span=span, tolerate=(416,)) as response:
            if response.status_code == 416:  # The range starts at or past the end.
                return
            found = _stamp_of(response)
            if expect and any(ours and theirs and ours != theirs for ours, theirs in zip(expect, found)):
                raise ObjectChanged
            granted = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
            at = int(granted[1]) if granted else 0  # A server may ignore Range.
            if at > start:
                raise ConnectionError("the server sent another range than was asked for")
            # `read1` hands over what has arrived, so a broken body is not lost with its last chunk.
            while (stop is None or at < stop) and (chunk := response.raw.read1(CHUNK, decode_content=False)):
                if wanted := chunk[max(0, start - at) : None if stop is None else stop - at]:
                    yield wanted
                at += len(chunk)
            if stop is not None and at >= stop:
                return
            if at < max(start, found.size or 0):
                raise ConnectionError("the body ended early")
            if found.size is None and not response.raw.chunked:
                raise UnconfirmedEnd("the body ended early")

    @contextmanager
    def _request(
        self, method: str, url: str, *, span: str | None = None, tolerate: tuple[int, ...]
    ) -> Iterator[requests.Response]:
        headers = {**self._options.get("headers", {}), "Accept-Encoding": "identity"}
        if span:
            headers["Range"] = f"bytes={span}"
        options = {**self._options, "headers": headers, "stream": True, "timeout": timeout()}
        # A connection for each request: nothing is shared with a forked worker, or left open.
        with requests.Session() as session:
            _thread.is_requesting = True
            try:
                response = session.request(method, url, **options)
            finally:
                _thread.is_requesting = False
            with response:
                if response.status_code not in tolerate:
                    response.raise_for_status()
                yield response


def _stamp_of(response: requests.Response) -> Stamp:
    headers = response.headers
    size = headers.get("Content-Range", "").rpartition("/")[2]
    if response.status_code == 200:
        size = headers.get("Content-Length", "")
    version = headers.get("ETag", "").removeprefix("W/") or headers.get("Last-Modified", "")
    return Stamp(int(size) if size.isdigit() else None, version)
