"""Indexing, subsets and mixes."""

import pickle
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, random_split

from streamdata import DataError, DataWarning, Loader, Order, mix, open_dataset
from tests.support.ranks import labels, loaders
from tests.support.shards import jpeg, write_shards


def contents(data):
    return labels(loaders(data, 16, 1, shuffle=False))


@pytest.fixture
def data(shards):
    return open_dataset(shards)


@pytest.fixture
def other(tmp_path):
    return open_dataset(write_shards(tmp_path / "other", [6, 4], first=100))


def test_a_sample_is_a_dict_of_all_its_fields(data, shards):
    sample = pickle.loads(pickle.dumps(data))[-41]
    assert sample.pop("image").size == (40, 35)
    assert sample == {
        "key": f"{shards}/00003.tar/000021",
        "index": 21,
        "text": "caption 21",
        "texts": ["caption 21"],
        "label": 21,
        ".jpg": jpeg(21),
        ".txt": b"caption 21",
        ".cls": b"21",
    }
    with pytest.raises(IndexError):
        data[62]


def test_a_list_concatenates(shards, other, tmp_path):
    data = open_dataset([tmp_path / "other", shards / "00001.tar", str(shards / "00000.tar")])
    assert contents(data) == [*range(100, 110), 20, *range(20)]


@pytest.mark.parametrize("indices", [[40, 3, -1, 3], np.array([40, 3, 61, 3], np.uint8), torch.tensor([40, 3, 61, 3])])
def test_select_keeps_the_given_order(data, indices):
    assert contents(data.select(indices)) == [40, 3, 61, 3]
    assert contents(data.select(indices).select([True, False, True, False])) == [40, 61]


@pytest.mark.parametrize(("indices", "error"), [([62], IndexError), ([1.5], TypeError), ([True], TypeError)])
def test_select_refuses_what_is_no_index(data, indices, error):
    with pytest.raises(error):
        data.select(indices)


def test_a_subset_in_any_order_is_still_read_shard_by_shard(tmp_path):
    subset = open_dataset(write_shards(tmp_path, [10] * 6)).select(np.random.default_rng(0).permutation(60)[::-1])
    batches = Loader(subset, 10, fields="label", shuffle=Order(lanes=1, window=10))
    assert [len(set((batch // 10).tolist())) for batch in batches] == [1] * 6


def test_select_keys_takes_whole_keys_relative_keys_and_stems(data, shards):
    keys = [f"{shards}/00004.tar/000050", "00000.tar/000007", "data/00003.tar/000022", "000020\r\n", b"000001"]
    assert contents(data.select_keys(iter(keys))) == [1, 7, 20, 22, 50]
    assert contents(data.select([50, 9, 7]).select_keys(np.array(["000007", "000050"]))) == [50, 7]


def test_keys_that_match_nothing_are_pointed_out(data):
    with pytest.warns(DataWarning, match=r"1 of 2 keys match no sample, such as '00001\.tar/000007'"):
        assert contents(data.select_keys(["00001.tar/000007", "000008"])) == [8]
    with pytest.raises(DataError, match="Keys here look like"):
        data.select_keys(["nothing"])


def test_a_keep_list_of_millions(data):
    with pytest.warns(DataWarning, match="1,999,969 of 2,000,000"):
        assert contents(data.select_keys(f"{number:06d}" for number in range(0, 4_000_000, 2))) == list(range(0, 62, 2))


def test_a_keep_list_selects_the_same_positions_once_a_shard_is_skipped(data, shards):
    keys = ["000005", "000030", "000060"]
    state = Loader(data.select_keys(keys)).state_dict()
    (shards / "00003.tar").unlink()
    loader = Loader(open_dataset(shards, skip_shards=["00003.tar"]).select_keys(keys))
    loader.load_state_dict(state)
    assert contents(loader.dataset) == [5, 60]


def test_an_entry_of_skip_shards_must_name_one_shard(shards, other, tmp_path):
    for entry, message in [("00000.tar", "data/00000.tar and .*other/00000.tar"), ("/no/0.tar", "no shard")]:
        with pytest.raises(DataError, match=message):
            open_dataset([shards, tmp_path / "other"], skip_shards=[entry])


@pytest.mark.parametrize(
    ("shares", "quotas"),
    [
        ({}, (62, 10)),
        ({"weights": [3, 1]}, (54, 18)),
        ({"weights": [0.7, 0.3], "length": 1000}, (700, 300)),
        ({"weights": [1, 0]}, (72, 0)),
        ({"repeats": [0.5, 2.5]}, (31, 25)),
        ({"repeats": [1, 6.2], "length": 20}, (10, 10)),
    ],
)
def test_each_source_gets_its_share_of_an_epoch(data, other, shares, quotas):
    blend = mix([data, other], **shares)
    epoch = labels(loaders(blend, 1, 2, drop_last=False))
    assert len(blend) == len(epoch) == sum(quotas)
    assert sum(label < 100 for label in epoch) == quotas[0]
    assert [sample["label"] for sample in blend.select(range(len(blend)))] == contents(blend)


def test_every_rank_gets_every_source_in_every_batch(data, other):
    for loader in loaders(
        mix([data, other], weights=[3, 1], length=960), 16, 2, shuffle=Order("quasi_random", lanes=2)
    ):
        assert all(2 <= (batch >= 100).sum() <= 6 for (batch,) in loader)


def test_half_a_source_in_each_epoch_is_all_of_it_in_two(data, other):
    ranks = loaders(mix([data, other], repeats=[0.5, 0.1]), 8, 2)
    assert sorted(label for label in labels(ranks) + labels(ranks) if label < 100) == list(range(62))


def test_a_mix_of_mixes_multiplies_the_shares(data, other):
    inner = mix([data.select(range(10)), data.select(range(10, 20))], weights=[1, 3])
    epoch = labels(loaders(mix([inner, other], weights=[4, 1], length=100), 10, 1))
    assert Counter(label // 10 for label in epoch) == {0: 20, 1: 60, 10: 20}


@pytest.mark.parametrize(
    ("shares", "message"),
    [
        ({"weights": [1, 1], "repeats": [1, 1]}, "not both"),
        ({"weights": [1]}, "1 weights for 2"),
        ({"weights": [1, -1]}, "not negative"),
        ({"repeats": [1, float("nan")]}, "finite"),
        ({"weights": [1, 1]}, "empty"),
    ],
)
def test_meaningless_shares_are_refused(data, shares, message):
    with pytest.raises(ValueError, match=message):
        mix([data, data.select([])], **shares)


def test_a_slice_is_a_dataset_and_plus_lays_two_end_to_end(data, other):
    assert contents(data[5:1:-2] + other[-2:] + data[:0]) == [5, 3, 108, 109]
    assert contents(data + other) == [*range(62), *range(100, 110)]
    with pytest.raises(TypeError):
        data + [1]  # noqa: RUF005


def test_torchs_subsets_can_be_loaded_and_mixed(data, other):
    train, held_out = random_split(data, [50, 12], torch.Generator().manual_seed(0))
    assert (contents(train), contents(held_out)) == (train.indices, held_out.indices)
    assert contents(Subset(held_out, [2, 0]) + Subset(other, range(1))) == [*held_out.indices[2::-2], 100]
    assert len(mix([train, other])) == 60
    with pytest.raises(TypeError, match="not list"):
        Loader(Subset([1, 2], [0]))
