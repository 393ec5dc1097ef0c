"""From stored images to rows of a batch: one decode, and any number of views."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from streamdata.errors import SampleError
from streamdata.formats.images import MOST_PIXELS, Pixels, StoredImage, decode_image
from streamdata.imaging import crops, kernel
from streamdata.imaging.augment import RandAugment
from streamdata.imaging.kernel import Format
from streamdata.order.hashing import Words, uniform


@dataclass(frozen=True)
class View:
    """An `ImageTransform` in one epoch, as far as the kernel and RandAugment take it."""

    format: Format
    crop: crops.CenterCrop | crops.RandomResizedCrop
    flip: float
    augment: RandAugment | None

    def geometry(self, sizes: crops.Sizes, keys: Words) -> crops.Geometry:
        geometry = self.crop._geometry(sizes, self.format.size, keys)
        if self.flip:
            geometry[:, crops.FLIP] = uniform(keys, 1, stream=crops.FLIP_STREAM)[:, 0] < self.flip
        return geometry


# A view, the key of each image's random numbers for it, and a row of bytes for each image.
Job = tuple[View, Words, Pixels]


def render_views(
    images: Sequence[StoredImage | None], jobs: Sequence[Job], *, exif_orientation: bool = False
) -> dict[int, SampleError]:
    """Fills each job's rows, except where an image is None. Returns the rows that were bad."""
    direct: list[StoredImage] = [
        b"" if image is None or (exif_orientation and not isinstance(image, np.ndarray)) else image for image in images
    ]
    done = _render(direct, jobs)
    failures = {}
    for row, image in enumerate(images):
        if image is not None and not done[row]:  # Not an ordinary JPEG: Pillow decodes it, or says why not.
            try:
                pixels = np.asarray(decode_image(image, exif_orientation=exif_orientation))
            except SampleError as error:
                failures[row] = error.with_traceback(None)
                continue
            one = slice(row, row + 1)
            if not _render([pixels], [(view, keys[one], out[one]) for view, keys, out in jobs])[0]:
                raise MemoryError(f"No memory to resize an image of {pixels.shape[1]}×{pixels.shape[0]} pixels.")
    return failures


def _render(images: list[StoredImage], jobs: Sequence[Job]) -> Sequence[int]:
    sizes = kernel.measure(images)
    areas = sizes.prod(axis=1, dtype=np.int64)
    for row in np.flatnonzero((areas == 0) | (areas > MOST_PIXELS)).tolist():
        if not (areas[row] and isinstance(images[row], np.ndarray)):
            images[row], sizes[row] = b"", 1

    targets = []
    for view, keys, out in jobs:
        format = view.format
        if view.augment:  # It works on bytes, between the crop and normalisation.
            format = Format(format.size, format.bicubic)
            out = np.empty((len(images), format.image_bytes), np.uint8)
        targets.append((format, view.geometry(sizes, keys), out))
    done = kernel.render(images, targets)

    for (view, keys, out), (_, _, cropped) in zip(jobs, targets):
        if view.augment:
            size, draws = view.format.size, uniform(keys, view.augment.depth, stream=crops.AUGMENT_STREAM)
            augmented: list[StoredImage] = [
                np.asarray(view.augment._apply(Image.fromarray(pixels.reshape(size, size, 3)), own)) if made else b""
                for pixels, own, made in zip(cropped, draws.tolist(), done)
            ]
            kernel.render(augmented, [(view.format, crops.uncropped(size, len(images)), out)])
    return done
