"""Draws coloured shapes with captions and labels, and writes them as WebDataset shards of uneven length."""

import argparse
import io
import random
from pathlib import Path

import webdataset
from PIL import Image, ImageDraw

COLOURS = ["red", "green", "blue", "yellow", "purple", "orange"]
SHAPES = {"triangle": 3, "square": 4, "circle": 40}
PLACES = {"left": 90, "middle": 170, "right": 250}


def draw(rng: random.Random) -> tuple[bytes, str]:
    colour, shape, place = (rng.choice(list(options)) for options in (COLOURS, SHAPES, PLACES))
    image, file = Image.new("RGB", (340, 256), (rng.randrange(180, 256),) * 3), io.BytesIO()
    circle = (PLACES[place], rng.randrange(70, 186), rng.randrange(35, 55))
    ImageDraw.Draw(image).regular_polygon(circle, SHAPES[shape], rng.randrange(20), colour)
    image.save(file, "JPEG", quality=95)
    return file.getvalue(), f"a {colour} {shape} in the {place}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--samples", type=int, default=5003)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    rng = random.Random(args.seed)
    with webdataset.ShardWriter(str(args.folder / "%05d.tar"), maxcount=args.samples * 2 // 5 + 1, verbose=0) as writer:
        for number in range(args.samples):
            image, caption = draw(rng)
            writer.write(
                {"__key__": f"{number:06d}", "jpg": image, "txt": caption, "cls": COLOURS.index(caption.split()[1])}
            )
    print(f"Wrote {args.samples:,} captioned images to {args.folder}.")
