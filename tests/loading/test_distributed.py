"""Real ranks under torchrun. The assertions are partly in `tests/programs`."""

import json

import numpy as np
import pytest

from streamdata import Loader, open_dataset
from tests.support.ranks import torchrun
from tests.support.shards import write_shards


def test_ranks_step_together_gather_exactly_and_notice_differences(tmp_path):
    write_shards(tmp_path / "data", [20, 1, 0, 17, 24], bad={30})
    write_shards(tmp_path / "short", [20, 1, 0, 17])
    torchrun(3, "-m", "tests.programs.collectives", tmp_path)
    assert len(list(tmp_path.glob("finished-*"))) == 3


@pytest.mark.slow
def test_a_killed_job_resumes_on_more_ranks_with_the_same_samples_and_loss(shards, tmp_path):
    (whole := tmp_path / "whole").mkdir(), (broken := tmp_path / "broken").mkdir()
    torchrun(2, "-m", "tests.programs.train", shards, whole, -1)
    assert "SIGKILL" in torchrun(2, "-m", "tests.programs.train", shards, broken, 4, check=False).stderr
    torchrun(3, "-m", "tests.programs.train", shards, broken, -1)
    expected, resumed = (json.loads((run / "history.json").read_text()) for run in (whole, broken))
    assert [step["world"] for step in resumed] == [2] * 4 + [3] * 16
    assert [step["samples"] for step in resumed] == [step["samples"] for step in expected]
    assert [step["loss"] for step in resumed] == pytest.approx([step["loss"] for step in expected], rel=1e-4)


def test_one_rank_gathers_without_a_process_group(shards):
    loader = Loader(open_dataset(shards), 8, fields="label", drop_last=False)
    assert loader.gather(np.concatenate(list(loader))).tolist() == list(range(62))
    next(iter(loader))
    with pytest.raises(ValueError, match="full pass"):
        loader.gather([0] * 8)
