"""Keeps the passwords and signatures of URLs out of everything that streamdata says.

Code that builds a message just puts the URL in. The message is cleaned where it leaves: in `DataError`, `warn` and
`add_note`, in the logger, in the command line's output, and for errors of other types in `redacting_errors`.

    https://me:secret@host/a.tar?signature=secret    becomes    https://host/a.tar
"""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# The second slash is optional, since `pathlib` drops it.
_SCHEME = r"(?<=\w\w)://?(?!/)"
_HTTP_SCHEME = r"(?:(?<=http)|(?<=https))://?(?!/)"
_PORT = r"\d+[.,:;)'\"]*(?:[/?\s]|$)"
_WITHIN_URL = r"(?:(?!://).)"
_SURE_HOST = r"(?:[\w-]+(?:\.[\w-]+)+/|localhost/|[\w.-]+:\d+\b|\[)"
_ANY_HOST = r"[^\s/@]*(?:[/\s]|$)"

# A password may hold any character. It ends at the first @ before what is surely a host, or else before any host.
_PASSWORD = rf"{_WITHIN_URL}{{0,2000}}?@(?={_SURE_HOST})|{_WITHIN_URL}{{0,2000}}?@(?={_ANY_HOST})"
_USER_AND_PASSWORD = re.compile(rf"({_SCHEME})[^\s/:?\[]*:(?!:|{_PORT})({_PASSWORD})")
_TOKEN_AS_USER = re.compile(rf"({_HTTP_SCHEME})[^\s/?]*@", re.IGNORECASE)

_REST_OF_QUERY = r"(?:[^\s\"]*[^\s\"'.,:;)\]])?"  # The punctuation after it belongs to the sentence.
_NAMED_QUERY = rf"\?[\w%.-]+={_REST_OF_QUERY}"
_HTTP_QUERY = re.compile(rf"({_HTTP_SCHEME}[^\s?]*)\?(?=[\w%&=-]){_REST_OF_QUERY}", re.IGNORECASE)
# A path may hold spaces. After one, only a word with a slash or an extension is taken for the rest of the path.
_REST_OF_PATH = rf"(?: {_WITHIN_URL}{{0,200}}?(?:/[^\s?]*|\.\w+))??"
_QUERY = re.compile(rf"({_SCHEME}\S*?{_REST_OF_PATH}){_NAMED_QUERY}")
# A URL whose scheme was forgotten is known by its host, or by a file's extension before the query.
_BARE_PASSWORD = re.compile(rf"(^|[\s'\"/])[\w.-]+:[^\s/]+@(?={_SURE_HOST})")
_BARE_QUERY = re.compile(rf"((?<![\w.-]){_SURE_HOST}(?<!\[)[^\s?]*|/[^\s/?]*\.\w+){_NAMED_QUERY}")
_QUERY_OF_PATH = re.compile(rf"(/[^\s?/]*)\?(?=[\w%&=-]){_REST_OF_QUERY}")


def redact(text: str) -> str:
    """Returns the text without the user, the password and the query of any URL in it. Other text is untouched."""
    if "?" not in text and "@" not in text:
        return text
    for secret in (_USER_AND_PASSWORD, _TOKEN_AS_USER, _HTTP_QUERY, _QUERY, _BARE_PASSWORD, _BARE_QUERY):
        text = secret.sub(r"\1", text)
    return text


def redact_request(text: str) -> str:
    """Cleans what an HTTP client says of a request, where a path and its query may stand without a host."""
    return _QUERY_OF_PATH.sub(r"\1", redact(text))


def password_in(url: str) -> str:
    """Returns the password of a URL as it is written, or an empty text if there is none."""
    found = _USER_AND_PASSWORD.search(url)
    return found[2].removesuffix("@") if found else ""


def redact_within(value: Any) -> Any:
    """Cleans each text in nested lists, tuples and dicts."""
    if isinstance(value, str):
        return redact(value)
    if type(value) in (list, tuple):
        return type(value)(redact_within(item) for item in value)
    if type(value) is dict:
        return {redact_within(key): redact_within(item) for key, item in value.items()}
    return value


def redact_error(error: BaseException | None) -> None:
    """Cleans an error in place, with its notes and with all the errors that a traceback shows above it."""
    waiting = [error]
    seen = set()
    while waiting:
        link = waiting.pop()
        if link is None or id(link) in seen:
            continue
        seen.add(id(link))
        link.args = tuple(_without_secret(argument) for argument in link.args)
        for name in ("filename", "filename2", "strerror", "__notes__"):
            value = getattr(link, name, None)
            cleaned = _without_secret(value)
            if cleaned is not value:
                setattr(link, name, cleaned)
        waiting += [link.__cause__, link.__context__]


@contextmanager
def redacting_errors() -> Iterator[None]:
    """Cleans errors of any type that leave a block. It decorates the public functions that take a URL."""
    try:
        yield
    except Exception as error:
        redact_error(error)
        raise


def _without_secret(value: Any) -> Any:
    """Returns the very same object unless it shows a secret. A path or an error that shows one becomes text."""
    if isinstance(value, list):
        return redact_within(value)
    if not (isinstance(value, str | BaseException) or hasattr(value, "__fspath__")):
        return value
    cleaned = redact(str(value))
    return value if cleaned == str(value) else cleaned


def _redact_record(record: logging.LogRecord) -> bool:
    message = record.getMessage()
    cleaned = redact(message)
    if cleaned != message:
        record.msg = cleaned
        record.args = ()
    if record.exc_info:
        redact_error(record.exc_info[1])
    return True


logging.getLogger("streamdata").addFilter(_redact_record)
