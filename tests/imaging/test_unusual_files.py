"""Images that are valid but that a plain `convert("RGB")` misreads or refuses."""

import numpy as np
import pytest
import torch
from PIL import Image, PngImagePlugin

from streamdata import ImageTransform
from streamdata.errors import SampleError
from streamdata.formats.images import decode_image
from tests.imaging.support import through_views
from tests.support.shards import encode, noise

SAMPLE_FORMAT, SIGNED = 339, 2


def tiff(values, dtype, **options):
    return encode(Image.fromarray(np.array([values], dtype)), "TIFF", **options)


@pytest.mark.parametrize(
    ("data", "levels"),
    [
        (tiff([0, 0.5, 1], np.float32), [0, 128, 255]),
        (tiff([0, 99.5, 255], np.float32), [0, 99, 255]),
        (tiff([0, 1, 7], np.float32), [0, 1, 7]),
        (tiff([1000, 15000, 29350], np.uint16, tiffinfo={SAMPLE_FORMAT: SIGNED}), [4, 58, 114]),
        (tiff([0, 200, 65535], np.uint16), [0, 1, 255]),
        (tiff([0, 257, 65535], np.int32), [0, 1, 255]),
        (tiff([0, 100, 255], np.int32), [0, 100, 255]),
    ],
    ids=range(7),
)
def test_deep_pixels_are_scaled(data, levels):
    assert np.asarray(decode_image(data))[0, :, 0].tolist() == levels


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([-1, 1], "f4"),
        ([0, 3.7], "f4"),
        ([0, 4000], "f4"),
        ([0, np.nan], "f4"),
        ([-900, 900], "i4"),
        ([0, 10**6], "i4"),
    ],
)
def test_numbers_on_no_known_scale_are_a_bad_image_but_can_be_had_as_they_are(values, dtype):
    with pytest.raises(SampleError, match=r"^its image has values from"):
        decode_image(tiff(values, dtype))
    np.testing.assert_allclose(np.asarray(decode_image(tiff(values, dtype), keep_mode=True))[0], values)


def test_a_png_with_megabytes_of_notes_is_read():
    image = noise(0, 20, 10)
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", "x" * 1_500_000, zip=True)
    for notes in ({"icc_profile": bytes(1_500_000)}, {"pnginfo": text}):
        assert decode_image(memoryview(encode(image, "PNG", **notes))).tobytes() == image.tobytes()


@pytest.mark.parametrize("format", ["JPEG", "WEBP", "PNG"])
def test_pillows_limit_on_pixels_holds_for_every_format(monkeypatch, format):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    small, suspect, large = (encode(noise(0, side, side), format) for side in (31, 40, 50))
    transform = ImageTransform(8, dtype=torch.uint8)
    through_views(transform, [small, large], bad_rows=[1])
    with pytest.warns(Image.DecompressionBombWarning):
        through_views(transform, [suspect])
