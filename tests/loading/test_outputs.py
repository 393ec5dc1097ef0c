"""The shapes that batches come in."""

import os

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as T

from streamdata import ImageTransform, Loader, Order, open_dataset
from streamdata.schedule import ordering
from streamdata.storage.folder import LocalFolder
from tests.support.shards import jpeg, write_tar


def first_batch(folder, batch_size=2, **options):
    return next(iter(Loader(open_dataset(folder), batch_size, shuffle=False, **options)))


def test_by_default_images_are_pil_and_the_rest_is_text(shards):
    images, texts, keys = first_batch(shards)
    assert [(type(image).__mro__.count(Image.Image), image.mode) for image in images] == [(1, "RGB")] * 2
    assert texts == ["caption 0", "caption 1"]
    assert keys == [f"{shards}/00000.tar/000000", f"{shards}/00000.tar/000001"]


def test_a_mapping_of_fields_yields_dicts(tmp_path):
    write_tar(
        tmp_path / "0.tar", [("a.jpg", jpeg()), ("a.json", '{"label": 4, "caption": ["x", "y"]}'), ("a.npy", b"1")]
    )
    batch = first_batch(tmp_path, fields={"y": "label", "at": "index", "all": "texts", "meta": ".json", "raw": ".npy"})
    assert batch.pop("y").equal(torch.tensor([4]))
    assert batch.pop("at").equal(torch.tensor([0]))
    assert batch == {"all": [["x", "y"]], "meta": [{"label": 4, "caption": ["x", "y"]}], "raw": [b"1"]}


def test_views_stand_side_by_side(shards):
    views = [ImageTransform(24), ImageTransform(8, dtype=torch.bfloat16, channels_last=True)]
    large, small, labels = first_batch(shards, image_transform=views, fields=("image", "label"))
    assert (large.shape, small.shape, small.dtype, labels.tolist()) == (
        (2, 3, 24, 24),
        (2, 3, 8, 8),
        torch.bfloat16,
        [0, 1],
    )
    assert small.is_contiguous(memory_format=torch.channels_last)
    assert large.equal(first_batch(shards, image_transform=views[0], fields="image"))
    assert [view.shape[-1] for view in first_batch(shards, image_transform=views, fields={"x": "image"})["x"]] == [
        24,
        8,
    ]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_users_transform_gets_pil_images_and_its_results_are_stacked(shards, workers):
    transform = T.Compose([T.Resize((200, 200)), T.ToTensor()])  # Large enough to travel by shared memory.
    images, _, _ = first_batch(shards, 20, image_transform=transform, num_workers=workers)
    assert images.equal(torch.stack([transform(open_dataset(shards)[at]["image"]) for at in range(20)]))


@pytest.mark.fork
def test_tokenizers_of_every_usual_kind_are_batched(shards):
    def texts(tokenizer):
        return first_batch(shards, text_transform=tokenizer, fields="text")

    assert texts(lambda text: torch.ones(1, 5)).shape == texts(lambda text: np.ones(5)).shape == (2, 5)
    assert texts(lambda text: {"input_ids": torch.ones(1, 5)})["input_ids"].shape == (2, 5)
    assert texts(str.split) == [["caption", "0"], ["caption", "1"]]
    with pytest.raises(ValueError, match="cannot share a batch"):
        texts(lambda text: torch.ones(int(text[-1]) + 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.uint8])
@pytest.mark.parametrize("channels_last", [False, True])
def test_normalising_on_the_device_gives_what_the_kernel_does(shards, dtype, channels_last):
    options = {"image_transform": ImageTransform(16, dtype=dtype, channels_last=channels_last), "fields": "image"}
    direct, moved = first_batch(shards, **options), first_batch(shards, device="cpu", pin_memory=True, **options)
    assert (moved.dtype, moved.stride()) == (dtype, direct.stride())
    assert moved.equal(direct)


@pytest.mark.fork
def test_every_tensor_goes_to_the_device(shards):
    options = {"image_transform": ImageTransform(16), "text_transform": lambda text: {"ids": torch.ones(3)}}
    images, tokens, labels = first_batch(shards, device="meta", fields=("image", "text", "label"), **options)
    assert {tensor.device.type for tensor in (images, tokens["ids"], labels)} == {"meta"}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_gpu_batches_are_pinned_or_delivered_there(shards):
    options = {"image_transform": ImageTransform(16), "fields": "image"}
    assert first_batch(shards, pin_memory=True, **options).is_pinned()
    moved = first_batch(shards, device="cuda:0", **options)
    assert moved.is_cuda
    assert moved.cpu().equal(first_batch(shards, **options))


def test_rank_and_world_size_come_from_the_environment(shards, monkeypatch):
    monkeypatch.setenv("RANK", "1"), monkeypatch.setenv("WORLD_SIZE", "2")
    assert first_batch(shards, fields="label").tolist() == [2, 3]
    assert first_batch(shards, fields="label", world_size=1).tolist() == [0, 1]


def test_auto_order_follows_from_the_data_and_not_from_the_host(shards, monkeypatch):
    def order(shuffle=True):
        return Loader(open_dataset(shards), shuffle=shuffle).state_dict()["order"]

    assert (order(), order(Order(lanes=2))) == ("random", "quasi_random")
    with monkeypatch.context() as patch:
        patch.setattr(ordering, "LARGEST_FOR_RANDOM_ORDER", 10_000)
        assert order() == "quasi_random"
    monkeypatch.setattr(LocalFolder, "is_on_network", lambda _: True)
    monkeypatch.setattr(os, "sysconf", lambda _: 1)  # A host with one byte of memory.
    assert order() == "random"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fields": ("txet",)}, "Did you mean text"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"rank": 2, "world_size": 2}, "below world_size"),
        ({"shuffle": "random"}, "an Order"),
        ({"image_transform": 224}, "callable"),
    ],
)
def test_mistaken_arguments_are_named(shards, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Loader(open_dataset(shards), **options)
