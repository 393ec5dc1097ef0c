"""Samples with several images, and members that some samples lack."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from streamdata import (
    AspectBuckets,
    DataError,
    DataWarning,
    Field,
    ImageTransform,
    Loader,
    OneOf,
    RandomResizedCrop,
    open_dataset,
)
from tests.support.shards import encode, noise, sample, write_tar

COUNTS = [12, 1, 3, 2]
RANDOM = ImageTransform(16, crop=RandomResizedCrop(), flip=0.5)


def file_of(number, place):
    return encode(noise(number * 100 + place, 20 + place, 20 + number), "PNG")


def write_albums(folder, container, files):
    if container == "tar":
        members = []
        for number, own in enumerate(files):
            members += sorted((f"{number}.{place}.png", file) for place, file in enumerate(own))
            members += [(f"{number}.json", "{}")]
        write_tar(folder / "0.tar", members)
    else:
        structs = [[{"bytes": file, "path": None} for file in own] for own in files]
        column = files if container == "bytes" else structs
        compression = "snappy" if container == "snappy" else None
        pq.write_table(pa.table({"images": column}), folder / "0.parquet", 3, compression=compression)
    return open_dataset(folder)


@pytest.fixture(params=["tar", "plain", "snappy", "bytes"])
def albums(tmp_path, request):
    files = [[file_of(number, place) for place in range(count)] for number, count in enumerate(COUNTS)]
    return write_albums(tmp_path, request.param, files)


@pytest.fixture
def masked(tmp_path):
    """Only the odd samples have a mask."""
    members = []
    for number in range(4):
        members += sample(number)
        members += [(f"{number:06d}.mask.png", encode(Image.new("L", (8, 8), number), "PNG"))] * (number % 2)
    return open_dataset(write_tar(tmp_path / "0.tar", members))


def everything(data, fields, batch_size=4, **options):
    with Loader(data, batch_size, fields=fields, shuffle=False, **{"num_workers": 0, **options}) as loader:
        return [row for batch in loader for row in batch]


def as_lists(rows):
    return [[image.tolist() for image in row] for row in rows]


def test_images_come_in_order_and_the_first_is_the_image(albums):
    sizes = [[(20 + place, 20 + number) for place in range(count)] for number, count in enumerate(COUNTS)]
    assert [[image.size for image in row] for row in everything(albums, "images")] == sizes
    assert [image.size for image in everything(albums, "image")] == [row[0] for row in sizes]
    assert [image.size for image in albums[2]["images"]] == sizes[2]


def test_each_image_gives_what_the_transform_gives_alone(albums):
    transform = ImageTransform(16)
    expected = [[transform(image) for image in row] for row in everything(albums, "images")]
    assert as_lists(everything(albums, Field("images", transform))) == as_lists(expected)
    assert as_lists(everything(albums, "images", image_transform=transform)) == as_lists(expected)


def random_tensor(image):
    return torch.rand(2)


@pytest.mark.parametrize("transform", [RANDOM, random_tensor, ImageTransform(16, then=random_tensor)])
def test_each_image_has_its_own_random_numbers_on_any_layout(tmp_path, transform):
    data = write_albums(tmp_path, "tar", [[file_of(0, 0)] * 3] * 4)
    field = Field("images", transform)
    found = as_lists(everything(data, field))
    assert len({repr(image) for row in found for image in row}) == 12
    assert as_lists(everything(data, field, 1, num_workers=1, worker_type="process")) == found
    assert as_lists(everything(data, field, 3, num_workers=1)) == found
    of_ranks = [as_lists(everything(data, field, 2, rank=rank, world_size=2)) for rank in range(2)]
    assert sorted(of_ranks[0] + of_ranks[1]) == sorted(found)


@pytest.mark.parametrize("transform", [None, RANDOM])
def test_one_damaged_image_makes_its_sample_bad(tmp_path, transform):
    data = write_albums(tmp_path, "tar", [[file_of(0, 0), b"damaged"], [file_of(1, 0), file_of(1, 1)]])
    assert [len(row) for row in everything(data, Field("images", transform))] == [2]


def test_a_row_with_no_images_is_no_sample_and_binary_views_open(tmp_path):
    with pytest.warns(DataWarning, match="1 row.* without the bytes of an image"):
        assert len(write_albums(tmp_path, "plain", [[file_of(0, 0)], [], [file_of(2, 0), None]])) == 2
    if int(pa.__version__.partition(".")[0]) < 21:
        pytest.skip("This pyarrow writes no binary views to Parquet.")
    pq.write_table(pa.table({"image": pa.array([file_of(0, 3)], pa.binary_view())}), tmp_path / "0.parquet")
    assert open_dataset(tmp_path)[0]["image"].size == (23, 20)


def test_one_of_draws_one_of_the_images(tmp_path):
    data = write_albums(tmp_path, "tar", [[file_of(0, place) for place in range(3)]] * 30)
    assert {image.width for image in everything(data, OneOf("images"))} == {20, 21, 22}
    assert next(iter(Loader(data, 4, fields=Field(OneOf("images"), RANDOM)))).shape == (4, 3, 16, 16)


def test_what_needs_one_image_for_each_sample_is_refused(masked):
    for field in (Field("images", RANDOM), Field(".mask.png", RANDOM, default=None)):
        with pytest.raises(ValueError, match="'crop' describes one image"):
            Loader(masked, 2, fields=(field, "crop"))
    buckets = ImageTransform(AspectBuckets())
    for field in (Field("images", buckets), Field(".mask.png", buckets, default=None)):
        with pytest.raises(ValueError, match="AspectBuckets sorts samples by one image each"):
            Loader(masked, 2, fields=field)


def as_tensor(image):
    return torch.tensor(np.asarray(image))


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "worker_type": "process"}, {"collate_fn": list}])
@pytest.mark.parametrize("transform", [None, as_tensor, ImageTransform(8, mean=0, std=1)])
def test_a_default_of_none_keeps_the_sample_and_skips_the_transform(masked, transform, workers):
    masks = everything(masked, Field(".mask.png", transform, default=None), 1, **workers)
    assert [mask is None for mask in masks] == [True, False, True, False]
    assert np.asarray(masks[3]).max() == pytest.approx(3 / 255 if isinstance(transform, ImageTransform) else 3)


@pytest.mark.parametrize("default", [torch.zeros(3, 8, 8), Image.new("L", (5, 5))])
def test_a_default_is_a_result_if_it_is_a_tensor_and_else_goes_through_the_transform(masked, default):
    field = Field(".mask.png", ImageTransform(8, mean=0, std=1), default=default)
    masks = next(iter(Loader(masked, 4, fields=field, shuffle=False)))
    assert (masks[:, 0, 0, 0] * 255).round().tolist() == [0, 1, 0, 3]


def test_a_default_leaves_the_crop_of_a_mask_like_its_images(masked):
    def crops(**default):
        fields = {"first": Field("image", RANDOM), "second": Field("image", RANDOM, like="first", **default)}
        return next(iter(Loader(masked, 4, fields=fields)))

    assert torch.equal(torch.stack(crops(default=None)["second"]), crops()["first"])


def test_a_default_does_not_hide_a_mistyped_or_damaged_member(tmp_path, masked):
    with pytest.raises(DataError, match="maks"):
        everything(masked, Field(".maks.png", default=None))
    data = open_dataset(write_tar(tmp_path / "1.tar", [*sample(0), ("000000.mask.png", b"damaged"), *sample(1)]))
    assert everything(data, Field(".mask.png", default=None)) == [None]
