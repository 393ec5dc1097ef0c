"""A rank without samples at some step gets a batch of the usual structure, and nothing of any sample."""

from collections import UserDict
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from streamdata import Field, ImageTransform, Loader, Patches, open_dataset
from tests.support.shards import write_shards


def tokens(label):
    return torch.full((3 + label % 2,), 100 + label)


def last_batch(tmp_path, collate_fn, **options):
    """Five samples on four ranks leave rank 3 none for the second step."""
    data = open_dataset(write_shards(tmp_path, [5]))
    fields = {"tokens": Field("label", tokens), "label": "label", "key": "key"}
    options = {"num_workers": 0, "fields": fields, **options}
    _, last = Loader(data, 1, collate_fn=collate_fn, shuffle=False, rank=3, world_size=4, **options)
    return last


def tokens_of(samples):
    return [sample["tokens"] for sample in samples]


def padded(samples):
    return pad_sequence(tokens_of(samples))


@pytest.mark.parametrize(
    ("collate_fn", "shape"),
    [
        (padded, (3, 0)),
        (lambda samples: pad_sequence(tokens_of(samples), batch_first=True), (0, 3)),
        (lambda samples: torch.cat(tokens_of(samples)), (0,)),
        (lambda samples: torch.stack(tokens_of(samples) * 2), (0, 3)),
        (lambda samples: torch.stack(tokens_of(samples)).float().mean(0), (0,)),
        (lambda samples: torch.stack((tokens_of(samples) * 8)[:8]), (0, 3)),
        (lambda samples: torch.eye(len(samples)), (0, 0)),
        (lambda samples: np.concatenate([sample.pop("tokens").numpy() for sample in samples]), (0,)),
    ],
)
def test_rows_are_gone_along_whichever_dimension_they_lie(tmp_path, collate_fn, shape):
    assert last_batch(tmp_path, collate_fn).shape == shape


def test_a_worker_process_makes_the_same_empty_batch(tmp_path):
    batch = last_batch(tmp_path, padded, num_workers=1)
    assert (batch.shape, batch.dtype) == ((3, 0), torch.int64)


@dataclass(frozen=True, slots=True)
class Packed:
    tokens: object
    count: int
    dtype: torch.dtype


class Plain:
    def __init__(self, samples):
        self.keys = [sample["key"] for sample in samples]
        self.tokens = torch.cat(tokens_of(samples))


def test_no_value_of_a_sample_is_left_in_any_container(tmp_path):
    def collate_fn(samples):
        return {
            "joined": " ".join(sample["key"] for sample in samples),
            "first": samples[0],
            "by_key": {sample["key"]: sample["tokens"] for sample in samples},
            "labels": {sample["label"] for sample in samples},
            "flat": [token for sample in samples for token in sample["tokens"].tolist()],
            "packed": Packed(UserDict(ids=torch.cat(tokens_of(samples))), len(samples), torch.int64),
            "plain": Plain(samples),
        }

    batch = last_batch(tmp_path, collate_fn)
    assert (batch["joined"], batch["by_key"], batch["labels"], batch["flat"]) == ("", {}, set(), [])
    assert (batch["first"]["key"], batch["first"]["label"], batch["first"]["tokens"].numel()) == ("", 0, 0)
    packed, plain = batch["packed"], batch["plain"]
    assert (type(packed.tokens), packed.tokens["ids"].shape, packed.count) == (UserDict, (0,), 0)
    assert (packed.dtype, plain.keys, plain.tokens.shape) == (torch.int64, [], (0,))


def test_our_own_stacking_keeps_what_belongs_to_the_whole_batch(tmp_path):
    fields = {"image": Field("image", ImageTransform(Patches(2, 6))), "text": "text"}
    batch = last_batch(tmp_path, None, fields=fields, sample_transform=dict)
    assert (batch["image"]["patches"].shape, batch["image"]["seq_len"], batch["text"]) == ((0, 6, 12), 6, [])
