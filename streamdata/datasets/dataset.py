"""The dataset that users hold, and mixing."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from streamdata.datasets.blend import Blend, Shares
from streamdata.datasets.keep_list import select_keys, warn_of_unsearched
from streamdata.datasets.source import concatenate, read_rows
from streamdata.errors import MissingFieldError, SampleError, warn
from streamdata.formats.fields import NAMED_FIELDS
from streamdata.formats.images import decode_image
from streamdata.order.hashing import Ints


class Dataset:
    """Samples that can be read in any order. `open_dataset` and `mix` make these.

    `classes` and `templates` are the class names and prompts beside the shards, or None.
    """

    def __init__(self, blend: Blend, classes: list[str] | None = None, templates: list[str] | None = None) -> None:
        self._blend, self.classes, self.templates = blend, classes, templates

    def __len__(self) -> int:
        return len(self._blend)

    def __getitem__(self, index: int) -> dict[str, Any]:
        """Every field that a sample has, by the names that `Loader` takes. The image is an RGB PIL image."""
        position = operator.index(index)
        sample = self._blend.in_dataset_order(self._positions([position]))
        [(shard, row)] = rows = self._blend.rows(sample)
        item: dict[str, Any] = {"key": shard.key(row), "index": int(sample[0])}
        for field in dict.fromkeys([*NAMED_FIELDS, *shard.fields(row)]):
            [(key, values)] = read_rows(rows, (field,), by_range=True)
            try:
                if isinstance(values, SampleError):
                    raise values
                item[field] = decode_image(values[0]) if field == "image" else values[0]
            except SampleError as error:
                if field == "image" and not isinstance(error, MissingFieldError):
                    raise SampleError(f"{key} is bad: {error}.") from None
        return item

    def __repr__(self) -> str:
        shards = sum(len(source.shards) for source in self._blend.sources)
        return f"<Dataset of {len(self):,} samples in {shards:,} shards>"

    def select(self, indices: Iterable[int]) -> "Dataset":
        """The samples at `indices`, in that order; or where a mask of booleans is true."""
        for source in self._blend.sources:
            warn_of_unsearched(source, source.unsearched)
            for shown in (shard.file.shown for shard in source.skipped.values() if not shard.is_counted):
                warn(
                    f"Nothing says how many samples {shown} held, so the indices after it have moved. "
                    f"To keep them, give its count: skip_shards={{{shown!r}: count}}."
                )
        samples = self._blend.in_dataset_order(self._positions(indices))
        return self._like(Blend([concatenate(self._blend.sources).select(samples)]))

    def select_keys(self, keys: Iterable[str]) -> "Dataset":
        """The samples that `keys` name, in dataset order: by whole key, key relative to the root, or stem.

        A mix keeps its weights or repeats.
        """
        return self._like(Blend(select_keys(self._blend.sources, keys), self._blend.shares))

    def _like(self, blend: Blend) -> "Dataset":
        return Dataset(blend, self.classes, self.templates)

    def _positions(self, indices: Iterable[int]) -> Ints:
        array, length = np.asarray(indices if hasattr(indices, "__array__") else list(indices)), len(self)
        if array.dtype == bool and array.shape == (length,):
            return np.flatnonzero(array)
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise TypeError(f"Indices are a flat sequence of integers, or a mask of {length:,} booleans.")
        if (outside := array[(array >= length) | (array < -length)]).size:
            raise IndexError(f"Index {outside[0]:,} is outside this dataset of {length:,} samples.")
        return array.astype(np.int64) % max(1, length)


def mix(
    datasets: Sequence[Dataset],
    *,
    weights: Sequence[float] | None = None,
    repeats: Sequence[float] | None = None,
    length: int | None = None,
) -> Dataset:
    """Interleaves datasets evenly, by their shares of an epoch or by how often each is seen in one.

    An epoch has `length` samples: by default the sum of the datasets' lengths, times their `repeats`.
    A dataset's samples come again only after all of them have had their turn, across epochs.
    """
    datasets = [] if isinstance(datasets, Dataset) else list(datasets)
    if not datasets or not all(isinstance(dataset, Dataset) for dataset in datasets):
        raise TypeError("mix takes a list of datasets from open_dataset.")
    shares = Shares(_as_floats(weights), _as_floats(repeats), length)
    blends = [dataset._blend for dataset in datasets]
    if any(blend.shares for blend in blends):  # A mix of mixes is one mix of all their sources.
        quotas = shares.quotas([len(blend) for blend in blends])
        inner = [quota * part / max(1, len(blend)) for blend, quota in zip(blends, quotas) for part in blend.quotas]
        shares = Shares(weights=tuple(inner), length=sum(quotas))
    return _combined(datasets, Blend([source for blend in blends for source in blend.sources], shares))


def chain(datasets: Sequence[Dataset]) -> Dataset:
    """One dataset after another. A mix has no fixed samples to lay out, so with one this mixes."""
    if len(datasets) == 1:
        return datasets[0]
    if any(dataset._blend.shares for dataset in datasets):
        return mix(datasets)
    return _combined(datasets, Blend([concatenate([dataset._blend.sources[0] for dataset in datasets])]))


def _combined(datasets: Sequence[Dataset], blend: Blend) -> Dataset:
    """Class names mean something for the whole only if the parts agree on them."""
    first = datasets[0]
    classes = first.classes if all(other.classes == first.classes for other in datasets) else None
    templates = first.templates if all(other.templates == first.templates for other in datasets) else None
    return Dataset(blend, classes, templates)


def _as_floats(numbers: Sequence[float] | None) -> tuple[float, ...] | None:
    return None if numbers is None else tuple(map(float, numbers))
