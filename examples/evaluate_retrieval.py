"""Image-to-text recall and zero-shot accuracy of a checkpoint from train_clip.py: the same on any number of ranks.

torchrun --nproc-per-node=3 examples/evaluate_retrieval.py SHARDS CHECKPOINT
"""

import argparse

import torch
import torch.distributed as dist
from make_shapes import COLOURS, PLACES, SHAPES
from tiny_clip import IMAGE_SIZE, TinyClip, tokenize
from torch.nn import functional as F

from streamdata import Loader, build_preprocess, open_dataset


def zero_shot_accuracy(model: TinyClip, image_features: torch.Tensor, labels: torch.Tensor) -> float:
    """The classes are the colours. Each is the mean of its prompts, as in CLIP."""
    classes = []
    for colour in COLOURS:
        prompts = [tokenize(f"a {colour} {shape} in the {place}") for shape in SHAPES for place in PLACES]
        classes.append(F.normalize(model.text(torch.stack(prompts))).mean(0))
    guesses = (image_features @ F.normalize(torch.stack(classes)).T).argmax(1)
    return (guesses == labels).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards")
    parser.add_argument("checkpoint")
    args = parser.parse_args()

    dist.init_process_group("gloo")
    model = TinyClip().eval()
    model.load_state_dict(torch.load(args.checkpoint, weights_only=True)["model"])
    loader = Loader(
        open_dataset(args.shards),
        batch_size=32,
        image_transform=build_preprocess(IMAGE_SIZE),
        text_transform=tokenize,
        fields=("image", "text", "label"),
        shuffle=False,
        num_workers=2,
    )
    with torch.no_grad():
        own = [(*model(images, tokens), tokens, labels) for images, tokens, labels in loader]
    image_features, text_features, tokens, labels = (loader.gather(torch.cat(column)) for column in zip(*own))

    if dist.get_rank() == 0:
        # Images that share a caption share its one candidate, so that no tie decides a rank.
        captions, right = tokens.unique(dim=0, return_inverse=True)
        first_with = torch.zeros(len(captions), dtype=torch.int64).scatter_reduce(
            0, right, torch.arange(len(right)), "amin", include_self=False
        )
        scores = image_features @ text_features[first_with].T
        ranks = (scores > scores.gather(1, right[:, None])).sum(1)
        recalls = ", ".join(f"R@{k} {(ranks < k).float().mean():.4f}" for k in (1, 5))
        print(f"{len(ranks):,} images, {len(captions):,} captions: {recalls}")
        print(f"Zero-shot accuracy on {len(COLOURS)} colours: {zero_shot_accuracy(model, image_features, labels):.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
