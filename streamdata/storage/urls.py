"""Telling URLs from paths, and showing them without their secrets."""

import re

from streamdata.errors import ConfigError

_URL = re.compile(r"(\w+::)*[a-zA-Z][\w+.-]*://|(\w*cache|cached)::")
_DOUBLE_COLON = re.compile(r"::(?![0-9a-fA-F:]*\])")  # Not the one in an IPv6 address.
# In fsspec these wrap the URL that follows them.
_WRAPPER = re.compile(r"(\w*cache|cached|zip|tar|libarchive|dask|dir)(://.*)?")
_QUERY = re.compile(r"\?[\w%.-]+=[^\s'\"]*")
_PASSWORD = re.compile(r"(?<=http://)[^/\s]*@|(?<=https://)[^/\s]*@|(?<=://)[^/\s:]*:[^/\s]*@")


def is_url(location: str) -> bool:
    return bool(_URL.match(location))


def is_url_as_path(text: str) -> bool:
    """`pathlib` drops one of a URL's two slashes."""
    return bool(re.match(r"\w{2,}:/[^/]", text))


def is_http(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def protocols_of(url: str) -> list[str]:
    """One for a plain URL, and one for each link of a chain such as `simplecache::s3://…`."""
    return [link.partition("://")[0].lower() for link in _DOUBLE_COLON.split(url)]


def redact(text: str) -> str:
    """Drops the query string and the password from every URL in a text."""
    text = re.sub(r"(https?://[^\s?]*)\?[^\s'\"]*", r"\1", text)
    return _PASSWORD.sub("", _QUERY.sub("", text))


def split_locations(text: str) -> list[str]:
    """Splits at open_clip's `::`, but not at fsspec's."""
    if text.startswith("pipe:"):
        raise _refuse_command(text)
    locations: list[str] = []
    chained = False
    for piece in _DOUBLE_COLON.split(text):
        if piece.startswith("pipe:"):
            raise _refuse_command(piece)
        locations.append(f"{locations.pop()}::{piece}" if chained else piece)
        chained = bool(_WRAPPER.fullmatch(piece))
    return locations


def split_tail(url: str) -> tuple[str, str]:
    """Splits a URL where its path ends: before a query, or before the archive that holds the path."""
    start = max(0, url.find("://"))
    if is_http(url):
        head, mark, query = url.partition("?")
        return head, mark + query
    found = _DOUBLE_COLON.search(url, start) or _QUERY.search(url, start)
    return (url[: found.start()], url[found.start() :]) if found else (url, "")


def _refuse_command(command: str) -> ConfigError:
    url = re.search(r"\w+://[^\s'\"|]+", command) or re.search(r"[^\s'\"|]+\.(tar|tgz)\S*", command)
    example = redact(url.group()) if url else "s3://bucket/{0000..0099}.tar"
    return ConfigError(
        "A pipe: URL runs a shell command, which streamdata never does.",
        f"Give the shards' own location instead: {example}",
    )
