"""How long open_clip's training waits for data: its own command against `python -m streamdata.open_clip`.

Both get the same flags. In place of a GPU, each step of the loop sleeps, so the cores are free for loading.
The first epoch, in which workers start, is not counted.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from typing import Any

import numpy as np

from benchmarks import workloads

BATCH, STEPS = 64, 30
STEP_SECONDS = 0.05
TINY = {
    "embed_dim": 16,
    "vision_cfg": {"image_size": 224, "layers": 1, "width": 64, "patch_size": 32},
    "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 16, "heads": 1, "layers": 1},
}
RECIPES = {
    "crop": [],
    "crop, jitter and grey": [
        *("--aug-cfg", "scale=(0.4,1.0)", "color_jitter=(0.32,0.32,0.32,0.08)"),
        *("color_jitter_prob=0.8", "gray_scale_prob=0.2"),
    ],
}


def sleep_through_epoch(state: Any, data: Any, args: Any, **_: Any) -> None:
    data["train"].set_epoch(state.epoch)
    steps = 0
    waited = 0.0
    asked = time.perf_counter()
    for _batch in data["train"].dataloader:
        waited += time.perf_counter() - asked
        steps += 1
        time.sleep(STEP_SECONDS)
        asked = time.perf_counter()
    if state.epoch:
        print("waited", waited / steps, flush=True)


def train(command: str, scratch: str, flags: list[str]) -> None:
    import open_clip
    from open_clip_train import data as their_data
    from open_clip_train import main as theirs

    from streamdata.recipes import open_clip_command as ours

    open_clip.add_model_config(f"{scratch}/tiny.json")
    # webdataset now marks the end of a tar with an empty dict, which open_clip does not expect.
    expand = their_data.tar_file_expander
    their_data.tar_file_expander = lambda *arguments, **options: filter(None, expand(*arguments, **options))
    theirs.train_one_epoch = sleep_through_epoch
    {"open_clip": theirs, "streamdata": ours}[command].main(flags)


def waits(command: str, args: argparse.Namespace, recipe: list[str]) -> list[float]:
    flags = ["--model", "tiny", "--train-data", f"{args.scratch}/shards/{{00000..00007}}.tar", *recipe]
    flags += ["--train-num-samples", BATCH * STEPS, "--batch-size", BATCH, "--epochs", args.rounds + 1]
    flags += ["--workers", args.workers, "--device", "cpu", "--precision", "fp32", "--logs", args.scratch / "logs"]
    call = f"from benchmarks.open_clip_wait import train; train({command!r}, {str(args.scratch)!r}, sys.argv[1:])"
    result = subprocess.run(
        [sys.executable, "-c", f"import sys; {call}", *map(str, flags)],
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    if result.returncode:
        raise SystemExit(result.stderr)
    return [float(line.split()[1]) for line in result.stdout.splitlines() if line.startswith("waited")]


def main() -> None:
    with workloads.setting(__doc__) as args:
        workloads.write_shards(args.scratch / "shards", workloads.photos(args.photos, "web"), 8000)
        (args.scratch / "tiny.json").write_text(json.dumps(TINY))
        rows = []
        for name, recipe in RECIPES.items():
            before, after = (float(np.median(waits(command, args, recipe))) for command in ("open_clip", "streamdata"))
            cells = [
                f"{wait * 1e3:.1f} ms ({wait / (wait + STEP_SECONDS):.0%} of the time)" for wait in (before, after)
            ]
            rows.append([name, *cells, f"{(before + STEP_SECONDS) / (after + STEP_SECONDS):.1f}×"])
        title = f"the wait for each step of {BATCH} images and {STEP_SECONDS * 1e3:.0f} ms"
        workloads.print_table([title, "open_clip_train.main", "streamdata.open_clip", "steps a second"], rows)


if __name__ == "__main__":
    main()
