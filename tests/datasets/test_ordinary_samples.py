"""Samples as people really have them, through `Loader` and through the datapipes."""

import codecs
import io
import json
import struct

import numpy as np
import pytest
import torch
from PIL import Image, features

from streamdata import DataWarning, ImageTransform, Loader, open_dataset
from tests.support.readers import chain
from tests.support.shards import encode, jpeg, noise, picture, samples, write_tar

PHOTO = picture(1)
LEVELS = ImageTransform(12, dtype=torch.uint8)


@pytest.fixture
def shard(tmp_path):
    return lambda *members: write_tar(tmp_path / "0.tar", members)


def through_kernel(path, **options):
    [images] = Loader(open_dataset(path), 9, image_transform=LEVELS, fields="image", shuffle=False, **options)
    return images


def stems_and_texts(rows):
    return [(key.rpartition("/")[2], text) for _, text, key in rows]


def test_members_need_not_be_adjacent(read, shard):
    path = shard(("b.jpg", jpeg()), ("a.jpg", jpeg()), ("a.txt", "A"), ("b.txt", "B"))
    assert stems_and_texts(read(path)) == [("b", "B"), ("a", "A")]


def test_dots_belong_to_the_stem_when_a_caption_shares_them(read, shard):
    path = shard(
        ("img.v1.jpg", jpeg()),
        ("img.v1.txt", "1"),
        ("img.v2.jpg", jpeg()),
        ("img.v2.txt", "2"),
        ("img.v2.seg.png", b"m"),
    )
    assert stems_and_texts(read(path)) == [("img.v1", "1"), ("img.v2", "2")]
    assert open_dataset(path)[1][".seg.png"] == b"m"


def test_compound_extensions_are_fields_and_the_plain_image_is_the_image(read, shard):
    mask = encode(picture(0, 5, 5), "PNG")
    path = shard(("a.seg.png", mask), ("a.jpg", encode(PHOTO)), ("a.txt", "A"), ("b.left.png", mask), ("b.txt", "B"))
    assert [image.size for image, _, _ in read(path)] == [PHOTO.size, (5, 5)]
    assert next(iter(chain(path)))[".seg.png"].read() == mask


def test_the_kth_occurrence_of_a_name_belongs_to_the_kth_sample(read, shard):
    wide = encode(picture(0, 99, 9))
    rows = read(shard(("a.jpg", encode(PHOTO)), ("a.jpg", wide), ("a.txt", "first"), ("a.txt", "second")))
    assert [(image.size, text) for image, text, _ in rows] == [(PHOTO.size, "first"), ((99, 9), "second")]
    assert rows[0][2] == rows[1][2]


IMAGES = {
    "a.jpeg": encode(PHOTO, progressive=True),
    "b.JPEG": encode(PHOTO, subsampling="4:2:2"),
    "c.jpg": encode(PHOTO.convert("L")),
    "d.jpg": encode(PHOTO.convert("CMYK")),
    "e.jpg": encode(PHOTO, "PNG"),
    "f.Png": encode(PHOTO.convert("P"), "PNG"),
    "g.png": encode(Image.merge("RGBA", [*PHOTO.split(), PHOTO.convert("L")]), "PNG"),
    "h.webp": encode(PHOTO, "WEBP"),
    "i.bmp": encode(PHOTO, "BMP"),
    "j.gif": encode(PHOTO, "GIF"),
    "k.tif": encode(PHOTO, "TIFF"),
    "l.jpg": encode(picture(0, 1, 1)),
    "m.jpg": encode(picture(0, 1, 5000)),
    "n.jpg": encode(PHOTO) + b"trailing bytes",
    "o.jpg": encode(PHOTO).replace(b"\xff\xda", b"stray\xff\xda", 1),
    "p.jpg": encode(PHOTO, keep_rgb=True),
} | ({"q.avif": encode(PHOTO, "AVIF")} if features.check("avif") else {})


@pytest.mark.parametrize("name", IMAGES)
def test_any_image_is_what_pillow_makes_of_it(read, shard, name):
    path, expected = (
        shard((name, IMAGES[name]), (f"{name[0]}.txt", "")),
        Image.open(io.BytesIO(IMAGES[name])).convert("RGB"),
    )
    [(image, _, _)] = read(path)
    assert (image.mode, image.tobytes()) == ("RGB", expected.tobytes())
    assert through_kernel(path)[0].equal(LEVELS(expected))


def test_16_bit_grey_is_scaled_not_clipped(read, shard):
    deep = Image.fromarray(np.array([[0, 257 * 100, 65535]], np.uint16))
    path = shard(("a.png", encode(deep, "PNG")), ("a.txt", ""))
    assert np.asarray(read(path)[0][0])[0, :, 0].tolist() == [0, 100, 255]
    assert through_kernel(path)[0].equal(LEVELS(deep))


def test_exif_orientation_is_applied_only_when_asked(read, shard):
    (exif := Image.Exif())[0x0112] = 6
    path = shard(("a.jpg", encode(PHOTO, exif=exif)), ("a.txt", ""))
    plain, turned = read(path)[0][0], read(path, exif_orientation=True)[0][0]
    assert (plain.size, turned.tobytes()) == (PHOTO.size, plain.transpose(Image.Transpose.ROTATE_270).tobytes())
    assert through_kernel(path, exif_orientation=True)[0].equal(LEVELS(turned))


def test_groups_without_an_image_are_counted_in_one_warning(read, shard):
    with pytest.warns(DataWarning, match="has 3 group") as caught:
        assert len(read(shard(("README.txt", "hi"), ("meta.json", "{}"), ("LICENSE", ""), *samples([0])))) == 1
    assert len(caught) == 1


def enormous():
    data = encode(PHOTO)
    at = data.index(b"\xff\xc0") + 5
    return data[:at] + struct.pack(">HH", 14_000, 14_000) + data[at + 4 :]


TALL = encode(noise(0, 20, 400))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (TALL[:-300], "truncated"),  # Far below the crop.
        (encode(PHOTO, "PNG")[:-300], "truncated"),
        (b"<html>404</html>", "HTML"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "no known format"),
        (enormous(), "pixels"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_an_image_that_is_none_is_bad(read, shard, caplog, monkeypatch, data, cause):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)  # As many training scripts do.
    path = shard(("a.jpg", data), ("a.txt", ""), *samples([1]))
    assert (len(read(path)), len(through_kernel(path))) == (1, 1)
    assert [cause in message and "0.tar/a" in message for message in caplog.messages] == [True, True]


@pytest.mark.parametrize(
    ("members", "text", "texts"),
    [
        ({"json": '{"caption": "no"}', "caption": "no", "text": "no", "txt": "yes"}, "yes", ["yes"]),
        ({"json": '{"caption": "no"}', "caption": "no", "text": "yes"}, "yes", ["yes"]),
        ({"json": '{"caption": "no"}', "CAPTION": "yes"}, "yes", ["yes"]),
        ({"json": '{"txt": "no", "text": "no", "caption": "yes"}'}, "yes", ["yes"]),
        ({"json": '\ufeff{"caption": null, "txt": "yes"}'}, "yes", ["yes"]),
        ({"txt": "\ufeff é \r\n"}, " é \r\n", [" é "]),
        ({"txt": codecs.BOM_UTF16_LE + "é猫".encode("utf-16-le")}, "é猫", ["é猫"]),
        ({"txt": codecs.BOM_UTF16_BE + "é猫".encode("utf-16-be")}, "é猫", ["é猫"]),
        ({"txt": ""}, "", []),
        ({"txt": codecs.BOM_UTF16_LE}, "", []),
        ({"txt": "one\r\n\r\ntwo\u2028still\n"}, "one\r\n\r\ntwo\u2028still\n", ["one", "two\u2028still"]),
        ({"json": json.dumps({"caption": ["one", "", "two"]})}, "one", ["one", "two"]),
    ],
)
def test_the_caption_is_found_and_left_untouched(read, shard, members, text, texts):
    path = shard(("a.jpg", jpeg()), *((f"a.{extension}", data) for extension, data in members.items()))
    assert read(path)[0][1] == text
    assert list(Loader(open_dataset(path), 1, fields="texts")) == [[texts]]


def test_a_missing_caption_is_bad_and_none_at_all_is_an_error(read, shard, caplog):
    assert len(read(shard(("a.jpg", jpeg()), ("b.jpg", jpeg()), ("b.json", "[" * 100_000), *samples([1])))) == 1
    assert "it has no text" in caplog.text and "JSON is malformed" in caplog.text
    with pytest.raises(Exception, match=r"present are: \.cls, \.jpg"):
        read(shard(("a.jpg", jpeg()), ("a.cls", "1")))


def test_labels_are_integers(shard):
    labels = {
        "a.cls": " 7\n",
        "b.cls": "\ufeff-1",
        "c.json": '{"label": 9}',
        "d.cls": "cat",
        "e.json": '{"label": 1.5}',
    }
    path = shard(*(member for name, data in labels.items() for member in ((f"{name[0]}.jpg", jpeg()), (name, data))))
    loader = Loader(open_dataset(path), 9, fields="label", shuffle=False)
    assert [batch.tolist() for batch in loader] == [[7, -1, 9]]
    assert loader.num_bad == 2
