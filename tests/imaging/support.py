"""Ways into the image path below the loader."""

import numpy as np
import pytest
import torch
from PIL import Image

from streamdata.imaging import kernel
from streamdata.imaging.formats import Format
from streamdata.imaging.geometry import Geometry
from streamdata.imaging.operations import ROW_LENGTH
from streamdata.imaging.transform import view_of
from streamdata.imaging.views import ViewJob, render_views
from streamdata.order.hashing import hash_words

needs_pillow_13 = pytest.mark.skipif(int(Image.__version__.split(".")[0]) < 13, reason="needs its order of passes")


def difference(ours, theirs):
    return float(np.abs(np.asarray(ours, float) - np.asarray(theirs, float)).mean())


def distance(ours, theirs):
    """Kolmogorov and Smirnov's: the largest gap between two distribution functions."""
    points = np.concatenate([ours, theirs])
    shares = [np.searchsorted(np.sort(values), points, side="right") / len(values) for values in (ours, theirs)]
    return np.abs(shares[0] - shares[1]).max()


def render(images, format, geometry, operations=None, **options):
    if operations is None:
        operations = np.zeros((len(images), 0, ROW_LENGTH))
    memory = torch.ones((len(images), format.image_bytes), dtype=torch.uint8)
    rows = geometry.for_kernel(*kernel.measure(images))
    assert all(kernel.render(images, [kernel.Target(format, rows, operations, memory.numpy())], **options))
    return format.as_images(memory)


def operated_on(image, rows, **options):
    """A PIL image after some rows of operations, as H×W×3 levels."""
    geometry = Geometry.of([image.size], image.size)
    operations = np.array(rows, float).reshape(1, -1, ROW_LENGTH)
    levels = render([np.asarray(image)], Format(image.height, image.width), geometry, operations, **options)
    return levels[0].permute(1, 2, 0).numpy()


def keys_of(count):
    return hash_words(np.arange(count))


def through_views(transform, images, *, boxes=None, bad_rows=(), **options):
    """Each image's random numbers follow from its place in the list."""
    view = view_of(transform, 0)
    memory = torch.ones((len(images), view.format.image_bytes), dtype=torch.uint8)
    failures = render_views(images, [ViewJob(view, keys_of(len(images)), memory.numpy(), boxes)], **options)
    assert list(failures) == list(bad_rows)
    return view.format.as_images(memory)
