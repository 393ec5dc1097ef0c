"""Text as editors, spreadsheets and crawlers save it."""

import codecs
import re

from streamdata.errors import warn

# After a byte order mark's own. Latin-1 takes the five bytes that Python's cp1252 refuses.
_ENCODINGS = ["utf-8", "cp1252", "latin-1"]
_EMPTY = (b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)  # The library misreads a mark alone.
_LINE_END = re.compile(r"\r\n?|\n")


def decode_text(data: bytes | memoryview, shown: str, *, once_for: str | None = None) -> str:
    """What a byte order mark says, else UTF-8, else cp1252 with a warning. The mark is dropped."""
    from bs4.dammit import UnicodeDammit  # Imported here, since most data needs none of this.

    if data in _EMPTY:
        return ""
    decoded = UnicodeDammit(bytes(data), user_encodings=_ENCODINGS)
    if decoded.original_encoding in _ENCODINGS[1:]:
        others = ", as are any others like it" if once_for else ""
        warn(f"{shown} is not UTF-8, so it is read as cp1252{others}.", once_for=once_for)
    return decoded.unicode_markup or ""


def filled_lines(text: str) -> list[str]:
    return [line for line in _LINE_END.split(text) if line.strip()]
