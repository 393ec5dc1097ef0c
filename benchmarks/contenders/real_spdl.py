"""SPDL: its tar reader and its threads, FFmpeg to decode, crop and resize, and torchvision for the rest."""

from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from typing import Any

import spdl.io
import torch
from spdl.pipeline import PipelineBuilder
from torch.utils.data import default_collate
from torchvision import transforms as T

from benchmarks.contenders import SIZE, Job, recipes


def _samples(job: Job) -> Iterator[tuple[bytes, str]]:
    """In stored order, which spares it a shuffle."""
    for path in cycle(sorted(Path(job.source).glob("*.tar"))):
        with path.open("rb") as file:
            members = spdl.io.iter_tarfile(file)
            for (_, image), (_, caption) in zip(members, members):
                yield image, caption.decode()


def _filters(crop: list[Any], packets: Any) -> str:
    scale = f"scale={SIZE}:{SIZE}:flags=bicubic"
    if isinstance(crop[0], T.RandomResizedCrop):
        shape = torch.empty(3, packets.codec.height, packets.codec.width, device="meta")
        top, left, height, width = T.RandomResizedCrop.get_params(shape, crop[0].scale, crop[0].ratio)
        return f"crop={width}:{height}:{left}:{top},{scale},format=rgb24"
    if isinstance(crop[-1], T.CenterCrop):
        return f"{scale}:force_original_aspect_ratio=increase,format=rgb24,crop={SIZE}:{SIZE}"
    return f"{scale},format=rgb24"


def epochs(job: Job) -> Iterator[Any]:
    torch.set_num_threads(1)  # The pipeline's threads take the cores.
    recipe = job.options["recipe"]
    views = recipes.views_of(recipe, T)
    crops_in_ffmpeg = len(views) == 1  # Several views share one decode of the whole image.
    prepare = recipes.Preparation(recipe, recipes.for_tensors(recipe, is_cropped=crops_in_ffmpeg))

    def load(sample: tuple[bytes, str]) -> Any:
        data, caption = sample
        packets = spdl.io.demux_image(data)
        filters = _filters(views[0].crop, packets) if crops_in_ffmpeg else "format=rgb24"
        pixels = spdl.io.convert_frames(spdl.io.decode_packets(packets, filter_desc=filters))
        return prepare(spdl.io.to_torch(pixels).permute(2, 0, 1), caption)

    load(next(_samples(job)))  # It sets up FFmpeg on first use, which can abort if two threads do so at once.
    builder = PipelineBuilder().add_source(_samples(job)).pipe(load, concurrency=job.workers)
    builder = builder.aggregate(job.batch_size).pipe(default_collate).add_sink(3)
    pipeline = builder.build(num_threads=job.workers + 1, max_failures=0)
    with pipeline.auto_stop():
        yield (batch[0] for batch in pipeline.get_iterator())
