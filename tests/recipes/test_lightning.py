import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torchvision import transforms as T

import streamdata
from streamdata import DataError, ImageTransform, Loader, ResolutionRamp, open_dataset
from streamdata.fields.containers import tensors_in
from tests.support.ranks import labels, loaders, torchrun
from tests.support.shards import jpeg, write

lightning = pytest.importorskip("lightning")

QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(1, 1), {"train": [], "val": [], "test": []}

    def training_step(self, batch, _):
        self.seen["train"].append(batch)
        return self.layer(torch.ones(1)).sum()

    def validation_step(self, batch, _):
        self.seen["val"].append(batch)

    def test_step(self, batch, _):
        self.seen["test"].append(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def labels(self, stage):
        return [label for batch in self.seen[stage] for label in batch[-1].tolist()]


def trainer(**options):
    return lightning.Trainer(**{"enable_checkpointing": False, **QUIET, **options})


@pytest.mark.parametrize("saved_at", [4, 6, 8])
def test_lightning_runs_epochs_in_turn_and_resumes_the_loader(shards, tmp_path, saved_at):
    def loader():
        return Loader(open_dataset(shards), 10, fields=("label",), num_workers=2)

    reference = loaders(open_dataset(shards), 10, 1)
    expected = labels(reference) + labels(reference) + labels(reference)
    saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
    trainer(max_epochs=3, enable_checkpointing=True, callbacks=[saver]).fit(whole := Recorder(), loader())
    assert whole.labels("train") == expected
    trainer(max_epochs=3).fit(resumed := Recorder(), loader(), ckpt_path=tmp_path / f"step={saved_at}.ckpt")
    assert resumed.labels("train") == expected[10 * saved_at :]


@pytest.fixture
def imagenet(tmp_path, monkeypatch):
    for number in range(36):
        write(
            tmp_path
            / "imagenet"
            / ("train" if number < 30 else "val")
            / "abc"[max(number % 3, number // 30)]
            / f"{number}.JPEG",
            jpeg(number),
        )
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("SLURM_TMPDIR", str(tmp_path / "scratch"))
    return tmp_path / "imagenet"


def module(imagenet, **options):
    return streamdata.ImagenetFfcvDataModule(
        imagenet, **{"num_imgs_per_val_class": 2, "image_size": 16, "batch_size": 4, **options}
    )


def test_the_data_module_holds_out_validation_tests_on_val_and_follows_the_ramp(imagenet):
    data, model = module(imagenet, img_resolution_config=ResolutionRamp(32, 96, 0, 2)), Recorder()
    trainer(max_epochs=3, num_sanity_val_steps=0).fit(model, datamodule=data)
    trainer().test(model, datamodule=data, verbose=False)
    assert [(x.shape[-1], x.dtype) for x, _ in model.seen["train"]] == [
        (s, torch.float32) for s in (32, 64, 96) for _ in range(6)
    ]
    assert model.labels("val") == [0, 0, 1, 1, 2, 2] * 3
    assert model.labels("test") == [1, 1, 1, 1, 2, 2]  # Numbered as in train/, though val/ lacks a class.
    train, validation = (
        {s["key"] for s in loader.dataset} for loader in (data.train_dataloader(), data.val_dataloader())
    )
    assert (len(train), len(train | validation)) == (24, 30)
    assert (data.train_dataloader().state_dict()["order"], data.train_dataloader().state_dict()["seed"]) == (
        "quasi_random",
        1234,
    )


def test_a_file_is_reused_only_for_the_same_source_and_settings(imagenet, tmp_path):
    def files(**options):
        module(imagenet, **options).setup("fit")
        return {(path.name, path.stat().st_ino) for path in (tmp_path / "scratch").iterdir()}

    first = files()
    assert len(first) == 1
    assert files(writer_config={"num_workers": 1}) == first
    assert len(files(writer_config={"max_resolution": 20})) == 2
    write(imagenet / "train/a/0.JPEG", jpeg(0))
    assert len(files()) == 3


def test_users_transforms_follow_or_replace_ours(imagenet):
    def first(transform):
        return next(iter(module(imagenet, val_transforms=transform, num_workers=0).val_dataloader()))[0]

    assert first(T.RandomVerticalFlip(1)).equal(first(None).flip(2))
    assert first(T.Compose([T.Resize((5, 7)), T.ToTensor()])).shape == (4, 3, 5, 7)
    assert first(ImageTransform(9)).shape == (4, 3, 9, 9)


def test_a_class_too_small_to_hold_out_from_is_named(imagenet):
    with pytest.raises(DataError, match="train/a has 10 images"):
        module(imagenet, num_imgs_per_val_class=10).setup("fit")


@pytest.mark.slow
def test_ranks_that_start_together_export_once_and_neither_trainer_shards_again(imagenet):
    pytest.importorskip("accelerate")
    output = torchrun(2, "-m", "tests.programs.trainers", imagenet).stdout
    assert (output.count("exporting"), output.count("finished")) == (1, 2)


def test_lightning_stays_optional():
    code = "import sys; sys.modules['lightning'] = sys.modules['pytorch_lightning'] = None\n"
    code += "from streamdata import *; print('imported'); from streamdata import ImagenetFfcvDataModule"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout == "imported\n" and "pip install lightning" in result.stderr


class Validating(Recorder):
    def on_validation_start(self):
        self.validated_after.append(len(self.labels("train")))


def resumed_with(shards, folder, before, step, after):
    """The run that follows a checkpoint, and the samples that it should see."""

    def fit(batch_size, options, **resuming):
        model = Validating()
        model.validated_after = []
        training = Loader(data, batch_size, fields=("label",), num_workers=0)
        validation = Loader(data, 62, fields=("label",), shuffle=False, num_workers=0)
        trainer(max_epochs=2, num_sanity_val_steps=0, **options).fit(model, training, validation, **resuming)
        return model

    data = open_dataset(shards)
    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=step, save_top_k=-1)
    fit(before, {"enable_checkpointing": True, "callbacks": [saver]})
    order = loaders(data, 1, 1)
    rest = labels(order)[before * step :] if before * (step + 1) <= 62 else labels(order)[:0]
    expected = [samples[: len(samples) // after * after] for samples in (rest, labels(order))]
    return fit(after, {}, ckpt_path=folder / f"step={step}.ckpt"), expected


@pytest.mark.parametrize(("before", "step", "after"), [(2, 10, 4), (2, 20, 4), (10, 2, 3), (2, 1, 20), (10, 6, 4)])
def test_a_resume_with_another_global_batch_finishes_the_epoch_and_validates_it(shards, tmp_path, before, step, after):
    model, (rest, second) = resumed_with(shards, tmp_path, before, step, after)
    assert model.labels("train") == rest + second
    assert [count for count in model.validated_after if count] == [len(rest)] * bool(rest) + [len(rest + second)]


def test_a_rest_that_fills_no_step_is_warned_of(shards, tmp_path):
    with pytest.warns(streamdata.DataWarning, match="4 samples left.*does not validate"):
        model, (_, second) = resumed_with(shards, tmp_path, 2, 29, 10)
    assert model.labels("train") == second


@pytest.mark.parametrize("mode", ["min_size", "max_size_cycle"])
def test_two_loaders_resume_within_an_epoch_only_at_the_same_global_batch(shards, tmp_path, mode):
    def fit(batch_size, options, **resuming):
        data = open_dataset(shards)
        both = [Loader(part, batch_size, fields="label", num_workers=0) for part in (data[:24], data[:40])]
        model = Recorder()
        trainer(max_epochs=1, **options).fit(model, lightning.pytorch.utilities.CombinedLoader(both, mode), **resuming)
        return model.labels("train")

    saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=5, save_top_k=-1)
    whole = fit(2, {"enable_checkpointing": True, "callbacks": [saver]})
    last = 10 if mode == "min_size" else 15
    assert fit(2, {}, ckpt_path=tmp_path / f"step={last}.ckpt") == whole[2 * last :]
    with pytest.raises(DataError, match="several training loaders"):
        fit(4, {}, ckpt_path=tmp_path / "step=5.ckpt")


class Forwarding:
    """A user's wrapper, which passes on all that Lightning asks of a loader."""

    def __init__(self, loader):
        self.loader = loader
        self.sampler = loader.sampler
        self.batch_sampler = loader.batch_sampler

    def __iter__(self):
        return iter(self.loader)

    def __len__(self):
        return len(self.loader)

    def state_dict(self):
        return self.loader.state_dict()

    def load_state_dict(self, state):
        self.loader.load_state_dict(state)


@pytest.mark.parametrize("package_name", ["lightning.pytorch", "pytorch_lightning"])
@pytest.mark.parametrize("setup", ["fit", "module", "datamodule", "list", "dict", "combined", "wrapper"])
def test_every_way_to_pass_a_loader_resumes_with_another_global_batch(shards, tmp_path, package_name, setup):
    package = pytest.importorskip(package_name)

    class Model(package.LightningModule):
        configure_optimizers = Recorder.configure_optimizers

        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)
            self.seen = []

        def training_step(self, batch, _):
            self.seen += tensors_in(batch)[0].tolist()
            return self.layer(torch.ones(1)).sum()

    def fit(batch_size, callbacks, **resuming):
        loader = Loader(open_dataset(shards), batch_size, fields=("label",), num_workers=0)
        model = Model()
        datamodule = package.LightningDataModule()
        datamodule.train_dataloader = lambda: loader
        if setup == "module":
            model.train_dataloader = lambda: loader
        passed = {
            "fit": loader,
            "module": None,
            "datamodule": datamodule,
            "list": [loader],
            "dict": {"only": loader},
            "combined": package.utilities.CombinedLoader([loader], "min_size"),
            "wrapper": Forwarding(loader),
        }
        options = {"max_epochs": 1, "callbacks": callbacks, "enable_checkpointing": bool(callbacks)}
        package.Trainer(**QUIET, **options).fit(model, passed[setup], **resuming)
        return model.seen

    whole = fit(2, [package.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=10, save_top_k=-1)])
    assert fit(4, [], ckpt_path=tmp_path / "step=10.ckpt") == whole[20:60]


def test_a_lightning_without_the_parts_that_resuming_sets_is_refused_at_the_start(shards):
    changed = trainer(max_epochs=1)
    changed.fit_loop.epoch_loop.batch_progress.current = SimpleNamespace(ready=0, processed=0, completed=0)
    loader = Loader(open_dataset(shards), 10, fields=("label",), num_workers=0)
    with pytest.raises(RuntimeError, match=r"no trainer\.fit_loop.*started"):
        changed.fit(Recorder(), loader)


def test_the_callback_can_be_pickled_and_does_not_import_the_engine():
    code = """
import pickle, sys, lightning
callbacks = lightning.Trainer(logger=False).callbacks
[ours] = [callback for callback in callbacks if "Streamdata" in type(callback).__name__]
pickle.loads(pickle.dumps(ours)).on_train_start(None, None)
print("streamdata.loading" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
