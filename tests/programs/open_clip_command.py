"""Runs `python -m streamdata.open_clip` with a tiny model, and writes down the captions that each rank is given."""

import json
import os
import runpy
import sys
from pathlib import Path

import open_clip
from torch.nn.parallel import DistributedDataParallel

from streamdata.recipes import open_clip_command

TINY = {
    "embed_dim": 8,
    "vision_cfg": {"image_size": 16, "layers": 1, "width": 64, "patch_size": 8},
    "text_cfg": {"context_length": 8, "vocab_size": 49408, "width": 8, "heads": 1, "layers": 1},
}
FLAGS = ["--model", "tiny", "--device", "cpu", "--precision", "fp32", "--workers", "1", "--warmup", "1"]


def add_tiny_model(folder):
    folder.mkdir(exist_ok=True)
    (folder / "tiny.json").write_text(json.dumps(TINY))
    open_clip.add_model_config(folder / "tiny.json")


def recording(iterate, seen):
    tokenizer = open_clip.SimpleTokenizer()

    def iterate_and_record(data):
        seen.append([])
        for batch in iterate(data):
            for tokens in batch["text"] if isinstance(batch, dict) else batch[1]:
                words = tokenizer.decode(tokens[1 : tokens.argmax()].tolist())
                seen[-1].append(words.replace(" ", ""))
            yield batch

    return iterate_and_record


def allow_ddp_on_cpus():
    """open_clip passes `device_ids`, which torch refuses for a model on the CPU."""
    wrap = DistributedDataParallel.__init__
    DistributedDataParallel.__init__ = lambda self, module, device_ids, **options: wrap(self, module, **options)


if __name__ == "__main__":
    allow_ddp_on_cpus()
    folder = Path(sys.argv[1], f"rank{os.environ.get('RANK', 0)}")
    add_tiny_model(folder)
    passes = []
    open_clip_command._Data.__iter__ = recording(open_clip_command._Data.__iter__, passes)
    sys.argv[1:] = [*FLAGS, *sys.argv[2:]]
    try:
        runpy.run_module("streamdata.open_clip", run_name="__main__")
    finally:
        (folder / "passes.json").write_text(json.dumps(passes))
