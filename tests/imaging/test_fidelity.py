"""The kernel against Pillow and torchvision, in levels of 255."""

import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms as T

from streamdata import (
    CenterCrop,
    DataWarning,
    ImageTransform,
    Loader,
    RandomResizedCrop,
    build_preprocess,
    open_dataset,
)
from streamdata.imaging import kernel
from streamdata.imaging.kernel import Format
from streamdata.imaging.transform import view_of
from streamdata.order.hashing import hash_words
from tests.support.shards import encode, noise, picture, write_tar

MEAN, STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
SHAPES = [(1, 1), (1, 300), (700, 2), (17, 33), (100, 75), (224, 224), (225, 224), (227, 224), (501, 333), (2500, 1900)]


def reference(size, resize=None, mode=T.InterpolationMode.BICUBIC):
    return T.Compose([T.Resize(resize or size, mode), T.CenterCrop(size), T.ToTensor(), T.Normalize(MEAN, STD)])


def error(ours, theirs):
    return float(((ours - theirs).abs() * torch.tensor(STD)[:, None, None] * 255).mean())


def errors_in_a_loader(folder, files, transform, theirs):
    shard = write_tar(folder / "0.tar", [(f"{at}.jpg", data) for at, data in enumerate(files)])
    [(images,)] = Loader(open_dataset(shard), len(files), image_transform=transform, fields=("image",), shuffle=False)
    return [
        error(ours, theirs(Image.open(io.BytesIO(data)).convert("RGB")))
        for ours, data in zip(images, files, strict=True)
    ]


def render(images, format, geometry, **options):
    memory = torch.zeros((len(images), format.image_bytes), dtype=torch.uint8)
    assert all(kernel.render(images, [(format, geometry, memory.numpy())], **options))
    return format.as_images(memory)


@pytest.fixture(params=["kernel", "torch"])
def image_path(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(kernel, "_kernel", None)
        with pytest.warns(DataWarning, match="C kernel is not built"):
            kernel.warn_if_slow()


def test_the_kernel_is_built_and_has_libjpeg_turbo():
    assert kernel.describe().startswith("libjpeg-turbo and the C kernel")


@pytest.mark.parametrize("size", [224, 448])
def test_real_photos_match(shared, tmp_path, size):
    photos = [path.read_bytes() for path in sorted((shared / "photos").iterdir())]
    errors = errors_in_a_loader(tmp_path, photos, build_preprocess(size), reference(size))
    print(f"mean {np.mean(errors):.4f}, worst {max(errors):.4f}")
    assert np.mean(errors) <= 0.25
    assert max(errors) <= 0.5


@pytest.mark.parametrize("size", [224, 37])
def test_odd_shapes_and_upscaling_match_even_on_noise(tmp_path, image_path, size):
    files = [encode(noise(at, *shape), quality=95) for at, shape in enumerate(SHAPES)]
    assert max(errors_in_a_loader(tmp_path, files, build_preprocess(size), reference(size))) <= 0.25


@given(st.integers(1, 300), st.integers(1, 300), st.integers(1, 64), st.integers(0, 20), st.booleans())
def test_sizes_and_offsets_round_as_torchvisions_do(width, height, size, border, bicubic):
    mode, image = "bicubic" if bicubic else "bilinear", noise(0, width, height)
    ours = ImageTransform(size, crop=CenterCrop(size / (size + border)), interpolation=mode)(image)
    assert error(ours, reference(size, size + border, T.InterpolationMode(mode))(image)) <= 0.25


@pytest.mark.skipif(int(Image.__version__.split(".")[0]) < 13, reason="needs Pillow 13's order of passes")
@given(st.integers(1, 200), st.integers(1, 200), st.integers(0, 1000))
def test_a_random_crop_is_its_box_cropped_resized_and_flipped(width, height, key):
    image = noise(key, width, height)
    view = view_of(ImageTransform(32, crop=RandomResizedCrop(), flip=0.5, dtype=torch.uint8), 0)
    geometry = view.geometry(np.array([image.size], np.int32), hash_words(np.array([key])))
    left, box_width, _, _, top, box_height, _, _, flip = geometry[0].tolist()
    theirs = T.functional.resized_crop(image, top, left, box_height, box_width, [32, 32], T.InterpolationMode.BICUBIC)
    theirs = T.functional.pil_to_tensor(T.functional.hflip(theirs) if flip else theirs)
    assert (render([np.asarray(image)], view.format, geometry)[0].float() - theirs).abs().mean() <= 0.25


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:2", "4:2:0", "grey"])
def test_decoding_only_the_crop_changes_no_pixel(subsampling, progressive):
    view = view_of(ImageTransform(24, crop=RandomResizedCrop(scale=(0.001, 1)), dtype=torch.uint8), 0)
    for shape in [(3, 2), (16, 16), (33, 47), (130, 97)]:
        image, options = noise(1, *shape), {} if subsampling == "grey" else {"subsampling": subsampling}
        data = encode(image.convert("RGB" if options else "L"), progressive=progressive, **options)
        whole = np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))
        geometry = view.geometry(np.array([shape] * 200, np.int32), hash_words(np.arange(200)))
        assert torch.equal(render([data] * 200, view.format, geometry), render([whole] * 200, view.format, geometry))


@pytest.mark.parametrize("dtype", kernel.ELEMENTS)
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("size", [32, 13])
def test_vector_code_portable_code_and_torch_give_the_same_bits(dtype, channels_last, size):
    images = [np.asarray(noise(at, *shape)) for at, shape in enumerate(SHAPES[:-1])]
    # The scales reach float16's subnormal numbers and its overflow.
    format = Format(size, True, channels_last, dtype, (0.0171, 3e-7, 300.0), (-1.8, -2e-5, 0.0))
    geometry = CenterCrop()._geometry(kernel.measure(images), size, None)
    fast = render(images, format, geometry)
    assert fast.dtype == dtype
    assert fast.is_contiguous(memory_format=torch.channels_last if channels_last else torch.contiguous_format)
    assert torch.equal(fast, render(images, format, geometry, portable=True))
    assert torch.equal(fast, format.normalise(render(images, Format(size), geometry)))


def test_random_crops_are_pinned_because_resumed_runs_rely_on_them():
    view = view_of(ImageTransform(224, crop=RandomResizedCrop(), flip=0.5), 0)
    geometry = view.geometry(np.array([[500, 375], [333, 500]], np.int32), hash_words(np.arange(2)))
    assert geometry.tolist() == [[19, 257, 224, 0, 126, 247, 224, 0, 0], [55, 260, 224, 0, 168, 209, 224, 0, 1]]


def test_without_libjpeg_turbo_pillow_gives_the_same_batch(tmp_path, monkeypatch):
    shard = write_tar(tmp_path / "0.tar", [("a.jpg", encode(picture(0, 90, 70)))])
    loader = Loader(open_dataset(shard), 1, image_transform=build_preprocess(32), fields="image")
    [fast] = loader
    monkeypatch.setattr(
        kernel._kernel,
        "measure",
        lambda images, real=kernel._kernel.measure: real(
            [image if isinstance(image, np.ndarray) else b"" for image in images]
        ),
    )
    assert torch.equal(fast, next(iter(loader)))
