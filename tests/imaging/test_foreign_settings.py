"""Settings that are written as another library takes them, and depths that a file declares."""

import io
import struct

import numpy as np
import pytest
from PIL import Image
from torchvision import transforms as T

from streamdata import AspectBuckets, ImageTransform, RandomErasing, RandomResizedCrop, Solarize
from streamdata.formats.images import decode_image


@pytest.mark.parametrize(
    ("make", "remedy"),
    [
        (lambda: RandomResizedCrop(224), "The size goes to the transform"),
        (lambda: RandomResizedCrop((224, 224), (0.08, 1)), "The size goes to the transform"),
        (lambda: RandomResizedCrop(scale=(1, 100)), "a share of the area"),
        (lambda: ImageTransform(mean=(123.7, 116.3, 103.5)), "by 255"),
        (lambda: ImageTransform(std=(58.4, 57.1, 57.4)), "by 255"),
        (lambda: ImageTransform(mean=0, std=255), "by 255"),
        (lambda: ImageTransform(flip=True), "Pass 0.5"),
        (lambda: ImageTransform(augment=RandomErasing(value=128)), "level / 255"),
        (lambda: ImageTransform(then=T.Normalize([0.5] * 3, [0.5] * 3)), "mean=0, std=1"),
        (lambda: Solarize(0.5), "pass 128"),
        (lambda: AspectBuckets(1024), "a number of pixels"),
    ],
)
def test_a_setting_on_another_librarys_scale_is_refused(make, remedy):
    with pytest.raises(ValueError, match=remedy):
        make()


def test_unusual_settings_that_mean_what_they_say_are_taken():
    assert RandomResizedCrop(scale=(0.9, 1.1)).scale == (0.9, 1.1)
    white = Image.new("RGB", (8, 8), "white")
    assert ImageTransform(8, mean=0, std=1 / 255)(white).round().unique().tolist() == [255]
    undo_and_invert = T.Compose([T.Normalize([-1] * 3, [2] * 3), T.RandomInvert(1)])
    assert ImageTransform(8, mean=0.5, std=0.5, then=undo_and_invert)(white).round().unique().tolist() == [0]


@pytest.mark.parametrize("side", [256, 768, 1024, 2048])
def test_buckets_have_the_area_that_is_asked_for(side):
    shapes = AspectBuckets(area=side * side, step=side // 8).shapes
    assert shapes == [(height * side // 512, width * side // 512) for height, width in AspectBuckets().shapes]


def test_a_wide_bucket_of_a_megapixel_is_not_capped():
    assert AspectBuckets(area=1024 * 1024).best_for(np.log(16 / 9)) == (768, 1344)


def grey_tiff(bits, pixels, more_tags):
    """Returns a TIFF of two pixels."""
    tags = {256: 2, 257: 1, 258: bits, 259: 1, 262: 1, 273: 8, 278: 1, 279: len(pixels), **more_tags}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I4sH", 12, pixels, len(tags)) + entries + bytes(4)


def levels(stored):
    return np.asarray(decode_image(stored))[0, :, 0].tolist()


def test_a_tiff_of_12_bits_is_scaled():
    assert levels(grey_tiff(12, bytes.fromhex("fff800"), {})) == [255, 128]


@pytest.mark.parametrize("bits", [10, 12, 14])
def test_a_tiff_that_uses_some_of_its_16_bits_is_scaled(bits):
    pixels = struct.pack("<HH", 2**bits - 1, 2 ** (bits - 1))
    assert levels(grey_tiff(16, pixels, {281: 2**bits - 1})) == [255, 128]


def test_a_dark_tiff_of_16_bits_stays_dark():
    file = io.BytesIO()
    Image.fromarray(np.array([[4095, 0]], np.uint16)).save(file, "TIFF")
    assert levels(file.getvalue()) == [16, 0]
