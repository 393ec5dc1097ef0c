"""Row i of what `gather` returns is sample i's, or it refuses. Real ranks do the same in `programs/collectives.py`."""

import numpy as np
import pytest
import torch

from streamdata import Loader, mix, open_dataset
from tests.support.shards import write_shards


def labels_of(loader):
    return torch.cat([labels for labels, _ in loader])


def loader_of(data, batch_size=8, **options):
    return Loader(data, batch_size, fields=("label", "image"), num_workers=0, **options)


@pytest.fixture
def spoiled(tmp_path):
    return open_dataset(write_shards(tmp_path, [10, 14], bad={5, 23}))


@pytest.mark.parametrize("options", [{}, {"shuffle": False, "drop_last": True}], ids=str)
def test_a_loader_that_drops_samples_is_refused(shards, options):
    loader = loader_of(open_dataset(shards), **options)
    with pytest.raises(ValueError, match=r"(?s)drops the last 6 of its 62 samples.*shuffle=False"):
        loader.gather(labels_of(loader))


def test_a_shuffled_loader_that_happens_to_drop_nothing_is_put_in_order(shards):
    loader = loader_of(open_dataset(shards), 2)
    assert loader.gather(labels_of(loader)).tolist() == list(range(62))


def test_a_mix_is_gathered_only_in_its_own_order(shards):
    data = open_dataset(shards)
    data = mix([data[:5], data[5:]], weights=[1, 1], length=16)
    in_order, shuffled = loader_of(data, shuffle=False), loader_of(data)
    assert in_order.gather(labels_of(in_order)).tolist() == [data[index]["label"] for index in range(16)]
    with pytest.raises(ValueError, match=r"(?s)shuffled a mix.*shuffle=False"):
        shuffled.gather(labels_of(shuffled))


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("drop_last", [False, True])
def test_a_bad_sample_is_refused_filled_or_dropped_and_a_stand_in_never_passes_for_it(spoiled, shuffle, drop_last):
    loader = loader_of(spoiled, shuffle=shuffle, drop_last=drop_last)
    labels = labels_of(loader)
    with pytest.raises(ValueError, match=r"(?s)2 sample\(s\) were bad.*tar/0000(05|23).*fill=.*drop_bad=True"):
        loader.gather(labels)
    expected = [-1 if number in (5, 23) else number for number in range(24)]
    assert loader.gather(labels, fill=-1).tolist() == loader.gather(labels.numpy(), fill=-1).tolist() == expected
    assert loader.gather(labels.tolist(), fill=None) == [None if label < 0 else label for label in expected]
    assert loader.gather(labels[:, None].half(), fill=np.nan).isnan().flatten().tolist() == [n < 0 for n in expected]
    assert loader.gather(labels, drop_bad=True).tolist() == [label for label in expected if label >= 0]


@pytest.mark.parametrize("fill", [float("nan"), 0.5, None, "none", -1])
@pytest.mark.parametrize("as_rows", [torch.Tensor.byte, lambda labels: labels.byte().numpy()])
def test_a_fill_that_the_rows_cannot_hold_is_refused(spoiled, fill, as_rows):
    loader = loader_of(spoiled, shuffle=False)
    with pytest.raises(ValueError, match="uint8 cannot hold fill="):
        loader.gather(as_rows(labels_of(loader)), fill=fill)


def test_a_pass_that_began_within_the_epoch_is_refused(shards):
    loader = loader_of(open_dataset(shards), shuffle=False)
    loader.seek(1)
    with pytest.raises(ValueError, match="full pass"):
        loader.gather(labels_of(loader))


def test_choosing_the_next_epoch_does_not_forget_the_pass(shards):
    loader = loader_of(open_dataset(shards), shuffle=False)
    labels = labels_of(loader)
    loader.set_epoch(1)
    assert loader.gather(labels).tolist() == list(range(62))
