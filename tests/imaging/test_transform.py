import pickle

import numpy as np
import pytest
import torch
from torchvision import transforms as T
from torchvision.transforms import v2

from streamdata import (
    CenterCrop,
    ColorJitter,
    GaussianBlur,
    Grayscale,
    ImageTransform,
    Pad,
    RandAugment,
    RandomCrop,
    RandomErasing,
    RandomResizedCrop,
    ResolutionRamp,
    Solarize,
    Squash,
)
from streamdata.imaging.transform import view_of
from streamdata.order.hashing import hash_words
from tests.imaging.support import difference, distance, through_views
from tests.support.shards import noise, picture

BICUBIC = T.InterpolationMode.BICUBIC


@pytest.mark.parametrize("shape", [(500, 375), (60, 400), (1000, 30)])
@pytest.mark.parametrize("scale", [(0.08, 1.0), (0.9, 1.0)])
def test_random_crops_are_distributed_as_torchvisions_are(shape, scale):
    torch.manual_seed(0)
    image, count = picture(0, *shape), 3000
    theirs = np.array([T.RandomResizedCrop.get_params(image, scale, (3 / 4, 4 / 3)) for _ in range(count)])
    view = view_of(ImageTransform(crop=RandomResizedCrop(scale), flip=0.3), 0)
    sizes = np.array([shape] * count)
    ours = view.geometry(sizes, hash_words(np.arange(count))).source_boxes(sizes)
    for column, their_column in enumerate(theirs.T):
        assert distance(ours[:, column], their_column) < 0.05  # Chance exceeds this once in a thousand.
    assert ours[:, 6].mean() == pytest.approx(0.3, abs=0.03)


def test_randaugment_applies_depth_operations_and_then_normalises():
    image, plain = picture(0), ImageTransform(16)
    assert torch.equal(ImageTransform(16, augment=RandAugment(depth=0))(image), plain(image))
    torch.manual_seed(0)
    results = [ImageTransform(16, augment=RandAugment())(image) for _ in range(30)]
    assert len({result.sum().item() for result in results}) > 20


def test_called_on_an_image_it_follows_torchs_seed():
    transform = pickle.loads(pickle.dumps(ImageTransform(16, crop=RandomResizedCrop(), then=torch.neg)))
    torch.manual_seed(1)
    first, second = transform(picture(0)), transform(picture(0))
    torch.manual_seed(1)
    assert torch.equal(transform(picture(0)), first)
    assert not torch.equal(first, second)


def test_a_ramp_is_linear_in_multiples_of_32():
    assert [ResolutionRamp(128, 256, 2, 6)(epoch) for epoch in range(8)] == [128, 128, 128, 160, 192, 224, 256, 256]
    assert [ResolutionRamp(160, 224, 0, 10)(epoch) for epoch in (2, 3, 7, 8)] == [160, 192, 192, 224]
    assert ResolutionRamp()(0) == 224


@pytest.mark.parametrize(
    "settings",
    [
        {"size": 0},
        {"flip": 2},
        {"dtype": torch.int64},
        {"std": (1, 0, 1)},
        {"mean": (1, 2)},
        {"crop": T.CenterCrop(3)},
        {"size": (3, 4, 5)},
        {"size": (3, 0)},
        {"reducing_gap": 0.5},
        {"interpolation": "nearest"},
        {"augment": [T.ColorJitter()]},
        {"augment": [RandomErasing(), Grayscale()]},
        {"dtype": torch.uint8, "augment": RandomErasing(value="random")},
    ],
)
def test_meaningless_settings_are_refused_by_name(settings):
    with pytest.raises((ValueError, TypeError), match=next(iter(settings))):
        ImageTransform(**settings)


def test_a_centre_crop_cannot_be_larger_than_the_image():
    with pytest.raises(ValueError, match="at most 1"):
        CenterCrop(256 / 224)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (ColorJitter, {"brightness": -1}),
        (ColorJitter, {"hue": 0.6}),
        (ColorJitter, {"contrast": (2, 1)}),
        (Grayscale, {"p": 2}),
        (GaussianBlur, {"kernel_size": 4}),
        (GaussianBlur, {"sigma": 0}),
        (Solarize, {"threshold": 300}),
        (RandomErasing, {"scale": (0, 2)}),
        (RandomErasing, {"value": "noise"}),
        (Pad, {"fill": 0.5}),
        (Squash, {"ratio": 0}),
    ],
)
def test_meaningless_steps_are_refused_by_name(kind, settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        kind(**settings)


def test_a_random_crop_is_any_window_of_the_resized_image_with_equal_chance():
    image = noise(0, 60, 40)
    resized = T.PILToTensor()(T.Resize(20, BICUBIC)(image))
    windows = resized.unfold(1, 16, 1).unfold(2, 16, 1).permute(1, 2, 0, 3, 4).flatten(0, 1).float()
    ours = through_views(ImageTransform(16, crop=RandomCrop(16 / 20), dtype=torch.uint8), [np.asarray(image)] * 1500)
    errors, places = torch.cdist(ours.float().flatten(1), windows.flatten(1), p=1).min(dim=1)
    assert errors.max() / ours[0].numel() < 0.05
    assert places.bincount(minlength=len(windows)).min() >= 5
    assert distance(places.numpy(), np.arange(len(windows))) < 0.05


@pytest.mark.parametrize(
    ("crop", "box"),
    [
        (CenterCrop(), [0, 50, 200, 200]),
        (CenterCrop(0.5), [50, 100, 100, 100]),
        (Squash(), [0, 0, 200, 300]),
        (Pad(), [0, 0, 200, 300]),
    ],
)
def test_the_crop_field_is_the_box_that_is_seen(crop, box):
    boxes = np.zeros((1, 7), np.int64)
    through_views(ImageTransform(20, crop=crop, flip=1), [np.asarray(noise(0, 300, 200))], boxes=boxes)
    assert boxes.tolist() == [[*box, 200, 300, 1]]


@pytest.mark.parametrize("shape", [(50, 21), (1, 900), (3000, 1)])
def test_padding_is_flipped_with_the_image(image_path, shape):
    image = noise(0, *shape)
    plain = ImageTransform((20, 24), crop=Pad(7), dtype=torch.uint8)(image)
    assert torch.equal(ImageTransform((20, 24), crop=Pad(7), flip=1, dtype=torch.uint8)(image), plain.flip(2))
    assert plain[:, 0, 0].tolist() == [7, 7, 7]
    assert (plain != 7).any()


def test_random_interpolation_is_bilinear_or_bicubic_by_a_coin():
    images = [np.asarray(noise(0, 30, 30))] * 400
    ours = through_views(ImageTransform(16, interpolation="random"), images)
    counts = []
    for name in ("bilinear", "bicubic"):
        expected = through_views(ImageTransform(16, interpolation=name), images[:1])[0]
        counts.append(sum(difference(one, expected) == 0 for one in ours))
    assert sum(counts) == 400
    assert min(counts) > 160


@pytest.mark.parametrize("then", [T.ColorJitter(0.4), v2.Compose([v2.RandomApply([v2.ColorJitter(0.4)])])])
def test_a_colour_transform_on_normalised_pixels_is_refused(then):
    with pytest.raises(ValueError, match=r"(?s)ColorJitter needs them from 0 to 1.*augment="):
        ImageTransform(then=then)
    ImageTransform(then=then, mean=0, std=1)
    ImageTransform(then=then, dtype=torch.uint8)
    ImageTransform(then=T.RandomErasing())
