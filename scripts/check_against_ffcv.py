"""Checks, both ways, that streamdata and the real FFCV agree on files in every mode.

    benchmarks/install-peers ffcv
    .venv/bin/python scripts/check_against_ffcv.py PHOTOS

With the argument `ffcv`, this same file is the half that runs in FFCV's environment.
"""

import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

FFCV_PYTHON = Path(__file__).parents[1] / ".peers/ffcv/bin/python"
MODES = {"raw": {}, "jpg": {}, "proportion": {}, "smart": {"smart_threshold": 500_000}}


def load_pairs(folder: Path) -> list[tuple[np.ndarray, int]]:
    return [
        (np.asarray(Image.open(path).convert("RGB")), number - 1)
        for number, path in enumerate(sorted(folder.glob("*/*")))
    ]


def their_half(scratch: Path) -> None:
    """Writes a file in each mode, and decodes every file under both of FFCV's ways to read."""
    from ffcv import DatasetWriter, Loader
    from ffcv.fields import IntField, RGBImageField
    from ffcv.fields.decoders import IntDecoder, SimpleRGBImageDecoder
    from ffcv.loader import OrderOption
    from ffcv.pipeline.allocation_query import AllocationQuery

    class AnySize(SimpleRGBImageDecoder):
        """FFCV's plain decoder insists on one size. This gives it room for the largest."""

        def declare_state_and_memory(self, state):
            shape = (int(self.metadata["height"].max()), int(self.metadata["width"].max()), 3)
            return replace(state, jit_mode=True, shape=shape, dtype=np.dtype("u1")), AllocationQuery(
                shape, np.dtype("u1")
            )

    pairs = load_pairs(scratch / "images")
    for mode, options in MODES.items():
        fields = {"image": RGBImageField(mode, **options), "label": IntField()}
        DatasetWriter(str(scratch / f"theirs-{mode}.beton"), fields, 1 << 25, 2).from_indexed_dataset(
            pairs, chunksize=10
        )
    for path in scratch.glob("*.beton"):
        results = []
        for os_cache, order in ((True, OrderOption.SEQUENTIAL), (False, OrderOption.QUASI_RANDOM)):
            pipelines = {"image": [AnySize()], "label": [IntDecoder()]}
            loader, decoded = Loader(str(path), 1, 1, os_cache, order, pipelines=pipelines), {}
            for images, labels in loader:
                expected, _ = pairs[labels.item() + 1]
                decoded[str(labels.item())] = images.ravel()[: expected.size].reshape(expected.shape).copy()
            results.append(decoded)
        assert all(np.array_equal(results[0][label], results[1][label]) for label in results[0]), path
        np.savez(path, **results[0])


def our_half(photos: Path, scratch: Path) -> None:
    import simplejpeg
    from torchvision.datasets import ImageFolder

    from streamdata import open_dataset, write_ffcv_dataset
    from streamdata.datasets.dataset import blend_of
    from streamdata.datasets.reading import read_records

    (scratch / "images/all").mkdir(parents=True)
    for path in sorted(photos.iterdir())[:60]:
        (scratch / "images/all" / path.name).symlink_to(path.resolve())
    Image.open(path).resize((2400, 1632)).save(scratch / "images/all/larger-than-a-page.jpg")
    pairs, folder = load_pairs(scratch / "images"), ImageFolder(scratch / "images")
    folder.samples = [(path, number - 1) for number, (path, _) in enumerate(folder.samples)]
    for mode, options in {**MODES, "keep_jpeg": {"keep_jpeg": True}}.items():
        write_mode = mode if mode in MODES else "raw"
        write_ffcv_dataset(folder, write_path=scratch / f"ours-{mode}.beton", write_mode=write_mode, **options)
    subprocess.run([FFCV_PYTHON, __file__, "ffcv", scratch], check=True)

    for path in sorted(scratch.glob("*.beton")):
        theirs, data, raw = np.load(f"{path}.npz"), open_dataset(path), 0
        records = read_records(blend_of(data).rows(np.arange(len(data))), ("image", "label"), by_range=False)
        samples = [(record.value(0, "image").stored, record.value(1, "label")) for record in records]
        assert [label for _, label in samples] == [int(label) for label in theirs] == [label for _, label in pairs]
        for (stored, label), (original, _) in zip(samples, pairs):
            if isinstance(stored, np.ndarray):
                assert np.array_equal(stored, original), path
                raw += 1
            else:  # FFCV decodes with the fast DCT, so the same bytes are decoded its way.
                stored = simplejpeg.decode_jpeg(stored, fastdct=True, fastupsample=False)
            assert np.array_equal(stored, theirs[str(label)]), path
        print(f"{path.name}: {raw} raw and {len(data) - raw} JPEG samples are identical in both")


if __name__ == "__main__":
    if sys.argv[1] == "ffcv":
        their_half(Path(sys.argv[2]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            our_half(Path(sys.argv[1]), Path(scratch))
