"""Where each sample of one shard lies, as bytes that are used in place.

    prefix | summary (JSON) | a row for each sample, and a closing one | a row for each member | stems

Samples with the same extensions share a *shape*, so the extensions are stored once.
"""

import json
import struct
from itertools import chain

from streamdata.shards.grouping import Grouping
from streamdata.storage.folder import Stamp

VERSION = 1
PREFIX = struct.Struct("<8sII")  # Magic, version, length of the JSON that follows.

_MAGIC = b"sd-table"
_SAMPLE = struct.Struct("<III")  # Start of the stem, first member, shape.
_SAMPLE_AND_NEXT = struct.Struct("<IIII")
_MEMBER = struct.Struct("<QI")  # Offset and size.


def encode_table(grouping: Grouping, stamp: Stamp, *, is_terminated: bool, is_plain: bool) -> bytes:
    shapes: dict[tuple[str, ...], int] = {}
    members: list[bytes] = []
    samples, stems = [], bytearray()
    for stem, fields in grouping.samples:
        samples.append(_SAMPLE.pack(len(stems), len(members), shapes.setdefault(tuple(fields), len(shapes))))
        members += [_MEMBER.pack(offset, size) for _, offset, size in fields.values()]
        stems += stem.encode(errors="surrogateescape")
    summary = {
        "stamp": stamp,
        "samples": len(samples),
        "members": len(members),
        "stem_bytes": len(stems),
        "shapes": list(shapes),
        "strays": len(grouping.strays),
        "terminated": is_terminated,
        "plain": is_plain,
    }
    text = json.dumps(summary).encode()
    samples.append(_SAMPLE.pack(len(stems), len(members), 0))
    return b"".join(chain([PREFIX.pack(_MAGIC, VERSION, len(text)), text], samples, members, [stems]))


class Table:
    def __init__(self, data: memoryview) -> None:
        """Raises `ValueError` unless `data` is a whole table of this version."""
        try:
            magic, version, length = PREFIX.unpack_from(data)
            if (magic, version) != (_MAGIC, VERSION):
                raise ValueError("not a table of this version")
            self._samples_at = PREFIX.size + length
            summary = json.loads(bytes(data[PREFIX.size : self._samples_at]))
            self.stamp = Stamp(*summary["stamp"])
            self.samples: int = summary["samples"]
            self.strays: int = summary["strays"]
            self.is_terminated: bool = summary["terminated"]
            self.is_plain: bool = summary["plain"]  # Not compressed: the offsets hold for the stored file.
            self.shapes: list[tuple[str, ...]] = [tuple(shape) for shape in summary["shapes"]]
            self._members_at = self._samples_at + (self.samples + 1) * _SAMPLE.size
            self._stems_at = self._members_at + summary["members"] * _MEMBER.size
            if len(data) != self._stems_at + summary["stem_bytes"]:
                raise ValueError("cut off")
        except (struct.error, KeyError, TypeError) as error:
            raise ValueError("not a table") from error
        self.data = data

    def sample(self, row: int) -> tuple[str, tuple[str, ...], int]:
        """A sample's stem, its members' extensions, and the number of its first member."""
        start, first, shape, stop = _SAMPLE_AND_NEXT.unpack_from(self.data, self._samples_at + row * _SAMPLE.size)
        stem = str(self.data[self._stems_at + start : self._stems_at + stop], "utf-8", "surrogateescape")
        return stem, self.shapes[shape], first

    def member(self, number: int) -> tuple[int, int]:
        return _MEMBER.unpack_from(self.data, self._members_at + number * _MEMBER.size)
