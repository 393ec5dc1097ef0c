"""`Patches`, against open_clip's and timm's NaFlex transforms and transformers' SigLIP 2 processor."""

import io
import random
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from streamdata import (
    CenterCrop,
    ColorJitter,
    ImageTransform,
    Loader,
    Pad,
    Patches,
    RandAugment,
    RandomCrop,
    RandomErasing,
    RandomResizedCrop,
    Squash,
    open_dataset,
)
from streamdata.imaging.patches import grid_sizes
from streamdata.imaging.transform import view_of
from tests.imaging.support import difference, distance, keys_of, needs_pillow_13
from tests.support.ranks import loaders
from tests.support.shards import encode, noise, write_shards, write_tar

SIZES = [(500, 375), (333, 500), (64, 64), (1, 1), (2, 900), (3000, 5), (17, 33)]
FILES = [encode(noise(number, *size)) for number, size in enumerate(SIZES)]
TENSORS = ("patches", "patch_coord", "patch_valid")


def batch_of(folder, transform, files=FILES):
    shard = write_tar(folder / "0.tar", [(f"{number}.jpg", data) for number, data in enumerate(files)])
    [batch] = Loader(open_dataset(shard), len(files), image_transform=transform, fields="image", shuffle=False)
    return batch


def decoded(files=FILES):
    return [Image.open(io.BytesIO(data)).convert("RGB") for data in files]


def assert_same_batches(ours, theirs):
    assert ours.keys() == theirs.keys()
    assert type(ours["seq_len"]) is int
    assert ours["seq_len"] == theirs["seq_len"]
    for name in TENSORS:
        assert torch.equal(ours[name], theirs[name]), name


@given(st.integers(1, 9000), st.integers(1, 9000), st.sampled_from([1, 14, 16, 32]), st.integers(1, 1024))
def test_grids_are_timms(width, height, patch_size, length):
    naflex = pytest.importorskip("timm.data.naflex_transforms")
    [ours] = grid_sizes(np.array([[width, height]]), patch_size, length).tolist()
    assert tuple(ours[::-1]) == naflex.get_image_size_for_seq((height, width), patch_size, length)[1]


@needs_pillow_13
@pytest.mark.parametrize(("patch_size", "length"), [(16, 256), (14, 50)])
def test_a_batch_is_open_clips(tmp_path, image_path, patch_size, length):
    open_clip_transform = pytest.importorskip("open_clip.transform")
    pad = pytest.importorskip("timm.data.naflex_dataset").NaFlexCollator(max_seq_len=length)
    theirs = open_clip_transform.naflex_eval_transform_v2(open_clip_transform.PreprocessCfg())(length, patch_size)
    expected, _ = pad([(theirs(image), 0) for image in decoded()])
    for transform in (ImageTransform(Patches(patch_size, length)), ImageTransform.from_torchvision(theirs)):
        ours = batch_of(tmp_path, transform)
        assert ours.keys() == expected.keys()
        assert ours["seq_len"] == expected["seq_len"]
        for name in TENSORS:
            assert (ours[name].dtype, ours[name].shape) == (expected[name].dtype, expected[name].shape)
            assert ours[name].is_contiguous()
        assert torch.equal(ours["patch_coord"], expected["patch_coord"])
        assert torch.equal(ours["patch_valid"], expected["patch_valid"])
        assert not ours["patches"][~ours["patch_valid"]].any()
        for one, other, valid in zip(ours["patches"], expected["patches"], ours["patch_valid"]):
            assert difference(one[valid], other[valid]) * 255 * 0.27 < 0.05


@needs_pillow_13
def test_real_photos_come_as_siglip_2s_processor_gives_them(shared, tmp_path):
    siglip2 = pytest.importorskip("transformers.models.siglip2.image_processing_pil_siglip2")
    files = [path.read_bytes() for path in sorted((shared / "photos").iterdir())[::8]] + FILES
    theirs = siglip2.Siglip2ImageProcessorPil(max_num_patches=256)(decoded(files), return_tensors="pt")
    ours = batch_of(tmp_path, ImageTransform(Patches(16, 256), mean=0.5, std=0.5, interpolation="bilinear"), files)
    assert torch.equal(ours["patch_valid"], theirs["pixel_attention_mask"].bool())
    assert torch.equal(ours["patch_coord"].amax(dim=1) + 1, theirs["spatial_shapes"])
    errors = [difference(one, other) * 127.5 for one, other in zip(ours["patches"], theirs["pixel_values"])]
    print(f"mean {np.mean(errors):.4f}, worst {max(errors):.4f}")
    assert max(errors) < 0.05


@pytest.mark.parametrize("size", [(500, 375), (90, 700)])
def test_random_crops_are_distributed_as_timms_are(size):
    timm_data = pytest.importorskip("timm.data")
    theirs = timm_data.create_transform(is_training=True, naflex=True, patchify=True, max_seq_len=64, color_jitter=None)
    crop, count = theirs.transforms[0], 3000
    random.seed(0)
    image = Image.new("L", size)
    drawn = [crop.get_params(image, crop.scale, crop.ratio, max_seq_len=64) for _ in range(count)]
    expected = np.array([(*box, *resized) for box, resized, _ in drawn])

    sizes = np.array([size] * count)
    geometry = view_of(ImageTransform.from_torchvision(theirs), 0).geometry(sizes, keys_of(count))
    ours = np.column_stack([geometry.source_boxes(sizes)[:, :4], geometry.size[:, ::-1]])
    for column in range(6):
        assert distance(ours[:, column], expected[:, column]) < 0.05


@pytest.mark.parametrize("crop", [CenterCrop(0.8), RandomCrop(), Squash(), Pad(9), RandomResizedCrop((1, 1), (1, 1))])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16])
def test_crops_flips_and_augmentation_are_those_of_a_plain_image(crop, dtype):
    image = noise(0, 90, 50)
    options = {"flip": 0.5, "augment": [ColorJitter(0.4), RandAugment(), RandomErasing(0.7, value=3)], "dtype": dtype}
    plain_crop = {CenterCrop: Squash(0.8), RandomResizedCrop: Squash()}.get(type(crop), crop)
    for seed in range(5):
        torch.manual_seed(seed)
        ours = ImageTransform(Patches(8, 30), crop=crop, **options)(image)
        torch.manual_seed(seed)
        plain = ImageTransform((32, 56), crop=plain_crop, **options)(image)
        assert ours["patch_valid"].sum() == 28
        for patch, (y, x) in zip(ours["patches"][:28], ours["patch_coord"] * 8):
            assert torch.equal(patch.view(8, 8, 3), plain[:, y : y + 8, x : x + 8].permute(1, 2, 0))
        assert not ours["patches"][28:].any()


def lengths_of(loader):
    return [batch["seq_len"] for batch in loader]


def test_all_ranks_draw_the_same_length_on_any_layout_and_after_resuming(shards):
    data = open_dataset(shards)
    options = {"image_transform": ImageTransform(Patches(4, (4, 9, 16))), "fields": "image", "drop_last": False}
    [alone] = loaders(data, 6, 1, **options)
    expected = lengths_of(alone)
    assert set(expected) == {4, 9, 16}
    assert lengths_of(alone) != expected  # The next epoch.
    for rank in loaders(data, 2, 3, **options):
        assert lengths_of(rank) == expected

    [left], [resumed] = loaders(data, 6, 1, **options), loaders(data, 6, 1, **options)
    next(iter(left))
    resumed.load_state_dict(left.state_dict())
    assert lengths_of(resumed) == expected[1:]


def test_weights_say_how_often_a_length_is_drawn():
    patches = Patches(16, (64, 128, 256), weights=(1, 0, 3))
    assert Counter(patches.length_for(draw) for draw in np.arange(100) / 100) == {64: 25, 256: 75}


def unchanged(sample):
    return sample


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 2},
        {"num_workers": 2, "worker_type": "process"},
        {"num_workers": 2, "text_transform": len},
        {"num_workers": 0, "sample_transform": unchanged},
        {"num_workers": 0, "device": "cpu"},
    ],
)
@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.filterwarnings("ignore::streamdata.DataWarning")
def test_every_way_through_the_loader_gives_each_samples_own_patches(tmp_path, options, drop_last):
    data = open_dataset(write_shards(tmp_path, [20], bad={3, 11}))
    transform = ImageTransform(Patches(4, 12))
    fields = {"image": "image", "index": "index", "text": "text"}
    loader = Loader(
        data, 10, image_transform=transform, fields=fields, drop_last=drop_last, max_bad_fraction=1, **options
    )
    for batch in loader:
        samples = [transform(data[index]["image"]) for index in batch["index"].tolist()]
        expected = {name: torch.stack([sample[name] for sample in samples]) for name in TENSORS}
        assert_same_batches(batch["image"], expected | {"seq_len": 12})


def test_an_empty_batch_has_the_shapes_of_patches(shards):
    data = open_dataset(shards).select([0])
    [batch] = Loader(
        data, 2, image_transform=ImageTransform(Patches(4, 12)), fields="image", shuffle=False, rank=1, world_size=2
    )
    assert [tuple(batch[name].shape) for name in TENSORS] == [(0, 12, 48), (0, 12, 2), (0, 12)]


@pytest.mark.parametrize(
    "settings", [{"patch_size": 0}, {"length": 0}, {"length": ()}, {"length": (4, 0)}, {"weights": (1, 2)}]
)
def test_settings_that_give_no_patch_are_refused(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        Patches(**settings)
