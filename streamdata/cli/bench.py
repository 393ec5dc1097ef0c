"""`streamdata bench`."""

import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count
from typing import Any

import numpy as np

from streamdata.cli.common import dataset_of, transform_of, workers_of
from streamdata.cli.report import Report, table
from streamdata.datasets.dataset import mix
from streamdata.datasets.source import read_rows
from streamdata.errors import DataError, SampleError
from streamdata.export.parallel import map_in_order
from streamdata.imaging import kernel
from streamdata.imaging.transform import view_of
from streamdata.imaging.views import ViewJob, render_views
from streamdata.loading import host, ordering
from streamdata.loading.loader import Loader
from streamdata.order.hashing import hash_words
from streamdata.order.settings import Order

_READERS = 3  # As many as the loader has, with its default `batches_ahead`.
_DECODED_AT_ONCE = 64


def run(args: Namespace) -> Report:
    if not len(data := dataset_of(args)):
        raise DataError("There is nothing to time: the dataset has no samples.")
    endless = mix([data], length=10**9)  # So that a small dataset is not timed by its start-up.
    blend, transform, workers = endless._blend, transform_of(args), min(workers_of(args), host.usable_cpus())
    # Another seed than the loader's, so that neither warms the page cache for the other.
    plan = ordering.plan_epoch(blend, ordering.settle(Order(), blend, seed=1, world_size=1), epoch=0)

    def read(step: int) -> list[Any]:
        samples = plan.samples(step * args.batch_size + np.arange(args.batch_size))
        records = read_rows(blend.rows(samples), ("image",), by_range=False)
        return [None if isinstance(values, SampleError) else values[0] for _, values in records]

    view, images = view_of(transform, 0), (read(0) * _DECODED_AT_ONCE)[:_DECODED_AT_ONCE]
    out = np.empty((len(images), view.format.image_bytes), np.uint8)

    def decode(_: int) -> list[Any]:
        render_views(images, [ViewJob(view, hash_words(np.arange(len(images))), out)])
        return images

    def in_threads(work: Callable[[int], list[Any]], threads: int) -> Iterator[list[Any]]:
        return map_in_order(ThreadPoolExecutor(threads), work, count(1), threads)

    loader = Loader(
        endless, args.batch_size, image_transform=transform, fields="image", world_size=1, num_workers=workers
    )
    rates = {
        "reading": _rate(in_threads(read, _READERS), args.seconds),
        "decoding": _rate(in_threads(decode, workers), args.seconds),
        "loader": _rate(iter(loader), args.seconds),
    }
    limit = min(("reading", "decoding"), key=rates.__getitem__)
    advice = {
        "reading": "Faster storage or quasi-random order would help.",
        "decoding": "More cores or smaller images would help.",
    }
    lines = [
        ("loader", f"{rates['loader']:,} images a second, with {workers} worker(s)"),
        ("reading alone", f"{rates['reading']:,}"),
        ("decoding alone", f"{rates['decoding']:,}, through {kernel.describe()}"),
    ]
    facts = {"images_per_second": rates, "limit": limit, "workers": workers, "image_path": kernel.describe()}
    return Report(facts, [*table(lines), f"The limit is {limit}. {advice[limit]}"])


def _rate(batches: Any, seconds: float) -> int:
    """From the start, since batches that were made ahead would flatter a later one."""
    start, images = time.perf_counter(), 0
    with closing(batches):
        for batch in batches:
            images += len(batch)
            if (elapsed := time.perf_counter() - start) > seconds:
                break
    return round(images / elapsed)
