"""True length, exactly once, the same batches on any layout, and exact evaluation."""

import random
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from streamdata import DataError, ImageTransform, Loader, Order, RandAugment, mix, open_dataset
from tests.support.ranks import AUGMENT, global_batches, labels, loaders
from tests.support.shards import write_shards

shard_counts = st.lists(st.integers(0, 15), min_size=1, max_size=6).filter(any)
orders = st.sampled_from([True, Order("quasi_random"), Order("quasi_random", lanes=3, window=4)])


@st.composite
def datasets(draw, folders):
    """Plain, a subset or a mix, with how often each label is in its first epoch."""
    data = open_dataset(write_shards(folders.mktemp("data"), draw(shard_counts)))
    match draw(st.sampled_from(["plain", "subset", "mix"])):
        case "subset":
            chosen = draw(st.lists(st.integers(0, len(data) - 1), min_size=1, max_size=30))
            return data.select(chosen), Counter(chosen)
        case "mix":
            other = open_dataset(write_shards(folders.mktemp("other"), draw(shard_counts), first=100))
            expected = Counter([*range(len(data)), *range(100, 100 + len(other)), *range(100, 100 + len(other))])
            return mix([data, other], repeats=[1, 2]), expected
    return data, Counter(range(len(data)))


@given(st.data(), st.integers(1, 6), st.integers(1, 8), st.integers(0, 2), orders | st.just(False), st.booleans())
def test_each_sample_comes_once_in_len_steps(tmp_path_factory, draw, batch_size, world, workers, shuffle, drop_last):
    data, expected = draw.draw(datasets(tmp_path_factory))
    ranks = loaders(data, batch_size, world, shuffle=shuffle, drop_last=drop_last, num_workers=workers)
    assume(len(ranks[0]))
    passes = [[batch.tolist() for (batch,) in loader] for loader in ranks]
    assert {len(batches) for batches in passes} == {len(loader) for loader in ranks} == {len(ranks[0])}
    batches = [batch for one in passes for batch in one]
    delivered = Counter(label for batch in batches for label in batch)
    assert delivered <= expected
    if drop_last:
        assert all(len(batch) == batch_size for batch in batches)
        assert (expected - delivered).total() < batch_size * world
    else:
        assert delivered == expected
        assert all(batches) or batch_size == 1 or len(data) < world


@given(st.data(), st.sampled_from([1, 2, 3, 4, 6, 12]), st.integers(0, 2), orders, st.booleans())
def test_global_batches_and_their_pixels_do_not_depend_on_the_layout(
    tmp_path_factory, draw, world, workers, shuffle, drop_last
):
    data, _ = draw.draw(datasets(tmp_path_factory))
    options = {"fields": ("label", "image"), "image_transform": AUGMENT, "shuffle": shuffle, "drop_last": drop_last}
    assume(len(data) >= 12 or not drop_last)
    alone = global_batches(loaders(data, 12, 1, **options))
    spread = global_batches(loaders(data, 12 // world, world, num_workers=workers, **options))
    settled = len(alone) if drop_last else max(0, len(alone) - 2)
    assert spread[:settled] == alone[:settled]
    tails = [sorted(row for batch in run[settled:] for row in zip(*batch)) for run in (alone, spread)]
    assert tails[0] == tails[1]


def noisy(image):
    return torch.tensor([random.random(), np.random.rand(), torch.rand(()).item(), image.width])


def noisy_text(text):
    return torch.tensor([[len(text), random.randrange(1000)]])


def test_users_transforms_are_seeded_alike_in_the_caller_and_in_processes(shards, start_method):
    strong = ImageTransform(8, augment=RandAugment())
    views = [noisy, AUGMENT, strong, ImageTransform(8, then=torch.rand_like)]
    options = {"fields": ("image", "text"), "image_transform": views, "text_transform": noisy_text}
    alone = global_batches(loaders(open_dataset(shards), 12, 1, **options))
    assert global_batches(loaders(open_dataset(shards), 6, 2, num_workers=2, **options)) == alone
    assert len({value for batch in alone for row in batch[0] for value in row[:3]}) == 3 * 60


def test_the_callers_generators_are_left_as_they_were(shards):
    def draw_after(work):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        work()
        return random.random(), np.random.rand(), torch.rand(()).item()

    loader = Loader(open_dataset(shards), 8, image_transform=noisy, num_workers=0)
    assert draw_after(lambda: list(loader)) == draw_after(lambda: None)


def test_evaluation_keeps_dataset_order(shards):
    assert labels(loaders(open_dataset(shards), 4, 3, shuffle=False)) == list(range(62))


def test_each_epoch_and_seed_drops_other_samples_and_crops_them_otherwise(shards):
    ranks = loaders(open_dataset(shards), 10, 2) + loaders(open_dataset(shards), 10, 2, seed=1)
    dropped = [frozenset(range(62)) - set(labels(pair)) for pair in (ranks[:2], ranks[:2], ranks[2:])]
    assert len(set(dropped)) == 3
    loader = Loader(open_dataset(shards), 62, image_transform=[AUGMENT, AUGMENT], fields="image", shuffle=False)
    [(first, other_view)], [(second, _)] = loader, loader
    assert not torch.equal(first, second)
    assert not torch.equal(first, other_view)


@pytest.mark.parametrize("transform", [ImageTransform(8), lambda image: torch.ones(3, 8, 8)])
def test_a_rank_with_nothing_to_do_gets_an_empty_batch_of_the_right_shape(tmp_path, transform):
    data = open_dataset(write_shards(tmp_path, [2]))
    options = {"image_transform": transform, "shuffle": False, "rank": 2, "world_size": 3, "num_workers": 0}
    [(images, texts, keys)] = Loader(data, 4, **options)
    assert (images.shape, images.dtype, texts, keys) == ((0, 3, 8, 8), torch.float32, [], [])
    [(_, tokens, _)] = Loader(data, 4, text_transform=noisy_text, **options)
    assert tokens.shape == (0, 2)


@pytest.mark.parametrize("drop_last", [True, False])
def test_in_partition_order_a_rank_keeps_its_part_and_reshuffles_it(shards, drop_last):
    ranks = loaders(open_dataset(shards), 4, 5, shuffle=Order("partition"), drop_last=drop_last)
    epochs = [[labels([loader]) for _ in range(8)] for loader in ranks]
    parts = [set().union(*own) for own in epochs]
    assert sorted(label for part in parts for label in part) == list(range(62))
    assert all(own[0] != own[1] and len(set(own[0])) >= 12 for own in epochs)


def test_training_on_less_than_one_global_batch_is_refused(shards):
    with pytest.raises(DataError, match="62 samples do not fill a global batch of 64"):
        list(Loader(open_dataset(shards), 32, rank=0, world_size=2))
    with pytest.raises(DataError, match="0 samples do not fill"):
        list(Loader(open_dataset(shards)[:0], 32))
    assert list(Loader(open_dataset(shards)[:0], 32, shuffle=False)) == []
