"""Samples as torchdata gave them, read by position."""

import io
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from streamdata.datasets.blend import Blend
from streamdata.datasets.reading import BoundShard, read_records
from streamdata.datasets.source import Source
from streamdata.errors import DataError, MissingFieldError, SampleError
from streamdata.formats.sources import EVERY_MEMBER, Places
from streamdata.loading import ordering
from streamdata.loading.bad_samples import BadSampleLog
from streamdata.loading.schedule import plan_epoch
from streamdata.order.cycles import Cycle
from streamdata.order.hashing import Ints
from streamdata.order.settings import Order
from streamdata.pipes.chain import Filter, Mapper, Pipe
from streamdata.pipes.files import ListedPath, TarMembers, listed
from streamdata.pipes.request import Request
from streamdata.shards.counting import count_samples
from streamdata.shards.shard import Shard
from streamdata.shards.table import SampleRule

_READ_AT_ONCE = 32
_MAX_BAD_FRACTION = 0.05


class Item(dict[str, Any]):
    """A plain dict to its users. It remembers where the registry says that its fields are."""

    places = Places()


class Samples(Pipe):
    def __init__(self, blend: Blend) -> None:
        self._blend = blend
        self._bad_samples = BadSampleLog(_MAX_BAD_FRACTION)
        self._fields_found: set[tuple[str, ...]] = set()

    def __len__(self) -> int:
        return self._count()

    def _count(self) -> int:
        return len(self._blend)

    def _items(self, request: Request) -> Iterator[Any]:
        return self._read(self._blend, request)

    def _read(self, blend: Blend, request: Request) -> Iterator[Item]:
        for samples in _samples_for(blend, request):
            for start in range(0, len(samples), _READ_AT_ONCE):
                rows = blend.rows(samples[start : start + _READ_AT_ONCE])
                for (bound, _), record in zip(rows, read_records(rows, EVERY_MEMBER, by_range=False)):
                    if not bound.shard.is_tar:
                        raise DataError(f"{bound.shard.file.shown} is not a tar shard.", "Read it with Loader.")
                    key, extensions, _ = record.entry
                    self._bad_samples.record(1, [(key, record.error)] if record.error else [])
                    if not record.error:
                        item = Item(__key__=key, **dict(zip(extensions, map(io.BytesIO, record.members))))
                        item.places = bound.places
                        yield item

    def _report_bad(self, item: Any, error: SampleError) -> None:
        if isinstance(error, MissingFieldError) and error.sources not in self._fields_found:
            for source in filter(len, self._blend.sources):
                source.require(error.sources, source.rows(np.zeros(1, np.int64))[0][0])
            self._fields_found.add(error.sources)
        self._bad_samples.record(0, [(item.get("__key__", "") if isinstance(item, dict) else "", error)])


class WebDataset(Samples):
    """The samples of the tars that the chain has listed, whichever those are for this worker."""

    def __init__(self, members: Pipe) -> None:
        steps: list[Pipe] = []
        while isinstance(members, Mapper | Filter):
            steps.insert(0, members)
            members = members.datapipe
        if not isinstance(members, TarMembers):
            raise TypeError("webdataset must follow load_from_tar, with at most map and filter between them.")
        self.datapipe, self._steps = members.datapipe, steps
        self._shards: dict[str, Shard] = {}
        super().__init__(self._blend_for(is_fixed=True))  # Indexes once, here, and not in each worker.

    def __len__(self) -> int:
        if any(isinstance(step, Filter) for step in self._steps):
            raise TypeError("With a filter on the members, the samples have no length. Filter the paths to keep one.")
        return self._count()

    def _count(self) -> int:
        return len(self._blend_for(is_fixed=True))

    def _items(self, request: Request) -> Iterator[Any]:
        items = self._read(self._blend_for(is_fixed=request.is_share), request)
        return filter(None, map(self._through_steps, items)) if self._steps else items

    def _blend_for(self, *, is_fixed: bool) -> Blend:
        paths = list(listed(self.datapipe._items(Request(self.datapipe._count(), is_fixed=is_fixed))))
        self._open([path for path in dict.fromkeys(paths) if path not in self._shards])
        return Blend([Source([BoundShard.of(self._shards[path], Places()) for path in paths])])

    def _open(self, paths: Sequence[ListedPath]) -> None:
        for _, run in groupby(sorted(paths, key=lambda path: id(path.found)), lambda path: id(path.found)):
            shards = {path: path.found.shard(path.name, SampleRule.for_image(None), path.cache) for path in run}
            for path, shard in shards.items():
                shard.file.shown = str(path)
            count_samples(path.found.folder, list(shards.values()))
            self._shards.update((str(path), shard) for path, shard in shards.items())

    def _through_steps(self, item: Item) -> Item | None:
        """Applies what was mapped or filtered between `load_from_tar` and `webdataset`."""
        key = item.pop("__key__")
        members: Any = [(key + extension, stream) for extension, stream in item.items()]
        for step in self._steps:
            members = step._process(members)
        fields = {path.removeprefix(key): value for path, value in members}
        return Item(__key__=key, **fields) if fields else None


def _samples_for(blend: Blend, request: Request) -> Iterator[Ints]:
    """Where fetching a shard is costly, each rank's positions lie in a lane of its own."""
    if not request.count:
        return iter(())
    is_costly = ordering.wants_locality(blend)
    if shuffling := request.shuffling:
        order = Order("quasi_random", lanes=request.ranks, window=shuffling.window) if is_costly else Order("random")
        plan = plan_epoch(blend, ordering.resolve_order(order, blend, shuffling.seed, 1), shuffling.epoch)
        return map(plan.samples, request.chunks())
    lanes = Cycle(len(blend), 0, request.ranks if is_costly else 1)
    return (blend.in_dataset_order(lanes.windows(positions)[0]) for positions in request.chunks())
