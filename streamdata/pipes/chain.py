"""The operations that follow on any of our pipes.

They are methods of a base class, not torch's registered "functional" names, since registering a name
that torchdata 0.9 also has would raise at import.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from torch import distributed as dist
from torch.utils.data import DataChunk, IterDataPipe, get_worker_info
from torch.utils.data.datapipes import iter as torch_pipes
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from streamdata.errors import SampleError, whole_number
from streamdata.loading.host import rank_and_world
from streamdata.order.hashing import Ints, Purpose, hash_words
from streamdata.pipes.request import Request, Shuffling


class Pipe(IterDataPipe[Any]):
    """A pipe that can give any of its items. By default it passes each question to the one before."""

    datapipe: Any = None

    def shuffle(self, *, buffer_size: int = 10_000, seed: int = 0) -> "Shuffler":  # type: ignore[override]
        """Shuffles all items, or for remote data the shards and then windows of `buffer_size`."""
        return Shuffler(self, buffer_size, seed)

    def sharding_filter(self) -> "ShardingFilter":  # type: ignore[override]
        """Keeps this rank's and this worker's share, and reads no other."""
        return ShardingFilter(self)

    def map(self, fn: Callable[..., Any], input_col: Any = None, output_col: Any = None) -> "Mapper":
        return Mapper(self, fn, input_col, output_col)

    def filter(self, filter_fn: Callable[..., bool], input_col: Any = None) -> "Filter":
        return Filter(self, filter_fn, input_col)

    def batch(self, batch_size: int, drop_last: bool = False, wrapper_class: Any = DataChunk) -> "Batcher":
        return Batcher(self, batch_size, drop_last, wrapper_class)

    def open_files(self, mode: str = "r", encoding: str | None = None, length: int = -1) -> "Pipe":
        from streamdata.pipes.files import FileOpener

        return FileOpener(self, mode, encoding, length)

    def load_from_tar(self, mode: str = "r:*", length: int = -1) -> "Pipe":
        """(path, stream) for each member of each tar. Compression is found from the bytes, whatever `mode`."""
        from streamdata.pipes.files import TarMembers

        return TarMembers(self, length)

    def webdataset(self) -> "Pipe":
        """A dict for each sample: `__key__`, and a stream for each extension."""
        from streamdata.pipes.samples import WebDataset

        # Switched off, for `DataLoader(shuffle=True)` to find: it discards the one that it adds itself.
        return WebDataset(self).shuffle().set_shuffle(False)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the shuffle, and with it which rank gets which sample. Call it on every rank."""
        if isinstance(self.datapipe, Pipe):
            self.datapipe.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        yield from self._items(Request(self._count()))

    def __len__(self) -> int:
        return len(self.datapipe)

    def _count(self) -> int:
        """How many positions this worker's stream has. A filter may leave some of them empty."""
        return self.datapipe._count()

    def _items(self, request: Request) -> Iterator[Any]:
        return self._process(self.datapipe._items(request))

    def _process(self, items: Iterable[Any]) -> Iterator[Any]:
        return iter(items)

    def _report_bad(self, item: Any, error: SampleError) -> None:
        if not isinstance(self.datapipe, Pipe):
            raise error
        self.datapipe._report_bad(item, error)


class Shuffler(Pipe):
    def __init__(self, datapipe: Pipe, buffer_size: int, seed: int) -> None:
        self.datapipe = datapipe
        self._shuffling = Shuffling(whole_number("seed", seed, None), 0, whole_number("buffer_size", buffer_size, 1))
        self._enabled = True
        self._rank_seed: int | None = None

    def set_shuffle(self, shuffle: bool = True) -> "Shuffler":
        self._enabled = shuffle
        return self

    def set_seed(self, seed: int) -> "Shuffler":
        """`DataLoader` calls this with a seed that may differ between ranks, so it only reorders a share."""
        self._rank_seed = seed
        return self

    def set_epoch(self, epoch: int) -> None:
        self._shuffling = self._shuffling._replace(epoch=whole_number("epoch", epoch))
        super().set_epoch(epoch)

    def _items(self, request: Request) -> Iterator[Any]:
        if self._enabled:
            request = replace(request, shuffling=request.shuffling or self._shuffling)
            if self._rank_seed is not None and not request.is_fixed:
                request = request.reordered(hash_words(Purpose.PIPE, self._rank_seed), self._shuffling.window)
        return self.datapipe._items(request)


class ShardingFilter(Pipe):
    def __init__(self, datapipe: Pipe) -> None:
        self.datapipe = datapipe
        self._explicit: tuple[int, int] | None = None
        self._automatic: tuple[int, int] | None = None

    def apply_sharding(self, num_of_instances: int, instance_id: int, sharding_group: Any = None) -> None:
        """Sets the world size and the rank. Workers always split the rank's share among themselves."""
        if sharding_group == SHARDING_PRIORITIES.DEFAULT:  # How `DataLoader` calls, counting workers too.
            world_size = max(1, num_of_instances // _worker()[1])
            self._automatic = rank_and_world(instance_id % world_size, world_size)
        elif sharding_group != SHARDING_PRIORITIES.MULTIPROCESSING:
            self._explicit = rank_and_world(instance_id, num_of_instances)

    def __len__(self) -> int:
        rank, world_size = self._rank()
        return len(range(rank, len(self.datapipe), world_size))

    def _rank(self) -> tuple[int, int]:
        has_group = dist.is_available() and dist.is_initialized()
        return self._explicit or self._automatic or (rank_and_world(None, None) if has_group else (0, 1))

    def _share(self) -> range:
        (rank, world_size), (worker, workers) = self._rank(), _worker()
        return range(rank, self.datapipe._count(), world_size)[worker::workers]

    def _count(self) -> int:
        return len(self._share())

    def _items(self, request: Request) -> Iterator[Any]:
        share = self._share()
        if later := request.shuffling:  # A shuffle further down the chain has only this share to work on.
            request = request.reordered(hash_words(Purpose.PIPE, later.seed, later.epoch, share.start), later.window)

        def position(turns: Ints) -> Ints:
            return share.start + request.position(turns) * share.step

        ranks = self._rank()[1]
        return self.datapipe._items(replace(request, position=position, shuffling=None, ranks=ranks, is_share=True))


class Mapper(Pipe, torch_pipes.Mapper[Any]):
    """torch's, except that a sample which `apply_transform` finds bad is logged and left out."""

    def _process(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            try:
                result = self._apply_fn(item)
            except SampleError as error:
                self._report_bad(item, error)
            else:
                yield result


class Filter(Pipe, torch_pipes.Filter[Any]):
    def __len__(self) -> int:
        raise TypeError("A filtered pipe has no length. Filter with Dataset.select_keys to keep one.")

    def _process(self, items: Iterable[Any]) -> Iterator[Any]:
        return filter(self._apply_filter_fn, items)


class Batcher(torch_pipes.Batcher):
    def set_epoch(self, epoch: int) -> None:
        self.datapipe.set_epoch(epoch)


def _worker() -> tuple[int, int]:
    info = get_worker_info()
    return (info.id, info.num_workers) if info else (0, 1)
