"""transformers and Accelerate, for real."""

import numpy as np
import pytest
import torch

import streamdata
from streamdata import DataError, DataWarning, Field, ImageTransform, Loader, open_dataset
from tests.support.ranks import labels, loaders, torchrun
from tests.support.shards import write_shards

transformers = pytest.importorskip("transformers")

FIELDS = {"pixel_values": Field("image", ImageTransform(4)), "labels": "label"}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(48, 62)
        self.seen = []

    def forward(self, pixel_values, labels):
        if self.training:
            self.seen.append(labels.tolist())
        logits = self.layer(pixel_values.flatten(1))
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}


def mean_label(prediction):
    return {"mean_label": prediction.label_ids.mean()}


def trainer_for(shards, folder, batch_size, **arguments):
    arguments = {"num_train_epochs": 2, "save_steps": 3, "learning_rate": 0.01, "eval_strategy": "epoch", **arguments}
    data = open_dataset(shards)
    return streamdata.HfTrainer(
        Model(),
        transformers.TrainingArguments(folder, use_cpu=True, disable_tqdm=True, report_to=[], **arguments),
        train_dataset=Loader(data, batch_size, fields=FIELDS, num_workers=1),
        eval_dataset={"all": Loader(data, batch_size, fields=FIELDS, shuffle=False, num_workers=1)},
        compute_metrics=mean_label,
    )


def check_evaluation(trainer, shards, batch_size, samples=62):
    data = open_dataset(shards).select(range(samples))
    loader = Loader(data, batch_size, fields=FIELDS, shuffle=False, num_workers=0)
    result = trainer.predict(loader)
    [everything] = Loader(data, samples, fields=FIELDS, shuffle=False, num_workers=0, world_size=1)
    with torch.no_grad():
        expected = trainer.model(**everything)
    assert result.label_ids.tolist() == list(range(samples))
    assert np.allclose(result.predictions, expected["logits"], atol=1e-5)
    assert result.metrics["test_loss"] == pytest.approx(expected["loss"].item(), rel=1e-5)
    assert trainer.evaluate(loader)["eval_mean_label"] == (samples - 1) / 2


def two_epochs(shards):
    reference = loaders(open_dataset(shards), 8, 1)
    return labels(reference) + labels(reference)


@pytest.mark.parametrize(("accumulation", "step", "batches_done"), [(1, 3, 3), (1, 7, 7), (1, 9, 9), (2, 5, 9)])
def test_a_resumed_run_reads_only_the_rest_and_ends_with_the_same_weights(
    shards, tmp_path, accumulation, step, batches_done
):
    whole, resumed = (
        trainer_for(shards, tmp_path / name, 8, save_steps=1, gradient_accumulation_steps=accumulation) for name in "ab"
    )
    whole.train()
    assert np.ravel(whole.model.seen).tolist() == two_epochs(shards)
    resumed.train(resume_from_checkpoint=str(tmp_path / f"a/checkpoint-{step}"))
    assert resumed.model.seen == whole.model.seen[batches_done:]
    assert resumed.train_dataset.stats()["batches"] == 14 - batches_done
    assert torch.allclose(resumed.model.layer.weight, whole.model.layer.weight)
    assert resumed.state.log_history[-2]["eval_all_mean_label"] == 30.5


def test_two_ranks_train_evaluate_exactly_and_resume_on_one(shards, tmp_path):
    assert torchrun(2, "-m", "tests.programs.hugging_face", shards, tmp_path).stdout.count("finished") == 2
    seen = np.hstack([np.load(tmp_path / f"seen{rank}.npy") for rank in range(2)])
    assert seen.ravel().tolist() == two_epochs(shards)
    alone = trainer_for(shards, tmp_path / "alone", 8)
    alone.train(resume_from_checkpoint=str(tmp_path / "run/checkpoint-3"))
    assert alone.model.seen == seen[3:].tolist()
    check_evaluation(alone, shards, batch_size=8)


def test_what_cannot_be_exact_is_said(shards, tmp_path):
    trainer = trainer_for(shards, tmp_path, 8, max_steps=3)
    trainer.train()
    with pytest.raises(ValueError, match="shuffle=False"):
        trainer.evaluate(trainer.train_dataset)
    smaller = trainer_for(shards, tmp_path / "smaller", 4, num_train_epochs=1)
    with pytest.warns(DataWarning, match="took 8 samples, and now takes 4"):
        smaller.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert len({*np.ravel(trainer.model.seen), *np.ravel(smaller.model.seen)}) == 60
    larger = trainer_for(shards, tmp_path / "larger", 12, num_train_epochs=1)
    with pytest.raises(DataError, match="would end before its data does"):
        larger.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    (tmp_path / "checkpoint-3/streamdata_loader.json").unlink()
    with pytest.raises(DataError, match="ignore_data_skip"):
        trainer_for(shards, tmp_path, 8).train(resume_from_checkpoint=True)


@pytest.mark.parametrize("name", ["_get_output_dir", "_save_checkpoint", "_init_training_state"])
@pytest.mark.parametrize("changed", [None, lambda self: None], ids=["gone", "changed"])
def test_a_private_method_that_has_changed_stops_the_run_at_its_start(shards, tmp_path, monkeypatch, name, changed):
    trainer = trainer_for(shards, tmp_path, 8)
    monkeypatch.setattr(transformers.Trainer, name, changed)
    with pytest.raises(RuntimeError, match=f"no Trainer.{name}"):
        trainer.train()
    assert not trainer.model.seen


def test_skip_first_batches_says_what_to_call(shards):
    from accelerate import skip_first_batches

    with pytest.raises(TypeError, match=r"register_for_checkpointing\(loader\)"):
        skip_first_batches(Loader(open_dataset(shards), 8), 2)


def test_a_bad_sample_keeps_its_row_and_counts_in_no_metric(shards, tmp_path):
    data = open_dataset(write_shards(tmp_path / "spoiled", [6], bad={1}))
    result = trainer_for(shards, tmp_path, 4).predict(Loader(data, 4, fields=FIELDS, shuffle=False, num_workers=0))
    assert result.label_ids.tolist() == [0, -100, 2, 3, 4, 5]
    assert np.isnan(result.predictions).all(axis=1).tolist() == [False, True, False, False, False, False]
    assert result.metrics["test_mean_label"] == 14 / 5
