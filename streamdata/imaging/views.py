"""From stored images to rows of a batch: one decode, and any number of views."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from streamdata.errors import SampleError, detached
from streamdata.formats.images import MOST_PIXELS, Pixels, StoredImage, decode_image
from streamdata.imaging import crops, kernel
from streamdata.imaging.augment import RandAugment
from streamdata.imaging.kernel import Format
from streamdata.order.hashing import Ints, Words, uniform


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

    @property
    def can_normalize_on_device(self) -> bool:
        """Whether `format.normalise` of this view's uint8 levels gives all that the kernel would."""
        return True


@dataclass(frozen=True)
class ViewJob:
    """One view of some images. Each array has a row for each image."""

    view: View
    keys: Words  # Of the random numbers.
    out: Pixels  # Rows of `view.format.image_bytes` bytes.
    boxes: Ints | None = None  # Filled with the `crop` field, if given.

    def only(self, row: int) -> "ViewJob":
        rows = slice(row, row + 1)
        boxes = None if self.boxes is None else self.boxes[rows]
        return ViewJob(self.view, self.keys[rows], self.out[rows], boxes)


def render_views(
    images: Sequence[StoredImage | None], jobs: Sequence[ViewJob], *, exif_orientation: bool = False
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
                failures[row] = detached(error)
                continue
            if not _render([pixels], [job.only(row) for job in jobs])[0]:
                raise MemoryError(f"No memory to resize an image of {pixels.shape[1]}×{pixels.shape[0]} pixels.")
    return failures


def _render(images: list[StoredImage], jobs: Sequence[ViewJob]) -> Sequence[int]:
    sizes = kernel.measure(images)
    areas = sizes.prod(axis=1, dtype=np.int64)
    for row in np.flatnonzero((areas == 0) | (areas > MOST_PIXELS)).tolist():
        if not (areas[row] and isinstance(images[row], np.ndarray)):
            images[row], sizes[row] = b"", 1

    targets = []
    for job in jobs:
        view, keys, out = job.view, job.keys, job.out
        format = view.format
        if view.augment:  # It works on bytes, between the crop and normalisation.
            format = Format(format.size, format.bicubic)
            out = np.empty((len(images), format.image_bytes), np.uint8)
        geometry = view.geometry(sizes, keys)
        if job.boxes is not None:
            job.boxes[:] = crops.source_boxes(geometry, sizes, format.size)
        targets.append((format, geometry, out))
    done = kernel.render(images, targets)

    for job, (_, _, cropped) in zip(jobs, targets):
        view, keys, out = job.view, job.keys, job.out
        if view.augment:
            size, draws = view.format.size, uniform(keys, view.augment.depth, stream=crops.AUGMENT_STREAM)
            augmented: list[StoredImage] = [
                np.asarray(view.augment._apply(Image.fromarray(pixels.reshape(size, size, 3)), own)) if made else b""
                for pixels, own, made in zip(cropped, draws.tolist(), done)
            ]
            kernel.render(augmented, [(view.format, crops.uncropped(size, len(images)), out)])
    return done
