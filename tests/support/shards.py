"""Small shards. Sample n has the stem n, the caption "caption n", the label n, and its own picture."""

import io
import tarfile
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image


def picture(seed, width=40, height=30):
    """Smooth, as photos are."""
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def noise(seed, width, height):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def encode(image, format="JPEG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


@cache
def jpeg(number=0):
    return encode(picture(number, 40 + number % 7, 30 + number % 5 * 5))


def sample(number, image=None):
    stem = f"{number:06d}"
    image = jpeg(number) if image is None else image
    return [(f"{stem}.jpg", image), (f"{stem}.txt", f"caption {number}"), (f"{stem}.cls", str(number))]


def link(name, target, kind=tarfile.SYMTYPE):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = kind, target
    return info, b""


def tar_bytes(members, format=tarfile.PAX_FORMAT):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=format) as archive:
        for name, data in members:
            data = data.encode() if isinstance(data, str) else data
            info = name if isinstance(name, tarfile.TarInfo) else tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def write(path, data):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def write_tar(path, members, **options):
    return write(path, tar_bytes(members, **options))


def samples(numbers, bad=()):
    return [member for number in numbers for member in sample(number, b"not an image" if number in bad else None)]


def write_shards(folder, counts, *, first=0, bad=(), name="{:05d}.tar"):
    for shard, count in enumerate(counts):
        write_tar(Path(folder) / name.format(shard), samples(range(first, first + count), bad))
        first += count
    return Path(folder)


def npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()
