"""`streamdata preview`."""

import math
from argparse import Namespace
from pathlib import Path

import torch
from PIL import Image, ImageDraw, ImageFont

from streamdata.cli.common import dataset_of, transform_of
from streamdata.cli.report import Report
from streamdata.datasets.blend import Blend
from streamdata.datasets.dataset import Dataset, blend_of, with_blend
from streamdata.datasets.source import concatenate
from streamdata.errors import DataError, printable
from streamdata.loading.loader import Loader
from streamdata.storage.files import write_output

_GAP, _FONT_SIZE, _LINE_HEIGHT, _LINES = 10, 13, 16, 3
_NARROWEST_CELL = 140
_MOST_PIXELS = 200_000_000


def run(args: Namespace) -> Report:
    path = Path(args.output)
    if (format := Image.registered_extensions().get(path.suffix.lower())) not in Image.SAVE:
        raise ValueError(f"{path} does not end as an image's name does. Use .png or .jpg.")
    if args.count * max(args.size, _NARROWEST_CELL) ** 2 > _MOST_PIXELS:
        raise ValueError(f"The sheet would pass the limit of {_MOST_PIXELS:,} pixels. Lower --count or --size.")
    if not len(data := dataset_of(args)):
        raise DataError("There is nothing to draw: the dataset has no samples.")

    loader = Loader(
        data,
        args.count,
        image_transform=transform_of(args, dtype=torch.uint8),
        fields=("image", "index", "key"),
        seed=args.seed,
        drop_last=False,
        world_size=1,
        num_workers=0,
    )
    images, indices, keys = next(iter(loader))
    if not keys:
        key, cause = loader.bad_samples[0]
        raise DataError(f"There is nothing to draw: every sample taken is bad, such as {key}: {cause}.")
    end_to_end = with_blend(data, Blend([concatenate(blend_of(data).sources)]))  # What `index` counts through in a mix.
    captions = [_caption(end_to_end, index) for index in indices.tolist()]
    with write_output(path) as file:
        _sheet(images, captions).save(file, format)
    samples = [{"key": key, "caption": caption} for key, caption in zip(keys, captions)]
    return Report({"output": str(path), "samples": samples}, [f"Wrote {path}, with {len(keys)} samples."])


def _caption(data: Dataset, index: int) -> str:
    sample = data[index]
    label, classes = sample.get("label"), data.classes or []
    if "text" in sample or label is None:
        return sample.get("text", "")
    return f"{label}: {classes[label]}" if 0 <= label < len(classes) else str(label)


def _sheet(images: torch.Tensor, captions: list[str]) -> Image.Image:
    size, columns = images.shape[-1], math.ceil(math.sqrt(1.5 * len(captions)))
    width, height = max(size, _NARROWEST_CELL) + _GAP, size + _LINES * _LINE_HEIGHT + _GAP
    sheet = Image.new("RGB", (_GAP + columns * width, _GAP + math.ceil(len(captions) / columns) * height), "white")
    draw, font = ImageDraw.Draw(sheet), _font()
    for at, (image, caption) in enumerate(zip(images, captions)):
        left, top = _GAP + at % columns * width, _GAP + at // columns * height
        sheet.paste(Image.fromarray(image.permute(1, 2, 0).numpy()), (left, top))
        for number, line in enumerate(_wrapped(printable(" ".join(caption[:500].split())), font, width - _GAP)):
            draw.text((left, top + size + 2 + number * _LINE_HEIGHT), line, "black", font)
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
