"""`Field`, `OneOf`, `like=` and `crop`."""

import gzip
import io
import json
import pickle
import random
from collections import Counter

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from torchvision import transforms as T

from streamdata import (
    DataError,
    DataWarning,
    Field,
    ImageTransform,
    Loader,
    OneOf,
    RandomResizedCrop,
    mix,
    open_dataset,
)
from tests.support.ranks import global_batches, loaders
from tests.support.shards import encode, jpeg, npy, picture, write, write_tar

CROP = ImageTransform(16, crop=RandomResizedCrop(), flip=0.5, dtype=torch.uint8)


def shard_of(folder, *samples):
    """Each sample is a dict of its members by extension."""
    members = [(f"{number}{name}", data) for number, sample in enumerate(samples) for name, data in sample.items()]
    return write_tar(folder / "0.tar", members)


def only_batch(data, fields, **options):
    [batch] = Loader(data, len(data), fields=fields, **{"shuffle": False, "num_workers": 0, **options})
    return batch


def npz(**arrays):
    np.savez_compressed(file := io.BytesIO(), **arrays)
    return file.getvalue()


MEMBERS = {
    ".txt": ("é".encode(), ["é", "é"]),
    ".cls": (b" 7\n", torch.tensor([7, 7])),
    ".json": (b'{"a": [1]}', [{"a": [1]}, {"a": [1]}]),
    ".latent.npy": (npy(np.arange(3, dtype=">f4")), torch.arange(3.0).repeat(2, 1)),
    ".npz": (npz(a=np.ones(2, np.int16)), {"a": torch.ones(2, 2, dtype=torch.int16)}),
    ".safetensors": (safetensors.torch.save({"a": torch.ones(1).bfloat16()}), {"a": torch.ones(2, 1).bfloat16()}),
}


@pytest.mark.parametrize("is_compressed", [False, True])
@pytest.mark.parametrize("extension", MEMBERS)
def test_a_member_is_decoded_by_its_extension_and_stacked(tmp_path, extension, is_compressed):
    data, expected = MEMBERS[extension]
    if is_compressed:
        extension, data = extension + ".gz", gzip.compress(data)
    dataset = open_dataset(shard_of(tmp_path, {extension: data}, {extension: data}), image=False)
    for options in ({}, {"num_workers": 1, "worker_type": "process"}):
        batch = only_batch(dataset, Field(extension), **options)
        if isinstance(expected, list):
            assert batch == expected
        else:
            torch.testing.assert_close(batch, expected, rtol=0, atol=0)


def test_images_keep_their_mode_and_other_members_their_bytes(tmp_path):
    deep = Image.fromarray(np.array([[0, 40_000]], np.uint16))
    members = {".jpg": jpeg(), ".depth.png": encode(deep, "PNG"), ".pkl": pickle.dumps(1), ".npy": npy(np.ones(2))}
    [depth], unknown, bare = only_batch(
        open_dataset(shard_of(tmp_path, members)), (Field(".depth.png"), Field(".pkl"), ".npy")
    )
    assert np.asarray(depth).tolist() == [[0, 40_000]]
    assert (unknown, bare) == ([members[".pkl"]], [members[".npy"]])


class Trap:
    def __reduce__(self):
        return pytest.fail, ("data was unpickled",)


@pytest.mark.parametrize(
    ("extension", "data"),
    [
        (".npy", npy(np.array([Trap()], object))),
        (".npz", npz(a=np.array([Trap()], object))),
        (".npy", npy(np.ones(99))[:-8]),
        (".npy", npy(np.ones(1)).replace(b"(1,), }" + b" " * 14, b"(100000000000000,), }")),
        (".npz", b"PK\3\4"),
        (".safetensors", b"junk"),
        (".txt.gz", gzip.compress(b"text")[:-9]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_pickled_or_damaged_member_is_a_bad_sample(tmp_path, extension, data):
    dataset = open_dataset(shard_of(tmp_path, {extension: data}), image=False)
    loader = Loader(dataset, 1, fields=(Field(extension), "index"), shuffle=False, num_workers=0)
    assert [indices.tolist() for _, indices in loader] == [[]]
    assert loader.num_bad == 1


def test_numbers_in_json_become_tensors_and_arrays_of_many_shapes_stay_a_list(tmp_path):
    samples = [{".json": json.dumps({"s": {"a": n / 2, "n": n}}), ".npy": npy(np.ones(n))} for n in (1, 2)]
    fields = {"score": Field(".json:s.a"), "count": ".json:s.n", "ragged": Field(".npy")}
    batch = only_batch(open_dataset(shard_of(tmp_path, *samples), image=False), fields)
    assert (batch["score"].tolist(), batch["count"].tolist(), batch["count"].dtype) == ([0.5, 1], [1, 2], torch.int64)
    assert [array.shape for array in batch["ragged"]] == [(1,), (2,)]


def test_the_named_sources_can_be_placed_by_open_dataset_or_the_registry(tmp_path):
    members = {".img": jpeg(), ".json": '{"title": {"en": "a cat"}}', ".id": "4"}
    path = shard_of(tmp_path, members, members)
    places = {"image": ".img", "text": ".json:title.en", "label": ".id"}
    registry = write(tmp_path / "registry.yaml", json.dumps({"cats": {"shards": str(path), **places}}))
    for data in (open_dataset(path, **places), open_dataset("cats", registry=registry)):
        images, texts, labels = only_batch(data, ("image", "text", "label"))
        assert (images[1].size, texts, labels.tolist()) == ((40, 30), ["a cat"] * 2, [4, 4])


def test_without_images_every_group_is_a_sample(tmp_path):
    path = shard_of(tmp_path, {".npy": npy(np.ones(1))}, {".jpg": jpeg(), ".npy": npy(np.zeros(1))})
    with pytest.warns(DataWarning, match="1 group.*such as .*0.tar/0.npy.*image=False"):
        assert len(open_dataset(path)) == 1
    registry = write(tmp_path / "registry.yaml", f"latents: {{shards: {path}, image: false}}")
    for data in (open_dataset(path, image=False), open_dataset("latents", registry=registry)):
        assert only_batch(data, Field(".npy")).tolist() == [[1], [0]]


@pytest.fixture
def pairs(tmp_path):
    images = [encode(picture(number, 50 + number, 40), "PNG") for number in range(12)]
    return open_dataset(shard_of(tmp_path, *({".png": image, ".edges.png": image, ".txt": "t"} for image in images)))


@pytest.mark.parametrize("transform", [CROP, T.Compose([T.RandomCrop(9), T.RandomVerticalFlip(), T.PILToTensor()])])
def test_like_gives_the_same_crop_and_flip_and_without_it_each_has_its_own(pairs, transform):
    fields = {
        "edges": Field(".edges.png", transform, like="pixels"),
        "pixels": Field("image", transform),
        "other": Field(".edges.png", transform),
    }
    batch = only_batch(pairs, fields)
    assert batch["edges"].equal(batch["pixels"])
    assert not batch["other"].equal(batch["pixels"])
    assert batch["pixels"].equal(only_batch(pairs, "image", image_transform=transform))


def test_the_crop_field_says_what_was_cut_out(pairs):
    images, boxes = only_batch(pairs, ("image", "crop"), image_transform=CROP, num_workers=2)
    assert (boxes.shape, boxes.dtype, set(boxes[:, 6].tolist())) == ((12, 7), torch.int64, {0, 1})
    for sample, image, (top, left, height, width, whole_height, whole_width, flipped) in zip(
        pairs, images, boxes.tolist()
    ):
        assert sample["image"].size == (whole_width, whole_height)
        expected = sample["image"].crop((left, top, left + width, top + height)).resize((16, 16))
        expected = T.functional.pil_to_tensor(expected)
        assert (image.int() - (expected.flip(2) if flipped else expected)).abs().max() <= 1


def test_one_of_draws_by_weight_among_what_a_sample_has(tmp_path):
    both = {".txt": "own", ".json": '{"new": "new"}'}
    others = [{".txt": "own", ".json": "{}"}, {".txt": " ", ".json": '{"new": "new"}'}, {".txt": ""}, {".cls": "1"}]
    data = open_dataset(shard_of(tmp_path, *[both] * 1000, *others), image=False)
    loader = Loader(data, 1004, fields=OneOf("text", ".json:new", weights=[1, 4]), shuffle=False, num_workers=0)
    [first], [second] = loader, loader
    assert 160 < Counter(first[:1000])["own"] < 240
    assert first[1000:] == ["own", "new"]
    assert first != second
    assert [cause for _, cause in loader.bad_samples[:2]] == [
        "its text or .json:new is empty",
        "it has no text or .json:new",
    ]
    assert Counter(only_batch(data, OneOf("text", ".json:new", weights=[0, 1]))) == {"new": 1001, "own": 1}


@pytest.mark.fork
def test_one_of_texts_draws_a_caption_alike_on_any_layout_and_the_tokenizer_gets_it(tmp_path):
    data = open_dataset(shard_of(tmp_path, *[{".jpg": jpeg(), ".txt": "a\n\nbb\nccc"}] * 60))
    options = {"fields": (OneOf("texts"),), "text_transform": lambda text: torch.tensor([[len(text), random.random()]])}
    alone = global_batches(loaders(data, 12, 1, **options))
    assert {row[0] for [batch] in alone for row in batch} == {1, 2, 3}
    assert global_batches(loaders(data, 4, 3, num_workers=1, **options)) == alone


def test_a_source_of_one_of_that_no_sample_has_is_refused(pairs):
    with pytest.raises(DataError, match=r"has the field '\.json:recaptoin'"):
        only_batch(pairs, OneOf("text", ".json:recaptoin"))
    with pytest.raises(DataError, match=r"has the field '\.a' or '\.b'"):
        only_batch(pairs, OneOf(".a", ".b"))


def test_a_source_of_one_of_that_one_sample_of_a_mix_has_is_not_refused(pairs, tmp_path):
    members = [(f"{number}.txt", "usual") for number in range(700)]
    members.insert(502, ("501.alt", "rare"))
    rare = open_dataset(write_tar(tmp_path / "rare/0.tar", members), image=False)
    source = OneOf("text", ".alt", weights=[0, 1])
    loader = Loader(mix([pairs, rare]), 100, fields=source, shuffle=False, num_workers=0)
    assert [value for batch in loader for value in batch].count(b"rare") == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fields": (".png", "text"), "image_transform": CROP}, r"Field\('.png', transform\)"),
        ({"fields": ("image", ".txt"), "text_transform": len}, r"Field\('.txt', transform\)"),
        ({"fields": Field("image", CROP), "image_transform": CROP}, "no transform of their own"),
        ({"fields": {"a": Field("image", like="pixles"), "pixels": "image"}}, "Did you mean pixels"),
        ({"fields": {"a": Field("image", like="b"), "b": Field("image", like="a")}}, "circle"),
        ({"fields": ("image", "crop"), "image_transform": T.RandomCrop(4)}, "needs an ImageTransform"),
        ({"fields": Field("text", CROP)}, "its value is a str"),
    ],
)
def test_a_transform_is_applied_or_refused(pairs, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        list(Loader(pairs, 4, **options))


def test_a_transform_that_no_field_could_mean_gets_a_warning(pairs):
    with pytest.warns(UserWarning, match="image_transform .* is not used"):
        Loader(pairs, fields="key", image_transform=CROP)


@pytest.mark.parametrize("weights", [[1], [0, 0], [-1, 2], [float("nan"), 1]])
def test_meaningless_weights_are_refused(weights):
    with pytest.raises(ValueError, match="weights"):
        OneOf("text", ".json:a", weights=weights)
