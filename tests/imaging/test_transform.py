import pickle

import numpy as np
import pytest
import torch
from torchvision import transforms as T
from torchvision.transforms import v2
from torchvision.transforms.autoaugment import _apply_op

from streamdata import CenterCrop, ImageTransform, RandAugment, RandomResizedCrop, ResolutionRamp
from streamdata.imaging.augment import OPERATIONS
from streamdata.imaging.transform import view_of
from streamdata.order.hashing import hash_words
from tests.support.shards import picture

BICUBIC = T.InterpolationMode.BICUBIC


def distance(ours, theirs):
    """Kolmogorov and Smirnov's: the largest gap between two distribution functions."""
    points = np.concatenate([ours, theirs])
    shares = [np.searchsorted(np.sort(values), points, side="right") / len(values) for values in (ours, theirs)]
    return np.abs(shares[0] - shares[1]).max()


@pytest.mark.parametrize("shape", [(500, 375), (60, 400), (1000, 30)])
@pytest.mark.parametrize("scale", [(0.08, 1.0), (0.9, 1.0)])
def test_random_crops_are_distributed_as_torchvisions_are(shape, scale):
    torch.manual_seed(0)
    image, count = picture(0, *shape), 3000
    theirs = np.array([T.RandomResizedCrop.get_params(image, scale, (3 / 4, 4 / 3)) for _ in range(count)])
    view = view_of(ImageTransform(crop=RandomResizedCrop(scale), flip=0.3), 0)
    ours = view.geometry(np.array([shape] * count, np.int32), hash_words(np.arange(count)))
    for column, their_column in zip((4, 0, 5, 1), theirs.T):
        assert distance(ours[:, column], their_column) < 0.05  # Chance exceeds this once in a thousand.
    assert ours[:, 8].mean() == pytest.approx(0.3, abs=0.03)


@pytest.mark.parametrize("severity", [0, 10, 23, 30])
def test_randaugments_operations_are_torchvisions(severity):
    image = picture(3, 64, 64)
    space = T.RandAugment()._augmentation_space(31, image.size)
    assert list(space) == list(OPERATIONS)
    for name, (magnitudes, is_signed) in space.items():
        for sign in (1, -1):
            magnitude = float(magnitudes[severity]) * (sign if is_signed else 1) if magnitudes.ndim else 0.0
            theirs = np.asarray(_apply_op(image, name, magnitude, T.InterpolationMode.NEAREST, None), int)
            ours = np.asarray(OPERATIONS[name](image, sign * severity / 30), int)
            # Its magnitudes are float32, which moves a few pixels that lie on a rounding edge.
            assert np.abs(ours - theirs).mean() < 0.25, name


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
    [{"size": 0}, {"flip": 2}, {"dtype": torch.int64}, {"std": (1, 0, 1)}, {"mean": (1, 2)}, {"crop": T.CenterCrop(3)}],
)
def test_meaningless_settings_are_refused_by_name(settings):
    with pytest.raises((ValueError, TypeError), match=next(iter(settings))):
        ImageTransform(**settings)


@pytest.mark.parametrize(
    "pipeline",
    [
        T.Compose([T.Resize(40), T.CenterCrop(32), T.ToTensor(), T.Normalize([0.4] * 3, [0.2] * 3)]),
        T.Compose([T.Resize(32, BICUBIC), T.CenterCrop(32), T.RandomHorizontalFlip(1), T.ToTensor()]),
        v2.Compose([v2.ToImage(), v2.Resize(37), v2.CenterCrop(31), v2.ToDtype(torch.float32, scale=True)]),
    ],
)
def test_a_converted_pipeline_gives_the_same_image(pipeline):
    image = picture(0, 91, 70)
    assert (ImageTransform.from_torchvision(pipeline)(image) - pipeline(image)).abs().mean() < 0.25 / 255


def test_a_training_pipeline_keeps_its_settings():
    steps = [v2.RandomResizedCrop(64, (0.5, 1), interpolation=BICUBIC), v2.RandomHorizontalFlip(), v2.RandAugment(3, 7)]
    assert ImageTransform.from_torchvision(v2.Compose([*steps, v2.PILToTensor()])) == ImageTransform(
        64, crop=RandomResizedCrop((0.5, 1)), flip=0.5, augment=RandAugment(3, 7), mean=0, std=1, dtype=torch.uint8
    )


@pytest.mark.parametrize(
    ("steps", "named"),
    [
        ([T.RandomResizedCrop(8), T.ColorJitter(0.1), T.ToTensor()], "ColorJitter"),
        ([T.Resize((8, 8)), T.ToTensor()], "short side"),
        ([T.Resize(8), T.CenterCrop(9), T.ToTensor()], "pad"),
        ([T.RandomResizedCrop(8, antialias=False), T.ToTensor()], "always antialiases"),
        ([T.Resize(8, T.InterpolationMode.LANCZOS), T.CenterCrop(8), T.ToTensor()], "bicubic or bilinear"),
        ([T.RandomResizedCrop(8), T.ToTensor(), T.RandomErasing()], "RandomErasing"),
        ([T.RandomResizedCrop(8), lambda image: image, T.ToTensor()], "lambda"),
    ],
)
def test_the_step_that_cannot_be_converted_is_named(steps, named):
    with pytest.raises(ValueError, match=named):
        ImageTransform.from_torchvision(T.Compose(steps))


def test_a_centre_crop_cannot_be_larger_than_the_image():
    with pytest.raises(ValueError, match="at most 1"):
        CenterCrop(256 / 224)
