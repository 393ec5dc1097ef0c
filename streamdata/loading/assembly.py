"""Making one step's batch: plan, load, mend or drop the bad rows, collate."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from streamdata.datasets.absence import require_field
from streamdata.datasets.blend import Blend
from streamdata.errors import DataError, MissingFieldError, SampleError
from streamdata.loading.collate import collate, emptied
from streamdata.loading.device import Transfer
from streamdata.loading.job import BLANK, Job, Part
from streamdata.loading.memory import BatchMemory
from streamdata.loading.workers import Memory, Workers
from streamdata.order.hashing import Ints
from streamdata.order.plan import Plan
from streamdata.order.steps import Steps

_MOST_SUBSTITUTES = 1000


@dataclass
class Batch:
    planned: int
    columns: list[Any] = field(default_factory=list)
    event: Any = None
    failures: list[tuple[str, SampleError]] = field(default_factory=list)
    changes: dict[int, int | None] = field(default_factory=dict)  # By position: the stand-in, or None.


@dataclass
class Assembler:
    blend: Blend
    plan: Plan
    steps: Steps
    rank: int
    job: Job
    workers: Workers
    memory: dict[int, BatchMemory]
    transfer: Transfer
    _fields_found: set[tuple[int, str]] = field(default_factory=set)

    def assemble(self, step: int) -> Batch:
        with self.transfer.in_this_thread():
            positions = self.plan.positions(self.steps, step, range(self.rank, self.rank + 1))
            samples = self.plan.samples(positions)
            blocks = {at: memory.take(len(samples)) for at, memory in self.memory.items()}
            memory = {at: block.numpy() for at, block in blocks.items()}
            part = self._load(positions, samples, memory)

            batch, bad, count = Batch(len(samples)), sorted(part.failures), len(samples)
            batch.failures = [(part.keys[row], part.failures[row]) for row in bad]
            self._require_fields(part, samples)
            if bad and self.steps.drop_last:
                batch.changes.update(self._replace(step, positions, part, memory))
            elif bad:
                batch.changes = dict.fromkeys(positions[bad].tolist())
                count = _leave_out(part, memory)

            columns = [
                self.job.formats[at].as_images(blocks[at][:count]) if at in blocks else collate(column, values)
                for at, (column, values) in enumerate(zip(self.job.columns, part.columns))
            ]
            if not count:
                self._shape_empty(columns)
            batch.columns, batch.event = self.transfer.send(columns, self.job.final_formats)
            return batch

    def _load(self, positions: Ints, samples: Ints, memory: Memory) -> Part:
        whole = Part([], [[] for _ in self.job.columns], {})
        for part in self.workers.load(positions, samples, memory):
            whole.failures.update((len(whole.keys) + row, error) for row, error in part.failures.items())
            whole.keys += part.keys
            for column, values in zip(whole.columns, part.columns):
                column += values
        return whole

    def _load_aside(self, positions: Ints, samples: Ints) -> tuple[Part, Memory]:
        memory = {at: np.empty((len(samples), f.image_bytes), np.uint8) for at, f in self.job.formats.items()}
        return self._load(positions, samples, memory), memory

    def _replace(self, step: int, positions: Ints, part: Part, memory: Memory) -> dict[int, int]:
        """The choice depends only on the position and the global batch, so not on the layout of ranks."""
        span = self.steps.positions(step)
        taken = set(self.plan.samples(np.arange(span.start, span.stop)).tolist())
        waiting = {
            row: self.plan.substitutes(int(positions[row]), taken, self.blend.without_skipped) for row in part.failures
        }
        chosen = {}
        for _ in range(_MOST_SUBSTITUTES):
            rows, samples = list(waiting), [next(candidates, None) for candidates in waiting.values()]
            if None in samples:
                break
            found, pixels = self._load_aside(positions[rows], np.array(samples))
            for at, (row, sample) in enumerate(zip(rows, samples)):
                if at not in found.failures and sample is not None:
                    for column, values in zip(part.columns, found.columns):
                        column[row : row + 1] = values[at : at + 1]
                    for number, block in memory.items():
                        block[row] = pixels[number][at]
                    chosen[int(positions[row])] = sample
                    del waiting[row]
            if not waiting:
                return chosen
        row = min(waiting)
        raise DataError(
            f"{part.keys[row]} is bad ({part.failures[row]}), and so is every sample tried in its place.",
            "Run `streamdata check` on the data.",
        )

    def _require_fields(self, part: Part, samples: Ints) -> None:
        for row, error in part.failures.items():
            if isinstance(error, MissingFieldError):
                source = int(self.blend.source_of(samples[row]))
                if (source, error.field) not in self._fields_found:
                    [(shard, _)] = self.blend.rows(samples[[row]])
                    require_field(self.blend.sources[source], error.field, shard)
                    self._fields_found.add((source, error.field))

    def _shape_empty(self, columns: list[Any]) -> None:
        transformed = [at for at, c in enumerate(self.job.columns) if c.transform is not None and not c.is_direct]
        if transformed:
            blank, _ = self._load_aside(np.array([0]), np.array([BLANK]))
            for at in transformed:
                columns[at] = emptied(collate(self.job.columns[at], blank.columns[at]))


def _leave_out(part: Part, memory: Memory) -> int:
    kept = [row for row in range(len(part.keys)) if row not in part.failures]
    part.columns = [[values[row] for row in kept] if values else values for values in part.columns]
    for block in memory.values():
        for to, row in enumerate(kept):
            if to != row:
                block[to] = block[row]
    return len(kept)
