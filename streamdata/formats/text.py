"""Text as editors, spreadsheets and crawlers save it."""

import codecs
import re

from streamdata.errors import warn

_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)
# Python's cp1252 refuses five bytes, which browsers read as Latin-1.
_CP1252 = "".join(bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in range(256))
_LINE_END = re.compile(r"\r\n?|\n")


def decode_text(data: bytes | memoryview, shown: str, *, once_for: str | None = None) -> str:
    """UTF-8, or what a byte order mark says, or else cp1252 with a warning. The mark is dropped."""
    try:
        return str(data, "utf-8").removeprefix("\ufeff")
    except UnicodeDecodeError:
        data = bytes(data)
    for marks, encoding in _MARKS:
        if data.startswith(marks):
            return data.decode(encoding, "replace")
    others = ", as are any others like it" if once_for else ""
    warn(f"{shown} is not UTF-8, so it is read as cp1252{others}.", once_for=once_for)
    return data.removeprefix(codecs.BOM_UTF8).decode("latin-1").translate(_CP1252)


def filled_lines(text: str) -> list[str]:
    return [line for line in _LINE_END.split(text) if line.strip()]
