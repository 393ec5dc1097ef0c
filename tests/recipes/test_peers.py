"""open_clip and torchdata's nodes, for real."""

import os
import subprocess
import sys
from itertools import islice

import pytest
import torch

from streamdata import ImageTransform, Loader, RandomResizedCrop, open_clip_data, open_dataset
from tests.support.ranks import ROOT, labels, loaders
from tests.support.shards import picture


@pytest.mark.parametrize(("peer", "takes_dicts"), [("", True), (".peers/open_clip2", False)])
@pytest.mark.slow
def test_open_clips_own_loop_trains_on_it(shards, peer, takes_dicts):
    pytest.importorskip("open_clip")
    if not (ROOT / peer).is_dir():
        pytest.skip("needs open_clip 2, which scripts/test installs")
    command = [sys.executable, "-m", "tests.programs.open_clip_loop", shards]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": peer}, capture_output=True, text=True)
    assert result.stdout.split() == [str(takes_dicts), "7", "3"], result.stderr


def test_open_clip_counts_batches_for_a_rank_and_samples_for_all(shards):
    options = {"batch_size": 4, "rank": 1, "world_size": 3, "fields": ("key", "text", "image"), "text_transform": len}
    training, evaluation = (
        open_clip_data(Loader(open_dataset(shards), shuffle=s, **options)).dataloader for s in (True, False)
    )
    assert (training.num_batches, training.num_samples, evaluation.num_batches, evaluation.num_samples) == (
        5,
        60,
        16,
        62,
    )
    images, lengths = next(iter(evaluation))
    assert (images[0].mode, lengths) == ("RGB", [9] * 4)


def test_open_clips_transforms_convert_to_the_fast_kind():
    open_clip = pytest.importorskip("open_clip")
    theirs, image = open_clip.image_transform(32, is_train=False), picture(0, 77, 50)
    assert ImageTransform.from_torchvision(theirs) == ImageTransform(32)
    assert torch.allclose(ImageTransform(32)(image), theirs(image), atol=0.02)
    training = ImageTransform.from_torchvision(open_clip.image_transform(32, is_train=True))
    assert training == ImageTransform(32, crop=RandomResizedCrop(scale=(0.9, 1)))


@pytest.mark.parametrize("steps", [2, 6])
def test_torchdata_nodes_use_it_as_a_source_with_its_state(shards, steps):
    nodes = pytest.importorskip("torchdata.nodes", reason="needs torchdata 0.10")

    def pipeline():
        source = nodes.IterableWrapper(Loader(open_dataset(shards), 10, fields="label"))
        return nodes.Loader(nodes.Mapper(source, torch.Tensor.tolist))

    reference = loaders(open_dataset(shards), 10, 1)
    expected = labels(reference) + labels(reference) + labels(reference)
    first, second = pipeline(), pipeline()
    run = [*first, *islice(first, steps)]
    second.load_state_dict(first.state_dict())
    while len(run) < 18:
        run += second
    assert [label for batch in run for label in batch] == expected
