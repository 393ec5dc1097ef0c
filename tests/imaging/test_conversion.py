"""`from_torchvision`, on what the libraries really return."""

import subprocess
import sys

import pytest
import torch
from torchvision import transforms as T
from torchvision.transforms import v2

from streamdata import (
    ColorJitter,
    GaussianBlur,
    Grayscale,
    ImageTransform,
    RandAugment,
    RandomCrop,
    RandomErasing,
    RandomResizedCrop,
    Solarize,
)
from streamdata.imaging.suggestion import suggest_conversion
from tests.imaging.support import difference, needs_pillow_13
from tests.support.shards import noise, picture

BICUBIC = T.InterpolationMode.BICUBIC
IMAGES = [noise(0, *size) for size in [(91, 70), (45, 121), (64, 64), (13, 9), (333, 100)]]
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


def assert_same_images(pipeline):
    ours = ImageTransform.from_torchvision(pipeline)
    levels_per_unit = 1 if ours.dtype == torch.uint8 else 255 * max(ours.std)
    for image in IMAGES:
        assert ours(image).dtype == pipeline(image).dtype
        assert difference(ours(image), pipeline(image)) * levels_per_unit < 0.05


@needs_pillow_13
@pytest.mark.parametrize(
    "steps",
    [
        [T.Resize(40), T.CenterCrop(32), T.ToTensor(), T.Normalize([0.4] * 3, [0.2] * 3)],
        [T.Resize(32, BICUBIC), T.CenterCrop(32), T.RandomHorizontalFlip(1), T.ToTensor()],
        [T.Resize(40, T.InterpolationMode.LANCZOS), T.CenterCrop((24, 37)), T.Grayscale(3), T.PILToTensor()],
        [T.Resize((20, 31)), T.RandomSolarize(100, p=1), T.RandomHorizontalFlip(1), T.ToTensor()],
        [v2.Resize((30, 30)), v2.GaussianBlur(5, 1), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)],
    ],
)
def test_a_converted_pipeline_gives_the_same_image(steps):
    assert_same_images(T.Compose(steps))


def test_a_pipeline_on_tensors_gives_the_same_image():
    pipeline = v2.Compose([v2.ToImage(), v2.Resize(37), v2.CenterCrop(31), v2.ToDtype(torch.float32, scale=True)])
    image = picture(0, 91, 70)
    assert difference(ImageTransform.from_torchvision(pipeline)(image), pipeline(image)) < 0.25 / 255


@needs_pillow_13
@pytest.mark.parametrize("size", [32, (24, 41)])
@pytest.mark.parametrize("resize_mode", ["shortest", "longest", "squash"])
def test_open_clips_evaluation_gives_the_same_image(size, resize_mode):
    open_clip = pytest.importorskip("open_clip")
    assert_same_images(open_clip.image_transform(size, is_train=False, resize_mode=resize_mode, fill_color=9))


@needs_pillow_13
@pytest.mark.parametrize("size", [32, (24, 41)])
@pytest.mark.parametrize(
    "options",
    [{}, {"crop_mode": "squash"}, {"crop_mode": "border", "crop_pct": 0.9}, {"crop_pct": 1, "use_prefetcher": True}],
)
def test_timms_evaluation_gives_the_same_image(size, options):
    timm_data = pytest.importorskip("timm.data")
    assert_same_images(timm_data.create_transform(size, interpolation="bicubic", **options))


@pytest.mark.filterwarnings("ignore:Unused augmentation cfg")
def test_open_clips_training_keeps_its_settings():
    open_clip = pytest.importorskip("open_clip")
    plain = open_clip.image_transform(224, is_train=True)
    assert ImageTransform.from_torchvision(plain) == ImageTransform(crop=RandomResizedCrop((0.9, 1)))
    config = {"scale": (0.4, 1), "color_jitter": (0.32, 0.32, 0.32, 0.08), "color_jitter_prob": 0.8}
    jittered = open_clip.image_transform(224, is_train=True, aug_cfg=config | {"gray_scale_prob": 0.2})
    augment = [ColorJitter(0.32, 0.32, 0.32, 0.08, p=0.8), Grayscale(0.2)]
    assert ImageTransform.from_torchvision(jittered) == ImageTransform(
        crop=RandomResizedCrop((0.4, 1)), augment=augment
    )
    by_timm = open_clip.image_transform(224, is_train=True, aug_cfg={"use_timm": True, "re_prob": 0.2, "re_count": 1})
    erasing = ImageTransform.from_torchvision(by_timm).augment
    assert (erasing.p, erasing.value) == (0.2, "random")
    assert [*erasing.scale, *erasing.ratio] == pytest.approx([0.02, 1 / 3, 0.3, 1 / 0.3])


def test_timms_training_keeps_its_settings():
    timm_data = pytest.importorskip("timm.data")
    chances = {"color_jitter_prob": 0.8, "grayscale_prob": 0.2, "gaussian_blur_prob": 0.1}
    ours = ImageTransform.from_torchvision(timm_data.create_transform(64, True, interpolation="random", **chances))
    assert ours.augment == (ColorJitter(0.4, 0.4, 0.4, p=0.8), Grayscale(0.2), GaussianBlur(23, p=0.1))
    assert (ours.size, ours.crop, ours.flip, ours.interpolation) == (64, RandomResizedCrop(), 0.5, "random")
    assert ours.mean == pytest.approx(IMAGENET["mean"])
    with pytest.raises(ValueError, match="AutoAugment"):
        ImageTransform.from_torchvision(timm_data.create_transform(64, True, auto_augment="original"))


@pytest.mark.parametrize("api", [T, v2])
@pytest.mark.parametrize("flip_at", [0, 1, 4])
def test_a_contrastive_pipeline_keeps_its_settings(api, flip_at):
    steps = [
        api.RandomResizedCrop(96, (0.05, 0.4), interpolation=BICUBIC),
        api.RandomApply([api.ColorJitter(0.4, 0.4, 0.2, 0.1)], p=0.8),
        api.RandomGrayscale(0.2),
        api.RandomApply(torch.nn.ModuleList([api.GaussianBlur(9)]), p=0.5),
        api.RandomSolarize(128, p=0.2),
        api.Compose([T.ToTensor(), api.Normalize(**IMAGENET)]),
        api.RandomErasing(0.1, value="random"),
    ]
    steps.insert(flip_at, api.RandomHorizontalFlip())
    augment = [ColorJitter(0.4, 0.4, 0.2, 0.1, p=0.8), Grayscale(0.2), GaussianBlur(9, p=0.5), Solarize(128, p=0.2)]
    augment.append(RandomErasing(0.1, value="random"))
    expected = ImageTransform(96, crop=RandomResizedCrop((0.05, 0.4)), flip=0.5, augment=augment, **IMAGENET)
    assert ImageTransform.from_torchvision(api.Compose(steps)) == expected


def test_a_classifiers_pipeline_keeps_its_settings():
    steps = [v2.Resize(80, BICUBIC), v2.RandomCrop(64), v2.RandomHorizontalFlip(), v2.RandAugment(3, 7)]
    assert ImageTransform.from_torchvision(v2.Compose([*steps, v2.PILToTensor()])) == ImageTransform(
        64, crop=RandomCrop(0.8), flip=0.5, augment=RandAugment(3, 7), mean=0, std=1, dtype=torch.uint8
    )


@pytest.mark.parametrize(
    ("steps", "named"),
    [
        ([T.RandomResizedCrop(8), T.RandomPerspective(), T.ToTensor()], "RandomPerspective"),
        ([T.RandomResizedCrop(8), T.Grayscale(1), T.ToTensor()], "Grayscale"),
        ([T.RandomResizedCrop(8), T.RandomApply([T.ColorJitter(1), T.GaussianBlur(3)]), T.ToTensor()], "RandomApply"),
        ([T.Resize(8), T.ToTensor()], "followed by a crop"),
        ([T.Resize(8), T.CenterCrop(9), T.ToTensor()], "pad"),
        ([T.Resize(8), T.RandomCrop(8, padding=2), T.ToTensor()], "pad"),
        ([T.RandomResizedCrop(8, antialias=False), T.ToTensor()], "always antialiases"),
        ([T.Resize(8, T.InterpolationMode.NEAREST), T.CenterCrop(8), T.ToTensor()], "bicubic, bilinear or Lanczos"),
        ([T.RandomResizedCrop(8), T.ToTensor(), T.RandomErasing(), T.Normalize(0, 2)], "Normalize"),
        ([T.RandomResizedCrop(8), lambda image: image, T.ToTensor()], "lambda"),
    ],
)
def test_the_step_that_cannot_be_converted_is_named(steps, named):
    with pytest.raises(ValueError, match=named):
        ImageTransform.from_torchvision(T.Compose(steps))


def test_a_pipeline_that_could_be_converted_is_pointed_out_once(caplog):
    for _ in range(2):
        suggest_conversion(T.Compose([T.RandomResizedCrop(1234), T.ToTensor()]))
        suggest_conversion(T.Compose([T.RandomRotation(3), T.ToTensor()]))
        suggest_conversion(ImageTransform())
        suggest_conversion(None)
    [record] = caplog.records
    assert "ImageTransform.from_torchvision(" in record.message


def test_looking_at_a_callable_does_not_import_torchvision():
    code = "import sys, streamdata.imaging.suggestion as c; c.suggest_conversion(print); print(*sys.modules)"
    assert "torchvision" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()
