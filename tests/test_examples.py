import re
import subprocess
import sys

from tests.support.ranks import ROOT, torchrun


def make_shapes(folder, samples, seed=0):
    command = [sys.executable, "examples/make_shapes.py", folder, f"--samples={samples}", f"--seed={seed}"]
    subprocess.run(command, cwd=ROOT, check=True)
    return folder


def test_the_demo_finds_each_sample_once(tmp_path):
    make_shapes(tmp_path / "shapes", 301)
    output = torchrun(2, "examples/stream.py", tmp_path, "shapes").stdout
    assert "256 of 301" in output and "301 of 301" in output and "Exactly once: yes" in output


def test_the_loss_falls_across_a_restart_and_recall_is_the_same_on_1_2_and_3_ranks(tmp_path):
    training, checkpoint = make_shapes(tmp_path / "train", 700), tmp_path / "clip.pt"
    output = "".join(
        torchrun(ranks, "examples/train_clip.py", training, checkpoint, f"--epochs={epochs}").stdout
        for ranks, epochs in ((2, 1), (1, 3))
    )
    epochs, losses = zip(*re.findall(r"epoch (\d): loss ([\d.]+)", output))
    assert epochs == ("0", "1", "2")
    assert float(losses[2]) < 0.6 * float(losses[0])

    validation = make_shapes(tmp_path / "validation", 193, seed=1)
    [report] = {torchrun(ranks, "examples/evaluate_retrieval.py", validation, checkpoint).stdout for ranks in (1, 2, 3)}
    assert report.startswith("193 images")
    assert float(re.search(r"R@1 ([\d.]+)", report)[1]) > 0.15  # Chance is 0.02.
