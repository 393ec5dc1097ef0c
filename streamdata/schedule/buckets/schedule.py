"""The schedule for `AspectBuckets`: steps of images that are alike in shape, and the bucket that each step gets.

All ranks must choose the same bucket without talking, and none should need the sizes of the whole global batch.
So a few strips of `order/sorted_steps.py`, the same on every rank, *vote* for all.
"""

import threading
from dataclasses import replace
from typing import Any

import numpy as np

from streamdata.datasets.blend import Blend
from streamdata.imaging.buckets import Aspects, aspects_of
from streamdata.order.hashing import Ints
from streamdata.order.stand_ins import Candidates, candidates_for
from streamdata.schedule.buckets.sizes import ImageSizes
from streamdata.schedule.buckets.sorted_steps import CHUNK_STEPS, SortedChunk, SortedSteps, Stretch
from streamdata.schedule.schedule import BatchSpec, Pass, Schedule, Sorting
from streamdata.shards.shard import Shard

_LARGEST_BATCH_THAT_ALL_VOTE_IN = 512
_VOTERS = 128
_CHUNKS_KEPT = 4
_REFERENCE_SAMPLES = 1024
_SHARDS_FOR_A_REFERENCE_SHARD = 16


class BucketSchedule(Schedule):
    reach = CHUNK_STEPS

    def __init__(self, blend: Blend, settings: Pass) -> None:
        super().__init__(blend, settings)
        assert settings.bucketing
        self._bucketing = settings.bucketing
        self._sizes = ImageSizes(blend, self._bucketing.source, exif_orientation=self._bucketing.exif_orientation)
        stretches = settings.sorting.stretches if settings.sorting else ()
        if not stretches or stretches[-1].global_batch != self.steps.global_batch:
            stretches = (*stretches, Stretch(self.steps.start, self.steps.global_batch))
        self.sorting = Sorting(self._bucketing.name, stretches)
        self._order = SortedSteps(self.plan, stretches, lambda samples: aspects_of(self._sizes.of(samples)))
        self._chunks = self._order.chunks
        self._sorted: dict[tuple[range, range], SortedChunk] = {}
        self._known_reference: Aspects | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, as within a copy of a loader, sorts again."""
        return BucketSchedule, (self.blend, self.settings)

    def positions(self, step: int) -> Ints:
        places = self._own_places(step)
        in_tail = places >= self._chunks.tail_start
        positions = np.empty_like(places)
        if in_tail.any():
            positions[in_tail] = self._order.tail()[places[in_tail] - self._chunks.tail_start]
        if not in_tail.all():
            chunk, row, columns = self._look_up(places[~in_tail])
            positions[~in_tail] = chunk.positions[row, chunk.find(columns)]
        return positions

    def spec(self, step: int) -> BatchSpec:
        spec = super().spec(step)
        height, width = self._bucketing.buckets.best_for(self._votes(step))
        return replace(spec, choice=spec.choice._replace(bucket=(height, width)))

    def stand_ins(self, step: int, positions: Ints) -> list[Candidates]:
        """They avoid the samples of the global batch that every layout of ranks knows: the strip's and the voters'."""
        own_places = self._own_places(step)
        place_of = dict(zip(self.positions(step).tolist(), own_places.tolist()))
        sorted_places = own_places[own_places < self._chunks.tail_start]
        candidates = []
        for position in positions.tolist():
            place = place_of[position]
            if place >= self._chunks.tail_start:
                known = self._order.tail()
            else:
                chunk, row, _ = self._look_up(sorted_places)
                strip = self._order.strips_of(np.array([(place - self._chunks.start) % self.steps.global_batch]))
                known = chunk.positions[row, chunk.find(self._order.columns_of(np.union1d(strip, self._voters)))]
            taken = set(self.plan.samples(known).tolist())
            candidates += candidates_for(self.plan, np.array([position]), taken, self.blend.is_skipped)
        return candidates

    def shards_to_plan(self, step: int) -> list[Shard]:
        places = self._own_places(step)
        places = places[places < self._chunks.tail_start]
        if not len(places) or not self._sizes.needs_downloads():
            return []
        steps, own_strips = key = self._key_of(places)
        if key in self._sorted:
            return []
        positions = self._order.unsorted(steps, self._order.columns_of(np.union1d(own_strips, self._voters)))
        return self._sizes.shards_to_read(self.plan.samples(positions.ravel()))

    def _own_places(self, step: int) -> Ints:
        rank = self.settings.rank
        return np.array(self.steps.positions(step)[self.steps.share(step, range(rank, rank + 1))], np.int64)

    def _key_of(self, places: Ints) -> tuple[range, range]:
        """The chunk and the strips of some places that follow each other within a step."""
        first, last = self._order.strips_of((places[[0, -1]] - self._chunks.start) % self.steps.global_batch).tolist()
        return self._chunks.around(int(places[0])), range(first, last + 1)

    def _look_up(self, places: Ints) -> tuple[SortedChunk, int, Ints]:
        """The sorted chunk that has those places and the voters, and the places' row and columns."""
        steps, strips = key = self._key_of(places)
        with self._lock:
            chunk = self._sorted.pop(key, None) or self._order.sort(steps, np.union1d(strips, self._voters))
            self._sorted[key] = chunk
            if len(self._sorted) > _CHUNKS_KEPT:
                del self._sorted[next(iter(self._sorted))]
        rows, columns = np.divmod(places - self._chunks.first_place(steps.start), self.steps.global_batch)
        return chunk, int(rows[0]), columns

    def _votes(self, step: int) -> Aspects:
        """The tail goes by the votes of the step before it, since a short tail borrows from that."""
        chunks = self._chunks
        if not chunks.full_steps:
            if not len(self._voters):
                return self._reference
            tail = self._order.tail()
            return aspects_of(self._sizes.of(self.plan.samples(tail[:: -(-len(tail) // _VOTERS)])))

        row_start = chunks.first_place((self.steps.positions(step).start - chunks.start) // chunks.global_batch)
        row_start = min(row_start, chunks.tail_start - chunks.global_batch)
        # Any columns of the row would do. Those that this rank has in a full step are sorted already.
        first = row_start + self.settings.rank * self.steps.batch_size
        chunk, row, _ = self._look_up(np.array([first, first + self.steps.batch_size - 1]))
        if len(self._voters):
            return chunk.measures[row, np.isin(self._order.strips_of(chunk.columns), self._voters)]
        shares = (chunk.ranks[row] + (np.arange(_VOTERS) + 0.5) / _VOTERS) / len(chunk.ranks)
        return self._reference[(shares * len(self._reference)).astype(int)]

    @property
    def _voters(self) -> Ints:
        """Strips. There are none if a node would have to fetch other lanes' shards to hear them."""
        strips = len(self._order.strip_edges) - 1
        if max(self.plan.shuffle.lanes) > 1 and self._sizes.needs_downloads():
            return np.empty(0, np.int64)
        if self.steps.global_batch <= _LARGEST_BATCH_THAT_ALL_VOTE_IN:
            return np.arange(strips)
        count = -(-_VOTERS * strips // self.steps.global_batch)
        return np.arange(count) * strips // count

    @property
    def _reference(self) -> Aspects:
        # Not a `cached_property`: before Python 3.12 that holds one lock for all instances, which a fork inherits.
        if self._known_reference is None:
            self._known_reference = self._read_reference()
        return self._known_reference

    def _read_reference(self) -> Aspects:
        """In place of voters: sorted aspects from the first few shards of each source, in the shares of the mix."""
        aspects = []
        for number, source in enumerate(self.blend.sources):
            wanted = -(-_REFERENCE_SAMPLES * self.blend.quotas[number] // len(self.blend))
            if not wanted:
                continue
            counts = source.layout().counts
            counts = counts[counts > 0]
            at_hand = counts[: max(1, len(counts) // _SHARDS_FOR_A_REFERENCE_SHARD)].sum()
            places = np.arange(wanted) % at_hand
            arrangement = source.layout().arrangement
            indices = places if arrangement is None else arrangement[places]
            aspects.append(aspects_of(self._sizes.of(self.blend.starts[number] + indices)))
        return np.sort(np.concatenate(aspects))


def schedule_for(blend: Blend, settings: Pass) -> Schedule:
    if settings.bucketing:
        return BucketSchedule(blend, settings)
    return Schedule(blend, settings)
