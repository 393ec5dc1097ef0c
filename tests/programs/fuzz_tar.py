"""Fuzzes the tar scanner: python -m tests.programs.fuzz_tar --seed 1 --rounds 1000000"""

import argparse
import io
import os
import random
import tarfile
import tempfile
from collections import Counter
from unittest import mock

from streamdata import DataError
from streamdata.formats.extensions import image_among
from streamdata.shards import grouping, tar, version_1
from streamdata.shards.table import SampleRule, Table, encode_table
from streamdata.storage.folder import Stamp
from tests.support.shards import link, tar_bytes

NASTY = [
    b"\0",
    b"\xff",
    b"\x80",
    b"-",
    b" ",
    b"7777777",
    b"/",
    b".",
    b"=",
    b"size=",
    *(bytes([c]) for c in b"xgLKS125"),
]


def timed(name):
    """As webdataset writes: with a PAX header for the fraction of a second."""
    info = tarfile.TarInfo(name)
    info.mtime = 1.5
    return info


def sound_tar(rng):
    def name():
        stem = rng.choice(["a", "b.c", "d/e", "./g", "é" * rng.randrange(1, 90), "f" * rng.randrange(90, 160)])
        return stem + rng.choice([".jpg", ".txt", ".seg.png", ""])

    members = [(name(), rng.randbytes(rng.choice([0, 1, 511, 512, 513]))) for _ in range(rng.randrange(6))]
    members += [link(name(), name(), rng.choice([tarfile.SYMTYPE, tarfile.LNKTYPE])) for _ in range(rng.randrange(3))]
    members += [(timed(name()), b"x")] * rng.randrange(3)
    rng.shuffle(members)
    return tar_bytes(members, rng.choice([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]))


def mutated(rng, sound):
    data = bytearray(sound)
    for _ in range(rng.randrange(1, 4)):
        block = rng.randrange(len(sound.rstrip(b"\0")) // 512 + 1) * 512
        at = block + rng.choice([0, 1, 99, 124, 125, 134, 156, 157, 257, 345, 482, rng.randrange(500)])
        piece = rng.choice([*NASTY, rng.randbytes(2)])
        data[at : at + len(piece)] = piece
        if (
            rng.random() < 0.8 and data[block + 257 : block + 262] == b"ustar"
        ):  # Or nothing would get past the checksum.
            data[block + 148 : block + 156] = b" " * 8
            data[block + 148 : block + 155] = b"%06o\0" % sum(data[block : block + 512])
    return bytes(data[: rng.randrange(len(data))] if rng.random() < 0.2 else data)


def run(seed, rounds):
    rng, outcomes = random.Random(seed), Counter()
    with tempfile.TemporaryFile() as file:

        def outcome():
            try:
                return tar.scan(file.fileno(), "fuzz.tar")
            except DataError as error:
                return str(error)

        def scan(data):
            """The members, or None if it is refused. The C walker must make no difference to either."""
            os.ftruncate(file.fileno(), 0), os.pwrite(file.fileno(), data, 0)
            with mock.patch.object(tar, "walk", None):
                in_python = outcome()
            assert tar.walk and outcome() == in_python
            return getattr(in_python, "members", None)

        for _ in range(rounds):
            sound = sound_tar(rng)
            theirs = tarfile.TarFile(fileobj=io.BytesIO(sound)).getmembers()
            for ours, member in zip(scan(sound), theirs, strict=True):
                assert ours[0] == member.name.removeprefix("./")
                assert not member.isfile() or ours[1:] == (member.offset_data, member.size)
            if (members := scan(data := mutated(rng, sound))) is None:
                outcomes["refused"] += 1
                continue
            assert all(size >= 0 and offset + size <= len(data) for _, offset, size in members)
            table = Table(memoryview(encode_table(outcome(), Stamp(0, ""))))
            for rules in (version_1, grouping):
                own = table.under(SampleRule(grouping=rules.VERSION))
                stems = [stem for stem, fields in rules.group(members) if image_among(tuple(fields)) is not None]
                assert [own.sample(row)[0] for row in range(own.samples)] == stems
            outcomes["read"] += 1
    return outcomes


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=100_000)
    print(dict(run(**vars(parser.parse_args()))))
