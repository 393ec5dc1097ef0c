"""The work on one part of a batch: read, decode, transform. A pure function of the positions."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from streamdata.datasets.blend import Blend
from streamdata.datasets.source import Record, read_rows
from streamdata.errors import SampleError
from streamdata.formats.images import Pixels, decode_image
from streamdata.imaging.transform import view_of
from streamdata.imaging.views import View, ViewJob, render_views
from streamdata.loading.collate import squeezed, stack
from streamdata.loading.outputs import Column, Outputs
from streamdata.loading.seeding import generators_restored, seed_generators
from streamdata.order.hashing import Ints, Purpose, Words, hash_words

BLANK = -1  # A made-up sample, from which an empty batch learns the shapes of users' transforms.


@dataclass
class Part:
    """Some samples' values, as a list for each column; an empty one where the kernel wrote directly."""

    keys: list[str]
    columns: list[list[Any]]
    failures: dict[int, SampleError]


class Job:
    """All that a worker needs for a pass. It is pickled for a spawned one."""

    def __init__(
        self,
        blend: Blend,
        outputs: Outputs,
        seed: int,
        epoch: int,
        *,
        by_range: bool,
        exif_orientation: bool,
        as_levels: bool,
    ) -> None:
        self._blend, self._seed, self._epoch = blend, seed, epoch
        self.columns, self._fields = outputs.columns, outputs.stored_fields
        self._by_range, self._exif_orientation = by_range, exif_orientation
        self.runs_python = any(column.runs_python for column in self.columns)
        self.views: dict[int, View] = {
            at: view_of(transform, epoch)
            for at, column in enumerate(self.columns)
            if (transform := column.kernel_transform)
        }
        # By column: what the caller gets, and what the kernel writes. They differ if a device normalises.
        self.final_formats = {at: view.format for at, view in self.views.items() if self.columns[at].is_direct}
        for at, format in self.final_formats.items() if as_levels else ():
            self.views[at] = replace(self.views[at], format=replace(format, dtype=torch.uint8))
        self.formats = {at: self.views[at].format for at in self.final_formats}

    def read(self, samples: Ints) -> list[Record]:
        if len(samples) and samples[0] == BLANK:
            blank = {"image": np.zeros((256, 256, 3), np.uint8), "text": "", "texts": [], "label": 0}
            return [("", [blank.get(field) for field in self._fields])]
        return read_rows(self._blend.rows(samples), self._fields, by_range=self._by_range)

    def make(self, records: Sequence[Record], positions: Ints, samples: Ints, memory: dict[int, Pixels]) -> Part:
        """`memory` has, for each direct column, a row of bytes for each sample."""
        part = Part(
            keys=[key for key, _ in records],
            columns=[[] for _ in self.columns],
            failures={row: values for row, (_, values) in enumerate(records) if isinstance(values, SampleError)},
        )
        missing = [None] * len(self._fields)
        rows = [missing if isinstance(values, SampleError) else values for _, values in records]
        inputs: dict[str, Sequence[Any]] = dict(zip(self._fields, zip(*rows)))
        inputs |= {"key": part.keys, "index": samples.tolist()}
        images = self._images(inputs["image"], positions, memory, part) if "image" in inputs else {}
        with generators_restored() if self.runs_python else nullcontext():
            for at, column in enumerate(self.columns):
                if at not in memory:
                    values = images[at] if column.field == "image" else inputs[column.field]
                    part.columns[at] = self._transformed(column, values, positions, part)
        return part

    def _images(self, stored: Sequence[Any], positions: Ints, memory: dict[int, Pixels], part: Part) -> dict[int, Any]:
        """Runs the kernel, and returns the inputs of the image columns that have more to do."""
        inputs: dict[int, Any] = {}
        if pillow_columns := [at for at, c in enumerate(self.columns) if c.field == "image" and at not in self.views]:
            decoded = [None if image is None else self._decode(image, row, part) for row, image in enumerate(stored)]
            for at in pillow_columns:  # A transform may draw on its image, so each view has its own.
                inputs[at] = decoded if at == pillow_columns[0] else [image and image.copy() for image in decoded]
            stored = [image and np.asarray(image) for image in decoded] if self.views else ()
        jobs = []
        for at, view in self.views.items():
            out = memory.get(at)
            if out is None:
                out = np.empty((len(stored), view.format.image_bytes), np.uint8)
                inputs[at] = view.format.as_images(torch.from_numpy(out))
            jobs.append(ViewJob(view, self._keys(self.columns[at], positions), out))
        if jobs:
            part.failures |= render_views(stored, jobs, exif_orientation=self._exif_orientation)
        return inputs

    def _decode(self, image: Any, row: int, part: Part) -> Any:
        try:
            return decode_image(image, exif_orientation=self._exif_orientation)
        except SampleError as error:
            part.failures[row] = error.with_traceback(None)
            return None

    def _transformed(self, column: Column, values: Sequence[Any], positions: Ints, part: Part) -> list[Any]:
        transform = column.transform
        if tuned := column.kernel_transform:
            # Copies, since a result that is a view would carry all the part's images out of a worker.
            transform, values = tuned.then, [image.clone() for image in values]
        if transform is None:
            return list(values)
        results: list[Any] = [None] * len(values)
        for row, key in enumerate(self._keys(column, positions).tolist()):
            if row in part.failures:
                continue
            seed_generators(key)
            try:
                if column.field == "texts":
                    each = [squeezed(transform(text)) for text in values[row]]
                    results[row] = stack(each) if each else each
                else:
                    result = transform(values[row])
                    results[row] = squeezed(result) if column.field == "text" else result
            except Exception as error:
                note = f"Raised by the {column.field} transform, on {part.keys[row] or 'a blank sample'}."
                error.__notes__ = [*getattr(error, "__notes__", ()), note]  # type: ignore[attr-defined, unused-ignore]
                raise
        return results

    def _keys(self, column: Column, positions: Ints) -> Words:
        purpose = Purpose.IMAGE if column.field == "image" else Purpose.TEXT
        return hash_words(purpose, self._seed, self._epoch, column.view, positions)
