"""open_clip's own loader, on a recipe or with its NaFlex batching."""

from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

import open_clip
from open_clip_train.data import get_wds_dataset
from open_clip_train.naflex_data import create_naflex_data_config_from_args
from open_clip_train.params import parse_args

from benchmarks.contenders import SIZE, Job, recipes


def epochs(job: Job) -> Iterator[Any]:
    shards = sorted(map(str, Path(job.source).glob("*.tar")))
    flags = ["--train-data", "::".join(shards), "--train-num-samples", str(1000 * len(shards))]
    flags += ["--batch-size", str(job.batch_size), "--workers", str(job.workers)]
    length = job.options.get("patches")
    if length:
        flags += ["--use-naflex", "--naflex-seq-lens", str(length)]
    args = parse_args(flags)
    vars(args).update(rank=0, world_size=1, distributed=False)

    recipe = job.options.get("recipe", "bare")
    tokenizer = recipes.tokenizer_of(recipe) or _no_tokenizer
    if length:
        transform = open_clip.image_transform(SIZE, is_train=True, aug_cfg={"use_timm": True, "naflex": True})
        config = create_naflex_data_config_from_args(args)
    else:
        pipelines = recipes.for_pillow(recipe)
        transform, config = lambda image: [pipeline(image) for pipeline in pipelines], None
    traits = open_clip.model_traits.CLIP_TRAITS
    data = get_wds_dataset(args, transform, True, tokenizer=tokenizer, naflex_data_config=config, model_traits=traits)
    for epoch in count():
        data.set_epoch(epoch)
        yield (batch["image"]["patches" if length else 0] for batch in data.dataloader)


def _no_tokenizer(text: str) -> list[int]:
    """The loader always calls one, and takes the first of its results."""
    return [0]
