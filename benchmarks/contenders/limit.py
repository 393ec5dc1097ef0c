"""The limit: libjpeg-turbo decoding the same bytes from memory, and doing nothing else."""

import tarfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import simplejpeg

from benchmarks.contenders import Job


def epochs(job: Job) -> Iterator[Any]:
    with tarfile.open(min(Path(job.source).glob("*.tar"))) as shard:
        images = [shard.extractfile(member).read() for member in shard if member.name.endswith(".jpg")]
    largest = max(3 * height * width for height, width, _, _ in map(simplejpeg.decode_jpeg_header, images))
    runs = [images[start : start + 50] for start in range(0, len(images), 50)] * 100
    buffers = [bytearray(largest) for _ in range(job.workers)]

    def decode(run: list[bytes]) -> list[bytes]:
        buffer = buffers.pop()
        for image in run:
            simplejpeg.decode_jpeg(image, buffer=buffer, strict=False)
        buffers.append(buffer)
        return run

    with ThreadPoolExecutor(job.workers) as pool:
        while True:
            yield pool.map(decode, runs)
