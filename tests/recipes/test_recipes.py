from types import SimpleNamespace

import pytest
import torch
from torchvision import transforms as T

from streamdata import (
    build_dataloader,
    build_preprocess,
    get_loader,
    get_train_loader_strong_aug,
    open_dataset,
    write_ffcv_dataset,
)
from tests.support.shards import picture, write_shards


@pytest.mark.filterwarnings("ignore:.*the registry expects")
@pytest.mark.parametrize("workers", [0, 2])
def test_build_dataloader_trains_and_evaluates(tmp_path, workers):
    write_shards(tmp_path / "cc3m/cc3m/deep", [9, 4]), write_shards(tmp_path / "coco/coco_train", [8], first=13)
    args = SimpleNamespace(
        data_root=str(tmp_path),
        data_name=["CC3M", "coco"],
        input_size=32,
        batch_size=4,
        num_workers=workers,
        pin_mem=True,
    )

    def epoch(is_train):
        return [
            batch for step in zip(*(build_dataloader(args, rank, 2, is_train) for rank in range(2))) for batch in step
        ]

    evaluation, training = epoch(False), epoch(True)
    assert [text for _, texts, _ in evaluation for text in texts] == [f"caption {number}" for number in range(21)]
    assert evaluation[0][0][0].equal(build_preprocess(32)(open_dataset(tmp_path / "cc3m")[0]["image"]))
    assert [(images.shape, images.dtype, type(keys)) for images, _, keys in training] == [
        ((4, 3, 32, 32), torch.float32, list)
    ] * 4
    assert len({key for _, _, keys in training for key in keys}) == 16
    args.seed = 1
    assert [keys for _, _, keys in epoch(True)] != [keys for _, _, keys in training]


@pytest.fixture
def file(tmp_path):
    return write_ffcv_dataset([(picture(n, 90, 70), n) for n in range(22)], write_path=tmp_path / "data.ffcv").path


def test_get_loader_evaluates_everything_in_order_whatever_it_is_told(file):
    images, labels = map(torch.cat, zip(*get_loader(file, 4, 2, True, 0, False, 0, shuffle=1, res=56)))
    assert (images.dtype, labels.dtype, labels.tolist()) == (torch.float16, torch.int64, list(range(22)))
    normalize = T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    usual = T.Compose([T.Resize(64, T.InterpolationMode.BICUBIC), T.CenterCrop(56), T.ToTensor(), normalize])
    assert (images[3].cpu() - usual(picture(3, 90, 70))).abs().mean() < 0.001


@pytest.mark.parametrize(
    ("options", "order"), [({}, "random"), ({"in_memory": 0}, "quasi_random"), ({"shuffle": 0}, "partition")]
)
def test_get_loader_trains_in_the_order_asked_for(file, monkeypatch, options, order):
    monkeypatch.setenv("RANK", "0"), monkeypatch.setenv("WORLD_SIZE", "2")
    loader = get_loader(file, 4, 2, True, 0, True, 0, res=16, **options)
    labels = torch.cat([labels for _, labels in loader]).tolist()
    assert (loader.state_dict()["order"], len(set(labels))) == (order, 8)
    assert labels != sorted(labels)
    assert len(get_loader(file, 4, 2, False, 0, True, 0, distributed=0, **options)) == 6


def test_strong_augmentation_is_seeded_for_each_sample(file):
    def images(batch_size, workers, **options):
        loader = get_train_loader_strong_aug(file, batch_size, workers, False, 0, 1, res=16, **options)
        return torch.cat([images for images, _ in loader])

    plain = torch.cat([images for images, _ in get_loader(file, 4, 0, False, 0, True, 1, res=16)])
    assert images(4, 0).equal(images(11, 2))
    assert images(4, 0, depth=0).equal(plain)
    assert (images(4, 0) != plain).flatten(1).any(1).sum() >= 18
