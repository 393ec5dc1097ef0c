"""`streamdata preview`."""

import math
from argparse import Namespace
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageDraw, ImageFont

from streamdata.cli.common import dataset_of, transform_of
from streamdata.cli.report import Report
from streamdata.datasets.blend import Blend
from streamdata.datasets.dataset import Dataset, blend_of, with_blend
from streamdata.datasets.source import concatenate
from streamdata.errors import DataError, printable
from streamdata.imaging.buckets import AspectBuckets
from streamdata.imaging.patches import Patches
from streamdata.loading.loader import Loader
from streamdata.storage.files import write_output

_GAP, _FONT_SIZE, _LINE_HEIGHT, _LINES = 10, 13, 16, 3
_NARROWEST_CELL = 140
_IN_A_BUCKET = 4
_MOST_PIXELS = 200_000_000


def run(args: Namespace) -> Report:
    path = Path(args.output)
    if (format := Image.registered_extensions().get(path.suffix.lower())) not in Image.SAVE:
        raise ValueError(f"{path} does not end as an image's name does. Use .png or .jpg.")
    if args.buckets and args.patches:
        raise ValueError("Choose one of --buckets and --patches.")
    if args.count * max(_longest_side(args), _NARROWEST_CELL) ** 2 > _MOST_PIXELS:
        raise ValueError(f"The sheet would pass the limit of {_MOST_PIXELS:,} pixels. Lower --count or --size.")
    if not len(data := dataset_of(args)):
        raise DataError("There is nothing to draw: the dataset has no samples.")

    loader = Loader(
        data,
        _IN_A_BUCKET if args.buckets else args.count,
        image_transform=replace(transform_of(args, dtype=torch.uint8), size=_size_of(args)),
        fields=("image", "index", "key"),
        seed=args.seed,
        drop_last=False,
        world_size=1,
        num_workers=0,
    )
    pictures: list[Image.Image] = []
    indices: list[int] = []
    keys: list[str] = []
    for images, own_indices, own_keys in islice(loader, math.ceil(args.count / loader.batch_size)):
        pictures += _pictures(images, args)
        indices += own_indices.tolist()
        keys += own_keys
    del pictures[args.count :], indices[args.count :], keys[args.count :]
    if not keys:
        key, cause = loader.bad_samples[0]
        raise DataError(f"There is nothing to draw: every sample taken is bad, such as {key}: {cause}.")
    end_to_end = with_blend(data, Blend([concatenate(blend_of(data).sources)]))  # What `index` counts through in a mix.
    captions = [_caption(end_to_end, index) for index in indices]
    with write_output(path) as file:
        _sheet(pictures, captions).save(file, format)
    samples = [{"key": key, "caption": caption} for key, caption in zip(keys, captions)]
    return Report({"output": str(path), "samples": samples}, [f"Wrote {path}, with {len(keys)} samples."])


def _size_of(args: Namespace) -> int | Patches | AspectBuckets:
    if args.patches:
        return Patches(args.patch_size, args.patches)
    if args.buckets:  # The default buckets, scaled from 512 to this size.
        return AspectBuckets(args.size**2, max(1, args.size // 8), max(1, args.size // 2), 2 * args.size)
    return int(args.size)


def _longest_side(args: Namespace) -> int:
    """An image that is longer still is shrunk for the sheet."""
    if args.patches:
        return 2 * args.patch_size * math.ceil(math.sqrt(args.patches))
    return 2 * args.size if args.buckets else args.size


def _pictures(images: Any, args: Namespace) -> list[Image.Image]:
    if not args.patches:
        return [Image.fromarray(image.permute(1, 2, 0).numpy()) for image in images]
    pictures = []
    for patches, coordinates, is_valid in zip(images["patches"], images["patch_coord"], images["patch_valid"]):
        picture = _from_patches(patches[is_valid], coordinates[is_valid], args.patch_size)
        picture.thumbnail((_longest_side(args), _longest_side(args)))
        pictures.append(picture)
    return pictures


def _from_patches(patches: torch.Tensor, coordinates: torch.Tensor, side: int) -> Image.Image:
    """Each patch at its coordinates, with a white line between them."""
    pitch = side + 1
    rows, columns = (coordinates.amax(dim=0) + 1).tolist()
    picture = Image.new("RGB", (columns * pitch - 1, rows * pitch - 1), "white")
    for patch, (row, column) in zip(patches, coordinates.tolist()):
        picture.paste(Image.fromarray(patch.view(side, side, 3).numpy()), (column * pitch, row * pitch))
    return picture


def _caption(data: Dataset, index: int) -> str:
    sample = data[index]
    label, classes = sample.get("label"), data.classes or []
    if "text" in sample or label is None:
        return sample.get("text", "")
    return f"{label}: {classes[label]}" if 0 <= label < len(classes) else str(label)


def _sheet(pictures: list[Image.Image], captions: list[str]) -> Image.Image:
    columns = math.ceil(math.sqrt(1.5 * len(captions)))
    width = max(_NARROWEST_CELL, *(picture.width for picture in pictures)) + _GAP
    height = max(picture.height for picture in pictures) + _LINES * _LINE_HEIGHT + _GAP
    sheet = Image.new("RGB", (_GAP + columns * width, _GAP + math.ceil(len(captions) / columns) * height), "white")
    draw, font = ImageDraw.Draw(sheet), _font()
    for at, (picture, caption) in enumerate(zip(pictures, captions)):
        left, top = _GAP + at % columns * width, _GAP + at // columns * height
        sheet.paste(picture, (left, top))
        for number, line in enumerate(_wrapped(printable(" ".join(caption[:500].split())), font, width - _GAP)):
            draw.text((left, top + picture.height + 2 + number * _LINE_HEIGHT), line, "black", font)
    return sheet


def _font() -> ImageFont.ImageFont | ImageFont.FreeTypeFont:
    try:
        return ImageFont.truetype("DejaVuSans.ttf", _FONT_SIZE)  # It has more scripts than Pillow's own.
    except OSError:
        return ImageFont.load_default(_FONT_SIZE)


def _wrapped(text: str, font: ImageFont.ImageFont | ImageFont.FreeTypeFont, width: int) -> list[str]:
    lines: list[str] = []
    while text and len(lines) < _LINES:
        end = next((end for end in range(1, len(text)) if font.getlength(text[: end + 1]) > width), len(text))
        if end < len(text) and " " in text[1 : end + 1]:
            end = text.rindex(" ", 1, end + 1)
        lines.append(text[:end])
        text = text[end:].lstrip()
    return [*lines[:-1], lines[-1][:-2] + "…"] if text else lines
