"""The limit for WebP and PNG: Pillow decoding the same bytes from memory, and doing nothing else."""

import io
import tarfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from PIL import Image

from benchmarks.contenders import Job

_RUN = 25
_images: list[bytes] = []


def _read(source: str) -> None:
    with tarfile.open(min(Path(source).glob("*.tar"))) as shard:
        _images.extend(shard.extractfile(member).read() for member in shard if not member.name.endswith(".txt"))


def _decode(number: int) -> range:
    run = range(number * _RUN, (number + 1) * _RUN)
    for place in run:
        Image.open(io.BytesIO(_images[place % len(_images)])).load()
    return run


def epochs(job: Job) -> Iterator[Any]:
    """In processes, so that the GIL does not lower the limit."""
    with ProcessPoolExecutor(job.workers, initializer=_read, initargs=(job.source,)) as pool:
        while True:
            yield pool.map(_decode, range(2000))
