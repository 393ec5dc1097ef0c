"""Each operation against torchvision's or timm's on a PIL image, and the choices against their distributions."""

import hashlib
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as T
from torchvision.transforms import functional as F
from torchvision.transforms.autoaugment import _apply_op

from streamdata import ColorJitter, GaussianBlur, Grayscale, ImageTransform, RandAugment, RandomErasing, Solarize
from streamdata.imaging import kernel
from streamdata.imaging.augment import RAND_AUGMENT_NAMES, rand_augment_row
from streamdata.imaging.geometry import Interpolation
from streamdata.imaging.operations import Kind, row
from streamdata.imaging.transform import view_of
from tests.imaging.support import difference, distance, keys_of, operated_on, through_views
from tests.support.shards import noise, picture

IMAGES = [
    noise(0, 67, 45),
    noise(1, 9, 7).resize((64, 80), Image.Resampling.BICUBIC).point(lambda level: 30 + level // 2),
    picture(3, 40, 33),
    Image.new("RGB", (31, 14), (255, 77, 0)),
]
COUNT = 3000
SAME_DISTRIBUTION = 0.05  # With COUNT of each, chance exceeds this distance once in a thousand.

# An operation, torchvision's, and the mean error that is allowed.
OPERATIONS = {
    "brightness": (Kind.BRIGHTNESS, F.adjust_brightness, [0, 0.63, 1, 1.4, 300], 0),
    "contrast": (Kind.CONTRAST, F.adjust_contrast, [0, 0.63, 1, 1.4, 300], 0),
    "saturation": (Kind.SATURATION, F.adjust_saturation, [0, 0.63, 1, 1.4, 300], 0),
    "sharpness": (Kind.SHARPNESS, F.adjust_sharpness, [0, 0.63, 1.9], 0),
    "hue": (Kind.HUE, F.adjust_hue, [-0.5, -0.07, 0, 0.02, 0.33], 0.05),
    "grey": (Kind.GREY, lambda image, _: F.rgb_to_grayscale(image, 3), [0], 0),
    "solarize": (Kind.SOLARIZE, F.solarize, [0, 127.5, 128, 255, 256], 0),
}


def drawn(augment, size=(50, 40)):
    """The operations of COUNT images."""
    view = view_of(ImageTransform(augment=augment), 0)
    return view.operations(np.array([size] * COUNT), keys_of(COUNT))


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_colour_operation_is_torchvisions(image_path, name):
    kind, theirs, amounts, allowed = OPERATIONS[name]
    for image in IMAGES:
        for amount in amounts:
            assert difference(operated_on(image, row(kind, amount)), theirs(image, amount)) <= allowed


@pytest.mark.parametrize("kernel_size", [(1, 1), (3, 9), (9, 9), (23, 23)])
def test_blur_is_torchvisions(image_path, kernel_size):
    for image in IMAGES:
        for sigma in (0.1, 0.5, 1.1, 2, 30):
            ours = operated_on(image, row(Kind.BLUR, sigma, *kernel_size))
            assert difference(ours, F.gaussian_blur(image, list(kernel_size), sigma)) <= 0.05


def test_a_blur_wider_than_the_image_keeps_a_flat_one_flat(image_path):
    for size in [(1, 1), (2, 5)]:
        image = Image.new("RGB", size, (255, 1, 130))
        assert difference(operated_on(image, row(Kind.BLUR, 90, 255, 255)), image) == 0


def test_real_photos_go_through_a_whole_recipe_as_in_torchvision(shared):
    steps = [(Kind.CONTRAST, 1.3), (Kind.HUE, -0.06), (Kind.SATURATION, 0.7), (Kind.BLUR, 1.2, 23, 23)]
    errors = {"hue": [], "blur": [], "all": []}
    for path in sorted((shared / "photos").iterdir())[::10]:
        image = Image.open(path).convert("RGB").resize((112, 112))
        theirs = F.adjust_saturation(F.adjust_hue(F.adjust_contrast(image, 1.3), -0.06), 0.7)
        errors["all"].append(difference(operated_on(image, [row(*s) for s in steps]), F.gaussian_blur(theirs, 23, 1.2)))
        errors["hue"].append(difference(operated_on(image, row(*steps[1])), F.adjust_hue(image, -0.06)))
        errors["blur"].append(difference(operated_on(image, row(*steps[3])), F.gaussian_blur(image, 23, 1.2)))
    for name, values in errors.items():
        print(f"{name}: mean {np.mean(values):.4f}, worst {max(values):.4f}")
        assert max(values) <= 0.05


@pytest.mark.parametrize("severity", [0, 10, 23, 30])
def test_randaugments_operations_are_torchvisions(image_path, severity):
    image = picture(3, 64, 48)
    space = T.RandAugment()._augmentation_space(31, (48, 64))
    assert tuple(space) == RAND_AUGMENT_NAMES
    for name, (magnitudes, is_signed) in space.items():
        for sign in (1, -1):
            magnitude = float(magnitudes[severity]) * (sign if is_signed else 1) if magnitudes.ndim else 0.0
            theirs = _apply_op(image, name, magnitude, T.InterpolationMode.NEAREST, None)
            ours = operated_on(image, rand_augment_row(name, sign * severity / 30, *image.size))
            # Its magnitudes are float32, which moves a few pixels that lie on a rounding edge.
            assert difference(ours, theirs) < 0.25, name


@pytest.mark.parametrize("name", RAND_AUGMENT_NAMES)
def test_randaugment_in_the_kernel_gives_pillows_bits(monkeypatch, name):
    cases = [(image, strength / 30) for image in [*IMAGES, noise(0, 1, 2)] for strength in (-30, -10, 0, 7, 23)]
    ours = [operated_on(image, rand_augment_row(name, strength, *image.size)) for image, strength in cases]
    monkeypatch.setattr(kernel, "_kernel", None)
    for levels, (image, strength) in zip(ours, cases):
        assert (levels == operated_on(image, rand_augment_row(name, strength, *image.size))).all()


@pytest.mark.parametrize("augment", [RandAugment(2, 10), [RandAugment(2, 10)]])
def test_randaugments_pixels_are_pinned_because_resumed_runs_rely_on_them(augment):
    transform = ImageTransform(48, flip=0.5, augment=augment, dtype=torch.uint8)
    levels = through_views(transform, [np.asarray(noise(0, 48, 48)) // 2 + 40] * 300)
    assert hashlib.sha256(levels.numpy().tobytes()).hexdigest()[:16] == "b843e9fe715d3df6"


def test_portable_code_gives_the_same_bits():
    augment = [ColorJitter(0.4, 0.4, 0.4, 0.2), GaussianBlur(23, p=0.5), RandAugment(3), Grayscale(), RandomErasing()]
    for number, rows in enumerate(drawn(augment)[:100]):
        image = IMAGES[number % 2]
        portable = operated_on(image, rows, instruction_set=0)
        for instruction_set in kernel.instruction_sets()[1:]:
            assert (operated_on(image, rows, instruction_set=instruction_set) == portable).all()


def test_jitter_draws_its_amounts_and_its_order_as_torchvision_does():
    torch.manual_seed(0)
    jitter = T.ColorJitter(1.5, (0.5, 0.7), 0.2, 0.1)
    theirs = [
        jitter.get_params(jitter.brightness, jitter.contrast, jitter.saturation, jitter.hue) for _ in range(COUNT)
    ]
    ours = drawn(ColorJitter(1.5, (0.5, 0.7), 0.2, 0.1))
    for number, kind in enumerate([Kind.BRIGHTNESS, Kind.CONTRAST, Kind.SATURATION, Kind.HUE]):
        assert distance(ours[ours[..., 0] == kind][:, 1], [one[1 + number] for one in theirs]) < SAME_DISTRIBUTION
    orders = Counter(map(tuple, ours[..., 0].tolist()))
    assert len(orders) == 24
    assert 85 < min(orders.values()) <= max(orders.values()) < 170


def test_jitter_leaves_out_what_has_no_amount():
    assert set(drawn(ColorJitter(contrast=0.3))[..., 0].ravel()) == {Kind.NOTHING, Kind.CONTRAST}


def test_steps_toss_their_own_coins():
    steps = drawn([Grayscale(0.2), GaussianBlur(9, (0.1, 2), p=0.5), Solarize(p=0.3), ColorJitter(1, 1, 1, 0.1, p=0.8)])
    applied = steps[:, :4, 0] != Kind.NOTHING
    assert applied.mean(axis=0) == pytest.approx([0.2, 0.5, 0.3, 0.8], abs=0.03)
    assert np.corrcoef(applied.T) == pytest.approx(np.eye(4), abs=0.06)
    assert distance(steps[applied[:, 1], 1, 1], np.linspace(0.1, 2, COUNT)) < SAME_DISTRIBUTION


def test_steps_run_in_the_order_given():
    image = IMAGES[0]
    transform = ImageTransform(image.size[::-1], dtype=torch.uint8)
    steps = [Solarize(100, p=1), Grayscale(p=1)]
    expected = F.rgb_to_grayscale(F.solarize(image, 100), 3)
    assert torch.equal(replace(transform, augment=steps)(image), F.pil_to_tensor(expected))
    expected = F.solarize(F.rgb_to_grayscale(image, 3), 100)
    assert torch.equal(replace(transform, augment=steps[::-1])(image), F.pil_to_tensor(expected))


@pytest.mark.parametrize("size", [(50, 40), (100, 12)])
def test_erased_boxes_are_distributed_as_torchvisions_are(size):
    torch.manual_seed(0)
    image = torch.zeros(3, *size[::-1])
    theirs = [T.RandomErasing.get_params(image, (0.02, 0.33), (0.3, 3.3), [0.0]) for _ in range(COUNT)]
    theirs = np.array([(left, top, width, height) for top, left, height, width, value in theirs if value is not image])
    steps = drawn(RandomErasing(p=1), size)[:, 0]
    ours = steps[steps[:, 0] == Kind.ERASE, 1:5]
    assert len(ours) == pytest.approx(len(theirs), rel=0.03)
    for column in range(4):
        assert distance(ours[:, column], theirs[:, column]) < SAME_DISTRIBUTION


@pytest.mark.parametrize("options", [{}, {"channels_last": True, "dtype": torch.bfloat16}, {"dtype": torch.uint8}])
def test_erasing_writes_its_value_after_normalising(image_path, options):
    plain = ImageTransform((40, 50), **options)
    erasing = RandomErasing(p=0.8, value=(0, 1, 2))
    images = [np.asarray(IMAGES[0])] * 10
    expected = through_views(plain, images)
    for image, [(_, left, top, width, height, *_)] in zip(expected, drawn(erasing).astype(int)):
        F.erase(image, top, left, height, width, torch.tensor([0, 1, 2])[:, None, None], inplace=True)
    assert torch.equal(through_views(replace(plain, augment=erasing), images), expected)
    assert not view_of(replace(plain, augment=erasing), 0).can_normalize_on_device


def test_random_erasing_writes_standard_normal_noise(monkeypatch):
    transform = ImageTransform(40, augment=RandomErasing(p=1, value="random"), mean=0, std=1)
    images = [np.zeros((40, 40, 3), np.uint8)] * 20
    ours = through_views(transform, images)
    values = ours[ours != 0].numpy()
    assert distance(values, np.random.default_rng(0).normal(size=100_000)) < 0.02
    assert abs(np.corrcoef(values[1:], values[:-1])[0, 1]) < 0.03
    monkeypatch.setattr(kernel, "_kernel", None)
    assert torch.allclose(through_views(transform, images), ours, atol=1e-5)


def timms_and_ours(config, interpolation):
    timm_data = pytest.importorskip("timm.data")
    pipeline = timm_data.create_transform(32, is_training=True, auto_augment=config, interpolation=interpolation)
    return pipeline.transforms[2], ImageTransform.from_torchvision(pipeline).augment


@pytest.mark.parametrize("config", ["rand-m9-inc1", "rand-m3"])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_timms_randaugment_has_timms_pixels(image_path, monkeypatch, config, interpolation):
    theirs, ours = timms_and_ours(config, interpolation)
    for operation in theirs.ops:
        operation.prob = 1
        for sign, coin in [(1, 0.1), (-1, 0.9)]:
            monkeypatch.setattr(random, "random", lambda coin=coin: coin)
            for image in IMAGES:
                filter = Interpolation[interpolation.upper()]
                step = ours.row(operation.name, ours.magnitude / 10, sign, filter, image.size)
                assert difference(operated_on(image, step), operation(image)) <= 0.1, operation.name


@pytest.mark.parametrize("config", ["rand-m9-mstd0.5-inc1", "rand-m7-n3-mstd101-p0.8"])
def test_timms_randaugment_draws_as_timms_does(config):
    theirs, ours = timms_and_ours(config, "random")
    random.seed(0)
    [brightness] = [operation for operation in theirs.ops if operation.name.startswith("Brightness")]
    brightness.aug_fn = lambda image, factor, **_: factor
    factors = [factor for factor in (brightness(None) for _ in range(COUNT)) if factor is not None]
    steps = drawn(replace(ours, names=(brightness.name, "Rotate")))
    assert steps.shape[1] == theirs.num_layers
    assert (steps[..., 0] == Kind.BRIGHTNESS).mean() == pytest.approx(len(factors) / COUNT / 2, abs=0.03)
    assert distance(steps[steps[..., 0] == Kind.BRIGHTNESS][:, 1], factors) < 0.07
    assert steps[steps[..., 0] == Kind.WARP][:, 7].mean() == pytest.approx(0.5, abs=0.05)  # Bilinear or bicubic.
