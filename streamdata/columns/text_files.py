"""The contents of a text file as checked UTF-8, and what is parsed from them, both kept on disk and not in memory."""

import codecs
import mmap
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import IO

import pyarrow as pa

from streamdata.errors import ConfigError
from streamdata.formats.text import MARK, codec_for, count_line_ends, wrong_encoding

BLOCK_BYTES = 16 << 20

_LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_ZEROS = "\0" * 64
_OTHER_FORMATS = {
    b"PK\3\4": "a zip file or a workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    b"ARROW1": "an Arrow file",
}


class NotATable(ConfigError):
    """A file is no table, or has none of the columns that are looked for."""


@dataclass(frozen=True)
class TextFile:
    shown: str
    data: memoryview  # UTF-8, without a byte order mark.
    scratch: Path | None  # The folder for temporary files, if not the system's.

    @classmethod
    def read(cls, file: IO[bytes], shown: str, encoding: str | None, scratch: Path | None = None) -> "TextFile":
        """Raises `ConfigError` if the file is not text in the encoding."""
        data = _mapped(file)
        for signature, what in _OTHER_FORMATS.items():
            if data[: len(signature)] == signature:
                raise NotATable(f"{shown} is {what}, not a table of text.", "Save it as CSV or Parquet.")
        codec = codec_for(data, encoding)
        if codec == "utf-8":
            for _ in _decoded_blocks(data, shown, codec):
                pass
        else:
            with tempfile.TemporaryFile(dir=scratch) as recoded:
                for text in _decoded_blocks(data, shown, codec):
                    recoded.write(text.encode(errors="replace"))
                data = _mapped(recoded)
        while bytes(data[:3]) == codecs.BOM_UTF8:
            data = data[3:]
        if bytes(data[-1:]) == b"\x1a":  # Old Windows tools end a file with this.
            data = data[:-1]
        return cls(shown, data, scratch)

    @property
    def is_blank(self) -> bool:
        return not re.search(rb"\S", self.data)

    def spilled(self, tables: Iterable[pa.Table]) -> list[pa.Table]:
        """Returns the same tables, mapped from a temporary file, so that together they need not fit in memory."""
        ends = [0]
        with tempfile.TemporaryFile(dir=self.scratch) as file:
            for table in tables:
                with pa.ipc.new_stream(file, table.schema) as writer:
                    writer.write_table(table)
                ends.append(file.tell())
            data = _mapped(file)
        return [pa.ipc.open_stream(pa.py_buffer(data[start:stop])).read_all() for start, stop in pairwise(ends)]


def lines_of(data: memoryview | bytes) -> Iterator[str]:
    """Yields each line with its end. Where files were joined with `cat`, their byte order marks are dropped."""
    for line in _LINE.finditer(data):
        yield str(line[0], "utf-8").removeprefix(MARK)


def _mapped(file: IO[bytes]) -> memoryview:
    file.flush()
    if not os.fstat(file.fileno()).st_size:
        return memoryview(b"")
    return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def _decoded_blocks(data: memoryview, shown: str, codec: str) -> Iterator[str]:
    decoder = codecs.getincrementaldecoder(codec)()
    for start in range(0, len(data), BLOCK_BYTES):
        stop = min(start + BLOCK_BYTES, len(data))
        try:
            text = decoder.decode(bytes(data[start:stop]), final=stop == len(data))
        except UnicodeError as error:
            position = start
            if isinstance(error, UnicodeDecodeError):
                position = stop - len(error.object) + error.start
            raise wrong_encoding(shown, _line_at(data, position, codec), codec) from None
        if not start and "\0" in text[:8]:  # As in UTF-16 without a byte order mark.
            raise wrong_encoding(shown, 1, codec)
        if _ZEROS in text:
            raise ConfigError(
                f"{shown} has a run of zero bytes, so it is damaged or is not text.", "Write or download it again."
            )
        yield text


def _line_at(data: memoryview, position: int, codec: str) -> int:
    blocks = (bytes(data[start : min(start + BLOCK_BYTES, position)]) for start in range(0, position, BLOCK_BYTES))
    line = 1
    with suppress(UnicodeError):  # UTF-16 refuses to begin without a byte order mark.
        for text in codecs.iterdecode(blocks, codec, "replace"):
            line += count_line_ends(text)
    return line
