"""The work on some rows of a batch, in three stages. Each is a pure function of the `BatchSpec`.

`read` fetches the bytes. `decode` is our own code, and holds the GIL only briefly. `transform` is the user's.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from streamdata.batch.usage import Usage
from streamdata.datasets.blend import Blend
from streamdata.datasets.reading import Record, read_records
from streamdata.errors import MissingFieldError, SampleError, detached, printable
from streamdata.fields.output import Output
from streamdata.fields.outputs import COMPUTED_SOURCES, Outputs
from streamdata.formats.decoders import EncodedImage
from streamdata.formats.images import Pixels
from streamdata.formats.sources import Source
from streamdata.imaging.buckets import AspectBuckets
from streamdata.imaging.formats import Format
from streamdata.imaging.transform import view_of
from streamdata.imaging.views import View, ViewJob, render_views
from streamdata.order.hashing import Purpose, hash_words
from streamdata.schedule.schedule import BatchSpec, Bucketing
from streamdata.storage import traffic
from streamdata.workers import activity
from streamdata.workers.seeding import Seeding

Memory = dict[int, Pixels]  # For each output that the kernel writes straight into the batch: a row for each sample.

WHOLE_SAMPLES = -1  # With a hook, the one column that is left after `transform`.


@dataclass(frozen=True)
class Recipe:
    """What the user asked to be done with each sample."""

    outputs: Outputs
    sample_transform: Callable[[Any], Any] | None
    collate_fn: Callable[[list[Any]], Any] | None
    exif_orientation: bool
    normalizes_on_device: bool

    @property
    def has_hooks(self) -> bool:
        return self.sample_transform is not None or self.collate_fn is not None

    @property
    def bucketing(self) -> Bucketing | None:
        """The first output that has `AspectBuckets` decides how samples are sorted."""
        for output in self.outputs:
            size = output.image_transform and output.image_transform.size
            if not isinstance(size, AspectBuckets):
                continue
            if len(output.sources) > 1:
                raise ValueError(
                    f"AspectBuckets sorts samples by one image each, and the field {output.name!r} is a OneOf.\n"
                    "Put a field with one source and AspectBuckets before it."
                )
            return Bucketing(size, output.sources[0], bool(self.exif_orientation))
        return None

    @property
    def users_code(self) -> dict[str, Callable[[Any], Any]]:
        """By what to call it in a message."""
        code = {f"The {output.name} transform": output.python_transform for output in self.outputs}
        code |= {"sample_transform": self.sample_transform, "collate_fn": self.collate_fn}
        return {name: function for name, function in code.items() if function is not None}


@dataclass
class Part:
    """Some samples' values. A bad sample's are None."""

    keys: list[str]
    columns: dict[int, list[Any]] = field(default_factory=dict)  # By output. For patches in `Memory`, sizes.
    failures: dict[int, SampleError] = field(default_factory=dict)  # By row.
    chance_failures: set[int] = field(default_factory=set)  # Rows that might be good at another position.
    sources_seen: set[Source] = field(default_factory=set)  # Of those that a `OneOf` names.
    usage: Usage = field(default_factory=Usage)

    def fail(self, row: int, error: SampleError, *, is_by_chance: bool = False) -> None:
        if row not in self.failures:
            self.failures[row] = detached(error)
            if is_by_chance:
                self.chance_failures.add(row)

    def extend(self, other: "Part") -> None:
        first = len(self.keys)
        self.keys += other.keys
        for number, values in other.columns.items():
            self.columns.setdefault(number, []).extend(values)
        self.failures.update((first + row, error) for row, error in other.failures.items())
        self.chance_failures.update(first + row for row in other.chance_failures)
        self.sources_seen |= other.sources_seen
        self.usage.add(other.usage)


class Job:
    def __init__(self, blend: Blend, recipe: Recipe) -> None:
        self.blend = blend
        self.recipe = recipe
        self._sparse_shards = blend.sparse_shards()
        self.outputs = recipe.outputs
        self.kernel_outputs = [number for number, output in enumerate(self.outputs) if output.image_transform]
        self.python_outputs = [
            number for number, output in enumerate(self.outputs) if recipe.has_hooks or output.python_transform
        ]
        self.direct_outputs = [number for number in self.kernel_outputs if number not in self.python_outputs]
        named = dict.fromkeys(source for output in self.outputs for source in output.sources)
        self._stored_sources = tuple(source for source in named if source not in COMPUTED_SOURCES)

    def view(self, number: int, spec: BatchSpec | None) -> View:
        """What the kernel does for an output. Without a spec, the largest that it ever makes."""
        view = self._final_view(number, spec)
        if self._is_normalized_on_device(number, view):
            return replace(view, format=replace(view.format, dtype=torch.uint8))
        return view

    def formats(self, spec: BatchSpec | None) -> dict[int, Format]:
        """Of the rows in `Memory`."""
        return {number: self.view(number, spec).format for number in self.direct_outputs}

    def formats_on_device(self, spec: BatchSpec) -> dict[int, Format]:
        """What the outputs that travel as uint8 are to become."""
        views = {number: self._final_view(number, spec) for number in self.direct_outputs}
        return {number: view.format for number, view in views.items() if self._is_normalized_on_device(number, view)}

    def arrange(self, columns: list[Any]) -> Any:
        """A batch as the caller gets it."""
        return columns[0] if self.recipe.has_hooks else self.outputs.arrange(columns)

    def run(self, spec: BatchSpec, memory: Memory, seeding: Seeding) -> Part:
        """All three stages."""
        usage = Usage()
        part = self.decode(spec, self.read(spec, usage), memory)
        part.usage.add(usage)
        return self.transform(spec, part, seeding)

    def read(self, spec: BatchSpec, usage: Usage) -> list[Record]:
        with usage.timing("read"), traffic.reported_to(usage.add_download):
            records = read_records(
                self.blend.rows(spec.samples), self._stored_sources, by_range=spec.by_range, sparse=self._sparse_shards
            )
        usage["bytes_read"] += sum(record.size for record in records)
        return records

    def decode(self, spec: BatchSpec, records: Sequence[Record], memory: Memory) -> Part:
        part = Part([record.key for record in records])
        with part.usage.timing("decode"):
            for row, record in enumerate(records):
                if record.error:
                    part.fail(row, record.error)
            images: dict[tuple[Source, ...], list[Any]] = {}  # So that the views of one image share its decoding.
            for number, output in enumerate(self.outputs):
                if output.weights:
                    part.columns[number] = self._chosen_values(output, spec, records, part)
                elif output.sources in images:
                    part.columns[number] = images[output.sources]
                else:
                    part.columns[number] = self._values(output.sources[0], spec, records, part)
                    if output.holds_images:
                        images[output.sources] = part.columns[number]
            self._run_kernel(spec, part, memory)
            self._decode_untransformed_images(part)
        return part

    def transform(self, spec: BatchSpec, part: Part, seeding: Seeding) -> Part:
        """Sample by sample, so that only one is ever held at its full size."""
        if not self.python_outputs:
            return part
        keys = {}
        for number in self.python_outputs:
            keys[number] = self.outputs[number].keys(spec.seed, spec.epoch, spec.positions).tolist()
        sample_keys = hash_words(Purpose.SAMPLE, spec.seed, spec.epoch, spec.positions).tolist()
        results: dict[int, list[Any]] = {number: [None] * len(spec) for number in self._transformed_columns()}

        with part.usage.timing("transform"), seeding.session():
            for row, sample in enumerate(spec.samples.tolist()):
                if row in part.failures:
                    continue
                activity.note(sample)
                values = self._decoded_values(part, row)
                if values is None:
                    continue
                try:
                    for number in self.python_outputs:
                        values[number] = self._transformed(number, values[number], keys[number][row], seeding)
                    if self.recipe.has_hooks:
                        values = {WHOLE_SAMPLES: self._whole_sample(values, sample_keys[row], seeding)}
                except SampleError as error:
                    part.fail(row, error, is_by_chance=True)
                    continue
                except Exception as error:
                    _name_sample_in_note(error, part.keys[row])
                    raise
                for number, value in values.items():
                    results[number][row] = value
            activity.note(activity.IDLE)
        part.columns = results if self.recipe.has_hooks else part.columns | results
        return part

    def _final_view(self, number: int, spec: BatchSpec | None) -> View:
        transform = self.outputs[number].image_transform
        assert transform
        if spec is None:
            return view_of(transform, None)
        return view_of(transform, spec.epoch, spec.choice)

    def _is_normalized_on_device(self, number: int, view: View) -> bool:
        return self.recipe.normalizes_on_device and number in self.direct_outputs and view.can_normalize_on_device

    def _values(
        self, source: Source, spec: BatchSpec, records: Sequence[Record], part: Part, *, is_optional: bool = False
    ) -> list[Any]:
        if source == "key":
            return list(part.keys)
        if source == "index":
            return spec.samples.tolist()
        values: list[Any] = [None] * len(records)
        if source == "crop":  # The kernel fills it in.
            return values
        number = self._stored_sources.index(source)
        for row, record in enumerate(records):
            try:
                values[row] = record.value(number, source)
            except SampleError as error:
                if not (is_optional and isinstance(error, MissingFieldError)):
                    part.fail(row, error)
        return values

    def _chosen_values(self, output: Output, spec: BatchSpec, records: Sequence[Record], part: Part) -> list[Any]:
        alternatives = []
        for source in output.sources:
            alternatives.append(self._values(source, spec, records, part, is_optional=True))
            if any(value is not None for value in alternatives[-1]):
                part.sources_seen.add(source)
        draws = output.choice_draws(output.keys(spec.seed, spec.epoch, spec.positions))
        chosen: list[Any] = [None] * len(records)
        for row, values in enumerate(zip(*alternatives)):
            try:
                chosen[row] = output.choose(values, draws[row])
            except SampleError as error:
                part.fail(row, error)
        return chosen

    def _run_kernel(self, spec: BatchSpec, part: Part, memory: Memory) -> None:
        sharing: dict[int, list[int]] = {}  # The outputs that have the very same images.
        for number in self.kernel_outputs:
            sharing.setdefault(id(part.columns[number]), []).append(number)

        for numbers in sharing.values():
            first = self.outputs[numbers[0]]
            images = []
            for row, value in enumerate(part.columns[numbers[0]]):
                images.append(None if row in part.failures else first.as_image(value))
            jobs = [self._view_job(number, spec, memory) for number in numbers]
            failures = render_views(images, jobs, exif_orientation=self.recipe.exif_orientation)
            for row, error in failures.items():
                part.fail(row, error, is_by_chance=first.weights is not None)
            for number, job in zip(numbers, jobs):
                self._take_result(number, job, part, memory)

    def _view_job(self, number: int, spec: BatchSpec, memory: Memory) -> ViewJob:
        view = self.view(number, spec)
        out = memory[number] if number in memory else np.empty((len(spec), view.format.image_bytes), np.uint8)
        boxes = np.zeros((len(spec), 7), np.int64) if number == self.outputs.crop_view else None
        keys = self.outputs[number].keys(spec.seed, spec.epoch, spec.positions)
        sizes = np.zeros((len(spec), 2), np.int64) if view.has_patches else None
        return ViewJob(view, keys, out, boxes, sizes)

    def _take_result(self, number: int, job: ViewJob, part: Part, memory: Memory) -> None:
        if number not in memory:
            part.columns[number] = job.samples()
        elif job.outputs is None:
            del part.columns[number]
        else:
            part.columns[number] = job.outputs.tolist()
        if job.boxes is not None:
            for other, output in enumerate(self.outputs):
                if output.sources == ("crop",):
                    part.columns[other] = list(torch.from_numpy(job.boxes.copy()))

    def _decode_untransformed_images(self, part: Part) -> None:
        for number, values in part.columns.items():
            if number in self.python_outputs or not any(isinstance(value, EncodedImage) for value in values):
                continue
            decoded = []
            for row, value in enumerate(values):
                decoded.append(self._decoded(number, value, part, row))
            part.columns[number] = decoded

    def _decoded(self, number: int, value: Any, part: Part, row: int) -> Any:
        if not isinstance(value, EncodedImage):
            return value
        try:
            return value.decode(exif_orientation=self.recipe.exif_orientation)
        except SampleError as error:
            part.fail(row, error, is_by_chance=self.outputs[number].weights is not None)
            return None

    def _decoded_values(self, part: Part, row: int) -> dict[int, Any] | None:
        """One sample's inputs to the user's code, or None if an image among them is bad."""
        values: dict[int, Any] = {}
        decoded: dict[int, Any] = {}
        for number in self.python_outputs:
            value = part.columns[number][row]
            if not isinstance(value, EncodedImage):
                values[number] = value
            elif id(value) in decoded:  # A transform may draw on its image, so each view has its own.
                values[number] = decoded[id(value)].copy()
            else:
                with part.usage.timing("decode", out_of="transform"):
                    values[number] = decoded[id(value)] = self._decoded(number, value, part, row)
            if row in part.failures:
                return None
        return values

    def _transformed_columns(self) -> list[int]:
        return [WHOLE_SAMPLES] if self.recipe.has_hooks else self.python_outputs

    def _transformed(self, number: int, value: Any, key: int, seeding: Seeding) -> Any:
        output = self.outputs[number]
        transform = output.python_transform
        if transform is None:
            return value
        try:
            return seeding.call(key, output.apply, transform, value)
        except Exception as error:
            add_note(error, f"Raised by the {output.name} transform")
            raise

    def _whole_sample(self, values: dict[int, Any], key: int, seeding: Seeding) -> Any:
        sample = self.outputs.arrange(list(values.values()))
        if self.recipe.sample_transform is None:
            return sample
        try:
            sample = seeding.call(key, self.recipe.sample_transform, sample)
            if sample is None:
                raise TypeError(
                    "sample_transform returned None.\nReturn the sample, or raise SampleError to reject it."
                )
        except Exception as error:
            add_note(error, "Raised by sample_transform")
            raise
        return sample


def add_note(error: Any, note: str) -> None:
    """As `BaseException.add_note`, which Python 3.10 lacks."""
    error.__notes__ = [*getattr(error, "__notes__", ()), note]


def _name_sample_in_note(error: Any, key: str) -> None:
    error.__notes__[-1] += f", on {printable(key)}."
