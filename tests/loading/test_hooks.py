"""`sample_transform`, `collate_fn`, `SampleError`, and what `device=` reaches."""

import random
from collections import UserDict, namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch.utils.data import default_collate

from streamdata import Field, ImageTransform, Loader, SampleError, open_dataset
from tests.support.ranks import AUGMENT, global_batches, labels, loaders
from tests.support.shards import jpeg, write_shards, write_tar

WORKERS = [{"num_workers": 0}, {"num_workers": 2}, {"num_workers": 2, "worker_type": "thread"}]


def without_thirds(sample):
    if sample[0] % 3 == 0:
        raise SampleError("it is a third")
    return sample


@pytest.mark.fork
@pytest.mark.parametrize("as_dict", [False, True])
def test_a_sample_transform_that_changes_nothing_gives_the_same_batches(tmp_path, as_dict):
    members = [
        (f"{n}.{kind}", data)
        for n in (1, 2)
        for kind, data in [("jpg", jpeg(n)), ("txt", "a\n" * n), ("json", f'{{"{n}": 1}}')]
    ]
    data = open_dataset(write_tar(tmp_path / "0.tar", members))
    names = ("image", "texts", ".json", "index", "crop", "key")
    options = {
        "fields": dict(zip("abcdef", names)) if as_dict else names,
        "image_transform": [AUGMENT, ImageTransform(4)],
        "text_transform": lambda text: torch.ones(1, 3),
    }
    assert repr(list(Loader(data, 2, sample_transform=lambda sample: sample, **options))) == repr(
        list(Loader(data, 2, **options))
    )


@pytest.mark.fork
def test_a_sample_transform_sees_transformed_fields_and_may_reshape_the_sample(shards):
    def reshape(sample):
        return {"side": sample["x"].shape[-1], "both": (sample["x"][0], sample["t"]), "twice": 2.0 * sample["y"]}

    fields = {"x": Field("image", AUGMENT), "t": Field("text", str.upper), "y": "label"}
    batch = next(iter(Loader(open_dataset(shards), 2, fields=fields, sample_transform=reshape, shuffle=False)))
    assert (batch["side"].tolist(), batch["twice"].tolist()) == ([8, 8], [0, 2])
    assert (batch["both"][0].shape, batch["both"][1]) == ((2, 8, 8), ["CAPTION 0", "CAPTION 1"])


@pytest.mark.parametrize("workers", WORKERS, ids=str)
@pytest.mark.parametrize("collate_fn", [None, default_collate])
def test_a_rejected_sample_is_replaced_or_left_out_like_any_bad_one(shards, workers, collate_fn):
    data = open_dataset(shards)
    options = {"sample_transform": without_thirds, "collate_fn": collate_fn, "max_bad_fraction": 1}
    alone = labels(loaders(data, 12, 1, sample_transform=without_thirds, max_bad_fraction=1))
    assert len(alone) == 60 and all(label % 3 for label in alone)
    assert labels(loaders(data, 6, 2, **options, **workers)) == alone
    [loader] = loaders(data, 1, 1, shuffle=False, **options, **workers)
    assert labels([loader]) == [label for label in range(62) if label % 3]
    assert (loader.num_bad, loader.bad_samples[0].cause) == (21, "it is a third")


def test_a_fields_transform_may_reject_nearly_everything(tmp_path):
    def only_every_fiftieth(label):
        if label % 50:
            raise SampleError("no")
        return label

    data = open_dataset(write_shards(tmp_path, [200]))
    batch = next(iter(Loader(data, 20, fields=Field("label", only_every_fiftieth), num_workers=0)))
    assert len(batch) == 20 and not (batch % 50).any()


def mixup(samples):
    batch, images = default_collate(samples)
    return batch[torch.randperm(len(batch))] + random.random(), images.contiguous(memory_format=torch.channels_last)


def test_a_collate_fn_is_seeded_alike_in_any_worker_and_after_resuming(shards, start_method):
    def loader(**workers):
        return loaders(
            open_dataset(shards), 8, 1, fields=("label", "image"), image_transform=AUGMENT, collate_fn=mixup, **workers
        )

    expected = global_batches(loader())
    assert len({round(batch[0][0] % 1, 4) for batch in expected}) == 7
    assert global_batches(loader(num_workers=2, worker_type="thread")) == expected
    [first], [second] = loader(), loader(num_workers=1)
    global_batches([first], 3)
    second.load_state_dict(first.state_dict())
    rest = list(second)
    assert [[column.tolist() for column in batch] for batch in rest] == expected[3:]
    assert rest[0][1].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.fork
@pytest.mark.parametrize("hook", ["sample_transform", "collate_fn"])
def test_any_other_exception_in_a_hook_ends_the_run_and_says_where(shards, hook):
    with pytest.raises(ZeroDivisionError) as raised:
        list(Loader(open_dataset(shards), 4, shuffle=False, **{hook: lambda _: 1 / 0}))
    expected = {
        "sample_transform": f"Raised by sample_transform, on {shards}/00000.tar/000000.",
        "collate_fn": "Raised by collate_fn.",
    }
    assert raised.value.__notes__ == [expected[hook]]


def test_a_sample_transform_that_forgets_to_return_is_told_so(shards):
    with pytest.raises(TypeError, match="raise SampleError"):
        list(Loader(open_dataset(shards), 4, sample_transform=lambda _: None, num_workers=0))


@pytest.mark.parametrize("hooks", [{"collate_fn": default_collate}, {"sample_transform": dict}])
def test_an_empty_batch_has_the_shape_that_the_hooks_give(tmp_path, hooks):
    data = open_dataset(write_shards(tmp_path, [1]))
    fields = {"x": Field("image", AUGMENT), "t": "text", "y": Field(".cls")}
    [batch] = Loader(data, 4, fields=fields, shuffle=False, rank=1, world_size=2, **hooks)
    assert (batch["x"].shape, batch["t"], batch["y"].shape) == ((0, 3, 8, 8), [], (0,))


Pair = namedtuple("Pair", "tensor name")


@dataclass(frozen=True)
class Boxed:
    inner: object


@pytest.mark.fork
def test_every_tensor_goes_to_the_device_however_nested(shards):
    def nested(_):
        one = torch.ones(1)
        return [["text", {"a": (one,)}], Pair(one, "n"), Boxed([one]), UserDict(ids=one)]

    data = open_dataset(shards)
    deep, pair, boxed, mapping = next(iter(Loader(data, 2, collate_fn=nested, device="meta", num_workers=0)))
    assert all(tensor.is_meta for tensor in (deep[1]["a"][0], pair.tensor, boxed.inner[0], mapping["ids"]))
    assert (deep[0], pair.name, type(mapping)) == ("text", "n", UserDict)
    options = {"fields": "texts", "text_transform": lambda _: {"ids": torch.ones(1, 3)}, "device": "meta"}
    assert all(tokens["ids"].is_meta for tokens in next(iter(Loader(data, 2, **options))))
