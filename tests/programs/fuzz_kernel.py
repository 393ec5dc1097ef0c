"""Fuzzes the C kernel under AddressSanitizer: python -m tests.programs.fuzz_kernel --seed 1 --rounds 1000000"""

import argparse
import io
import os
import random
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import numpy as np
import PIL._imaging
import PIL._webp
from PIL import Image

NATIVE = Path(__file__).parents[2] / "streamdata/imaging/native"


def sanitizer():
    path = shutil.which("gcc") and subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    return path if path and os.path.isabs(path) else None


def build_and_rerun():
    with tempfile.TemporaryDirectory() as folder:
        flags = [
            "-O1",
            "-fsanitize=float-cast-overflow",
            "-g",
            "-ffp-contract=off",
            "-fsanitize=address,undefined",
            "-fno-sanitize-recover=all",
            "-shared",
            "-fPIC",
        ]
        include = sysconfig.get_path("include")
        subprocess.run(["gcc", *flags, f"-I{include}", *NATIVE.glob("*.c"), "-o", f"{folder}/_kernel.so"], check=True)
        environment = {
            "LD_PRELOAD": sanitizer(),
            "ASAN_OPTIONS": "detect_leaks=0",
            "PYTHONPATH": folder,
            "PYTHONMALLOC": "malloc",
        }
        return subprocess.run(
            [sys.executable, __file__, *sys.argv[1:], "--built"], env=os.environ | environment
        ).returncode


def random_image(rng):
    width, height = (rng.choice([1, 2, 3, 8, 17, rng.randrange(1, 120), rng.randrange(1, 700)]) for _ in range(2))
    pixels = np.frombuffer(rng.randbytes(3 * width * height), np.uint8).reshape(height, width, 3).copy()
    if rng.random() < 0.4:
        return pixels
    image, file = Image.fromarray(pixels).convert(rng.choice(["RGB", "RGB", "L", "CMYK"])), io.BytesIO()
    exif = Image.Exif()
    exif[0x0112] = rng.randrange(10)
    if rng.random() < 0.1 and width * height < 10_000:
        image.save(file, "WEBP", method=0, lossless=rng.random() < 0.3)
    else:
        image.save(file, "JPEG", quality=30, subsampling=rng.randrange(3), progressive=rng.random() < 0.3, exif=exif)
    data = bytearray(file.getvalue())
    for _ in range(rng.choice([0, 0, 1, 5])):
        data[rng.randrange(min(len(data), rng.choice([60, 200, 700, len(data)])))] = rng.choice(
            [0, 255, rng.randrange(256)]
        )
    return np.frombuffer(data[: rng.choice([len(data)] * 5 + [rng.randrange(len(data))])], np.uint8).copy()


def random_axis(rng, side, size):
    start = rng.choice([0, rng.randrange(side)])
    length = rng.choice([side - start, rng.randrange(1, side - start + 1)]) + (rng.random() < 0.02)  # Or just outside.
    resized = max(1, rng.choice([size, size, length, rng.randrange(3 * size), rng.randrange(2**31)]))
    offset = rng.choice(
        [0, max(0, resized - size), rng.randrange(1 - size, resized - size + 1), min(resized - 1, size)]
    )
    return [start, length, resized, offset, size, rng.randrange(2)]


def random_operation(rng):
    def argument():
        return rng.choice([0, 0, 1, rng.uniform(-2, 2), rng.randrange(-9, 300), rng.uniform(-(2**24), 2**24)])

    return [rng.randrange(15), *(argument() for _ in range(10))]


def random_view(rng, sides):
    layout, element = rng.randrange(3), rng.randrange(4)
    patch = rng.choice([1, 3, 8, 14, 16])
    if layout == 2:
        width, height = (patch * rng.randrange(1, 5) for _ in range(2))
        pixels = width * height + patch * patch * rng.randrange(3)
    else:
        width, height = (rng.choice([1, 3, 8, 32, rng.randrange(1, 70)]) for _ in range(2))
        pixels = width * height
    axes = [*random_axis(rng, sides[0], width), *random_axis(rng, sides[1], height)]
    geometry = np.array([*axes, rng.random() < 0.3, rng.randrange(3)], np.int32)
    operations = np.array([random_operation(rng) for _ in range(rng.choice([0, 0, 1, 4]))], float)
    out = np.zeros(3 * pixels * [1, 2, 2, 4][element], np.uint8)
    gap = rng.choice([0, 1, 2.5])
    return (geometry, operations, out, (1, 2, 3), gap, layout, patch, element, (0.02,) * 3, (-1.8,) * 3)


def fuzz(kernel, seed, rounds):
    assert kernel.bind_libjpeg(os.fsencode(PIL._imaging.__file__))
    assert kernel.bind_libwebp(os.fsencode(PIL._webp.__file__))
    rng, rendered = random.Random(seed), 0
    for _ in range(rounds):
        image = random_image(rng)
        header = np.frombuffer(kernel.measure([image], True), np.int32).tolist()
        sides = [min(max(1, side), 2000) for side in header[:2]]
        views = [random_view(rng, sides) for _ in range(rng.randrange(1, 3))]
        [done] = kernel.render([image], views, 0)
        portable = [view[2].tobytes() for view in views]
        for instruction_set in range(1, len(kernel.instructions())):
            for view in views:
                view[2].fill(0)
            assert kernel.render([image], views, instruction_set) == bytes([done])
            assert portable == [view[2].tobytes() for view in views]
        rendered += done
    print(rendered, "rendered", rounds - rendered, "refused")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=100_000)
    parser.add_argument("--built", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    sys.exit(fuzz(__import__("_kernel"), args.seed, args.rounds) if args.built else build_and_rerun())
