"""`streamdata info`."""

from argparse import Namespace
from collections import Counter
from contextlib import suppress

import numpy as np

from streamdata.cli.common import dataset_of
from streamdata.cli.report import Report, table
from streamdata.datasets.dataset import blend_of
from streamdata.datasets.reading import read_rows
from streamdata.errors import SampleError
from streamdata.formats.images import decode_image
from streamdata.imaging import kernel
from streamdata.shards import tar
from streamdata.storage import spans
from streamdata.storage.sizes import show_size

_SAMPLES_LOOKED_AT = 64


def run(args: Namespace) -> Report:
    data = dataset_of(args)
    blend = blend_of(data)
    shards = blend.shards
    counts = [shard.count for shard in shards]
    rows = blend.rows(blend.in_dataset_order(np.arange(min(len(data), _SAMPLES_LOOKED_AT))))
    fields = Counter(field for bound, row in rows for field in bound.shard.entry(row).members)
    sizes = []
    for _, values in read_rows(rows, ("image",), by_range=True):
        with suppress(SampleError):
            sizes += [] if isinstance(values, SampleError) else [decode_image(values[0]).size]
    typical = [int(side) for side in np.median(sizes, axis=0)] if sizes else None
    stored = sum(shard.size or 0 for shard in shards)

    extensions = {"kernel": kernel.is_built(), "tar walker": tar.IS_NATIVE, "batched reads": spans.IS_NATIVE}
    states = [f"{name} {'active' if is_active else 'not built'}" for name, is_active in extensions.items()]

    facts = {
        "shards": len(shards),
        "samples": len(data),
        "samples_per_shard": {"least": min(counts), "most": max(counts)},
        "bytes": stored,
        "fields": sorted(fields),
        "median_image_size": typical,
        "classes": len(data.classes) if data.classes else None,
        "image_path": kernel.describe(),
        "c_extensions": extensions,
    }
    lines = [
        ("shards", f"{len(shards):,}, of {min(counts):,} to {max(counts):,} samples"),
        ("samples", f"{len(data):,}"),
        ("size", f"{show_size(stored)}, or {show_size(stored / max(1, sum(counts)))} a sample"),
        ("fields", ", ".join(f"{name} ({count} of the first {len(rows)})" for name, count in sorted(fields.items()))),
        ("images", f"typically {typical[0]}×{typical[1]}" if typical else "none that can be decoded"),
        *([("classes", f"{len(data.classes):,}")] if data.classes else []),
        ("image path", kernel.describe()),
        ("C extensions", ", ".join(states)),
    ]
    return Report(facts, table(lines))
