"""`Loader`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict
from typing import Any, NamedTuple

import torch

from streamdata.datasets.dataset import Dataset
from streamdata.datasets.identity import Identity, differences, identify
from streamdata.datasets.lost_shards import as_when_saved, remedy_for
from streamdata.errors import StateError, warn, whole_number
from streamdata.loading import collectives, host, ordering
from streamdata.loading.bad_samples import BadSample, Ledger
from streamdata.loading.outputs import Fields, Outputs, Transform
from streamdata.loading.pipeline import Pipeline
from streamdata.loading.progress import Point, Progress
from streamdata.loading.state import State
from streamdata.order.settings import Order
from streamdata.order.steps import Steps
from streamdata.shards.ffcv_shard import FfcvShard


class _Sampler(NamedTuple):
    set_epoch: Callable[[int], None]


class Loader:
    """This rank's batches of a dataset: each sample once, the same steps on every rank, resumable.

    It is a plain iterable on purpose: trainers shard a `DataLoader` a second time.

    Args:
        batch_size: For each rank.
        image_transform: An `ImageTransform`, or any callable on a PIL image; a list gives several
            views. With None, images come as a list of PIL images.
        text_transform: Called on each caption. Tensors are stacked, and 1×L is squeezed first.
        fields: Of "image", "text", "texts", "label", "key", "index", or a member's extension such as
            ".json". A tuple yields tuples, and a mapping of output name to field yields dicts.
        shuffle: True, False for dataset order, or an `Order`.
        seed: The same on every rank.
        drop_last: By default, whether it shuffles. If set, bad samples are replaced, not left out.
        rank, world_size: By default from `torch.distributed`, else RANK and WORLD_SIZE, else 0 of 1.
        num_workers: Threads for an `ImageTransform` and processes for Python code, up to the usable
            cores. With 0, the caller does the work.
        batches_ahead: How many batches are made before they are asked for.
        device: Where tensors are delivered. Images travel as uint8, and are normalised there.
        max_bad_fraction: The share of bad samples that stops the run. With 0, the first does.
        exif_orientation: Whether to turn images as their EXIF tag says.
    """

    batch_sampler = None  # Lightning reads this from whatever has a `sampler`.

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int = 256,
        *,
        image_transform: Transform | Sequence[Transform | None] | None = None,
        text_transform: Transform | None = None,
        fields: Fields = ("image", "text", "key"),
        shuffle: bool | Order = True,
        seed: int = 0,
        drop_last: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        num_workers: int = 4,
        batches_ahead: int = 3,
        pin_memory: bool = False,
        device: torch.device | str | int | None = None,
        max_bad_fraction: float = 0.05,
        exif_orientation: bool = False,
    ) -> None:
        if not isinstance(dataset, Dataset):
            raise TypeError(f"Loader takes a dataset from open_dataset or mix, not {type(dataset).__name__}.")
        if not isinstance(shuffle, Order) and shuffle not in (True, False):
            raise TypeError(f"shuffle is True, False or an Order, such as Order('quasi_random'), not {shuffle!r}.")
        self._dataset, self._batch_size = dataset, whole_number("batch_size", batch_size, 1)
        self._rank, self._world_size = host.rank_and_world(rank, world_size)
        self._order = shuffle if isinstance(shuffle, Order) else Order() if shuffle else None
        self._drop_last = bool(shuffle if drop_last is None else drop_last)
        self._shuffle = ordering.settle(self._order, dataset._blend, whole_number("seed", seed, None), self._world_size)
        has_ffcv = any(isinstance(shard, FfcvShard) for source in dataset._blend.sources for shard in source.shards)
        self._pipeline = Pipeline(
            Outputs(fields, image_transform, text_transform, allows_any_name=has_ffcv),
            whole_number("num_workers", num_workers),
            whole_number("batches_ahead", batches_ahead),
            bool(pin_memory),
            None if device is None else torch.device(device),
            exif_orientation,
        )
        self._ledger = Ledger(max_bad_fraction)
        self._progress = Progress()
        self._identity: Identity | None = None
        self._delivery: collectives.Delivery | None = None

    @property
    def dataset(self) -> Dataset:
        return self._dataset

    @property
    def batch_size(self) -> int:
        return self._batch_size

    @property
    def num_bad(self) -> int:
        """How many bad samples this rank has met."""
        return self._ledger.count

    @property
    def bad_samples(self) -> list[BadSample]:
        """This rank's last 1,000, each with `key` and `cause`."""
        return list(self._ledger.latest)

    @property
    def sampler(self) -> _Sampler:
        """Only `set_epoch`, where Lightning and most training loops look for it."""
        return _Sampler(self._set_epoch_for_trainer)

    def __len__(self) -> int:
        """The batches in a full pass, on every rank."""
        return len(self._steps(0))

    def __iter__(self) -> Iterator[Any]:
        """A generator, so the epoch is fixed by the first `next()`: Lightning calls `iter()` early, and twice."""
        blend, length = self._dataset._blend, len(self._dataset)
        epoch, start = self._progress.begin_pass(length)
        plan, steps = ordering.plan_epoch(blend, self._shuffle, epoch), self._steps(start)
        delivery = self._delivery = collectives.Delivery(plan, steps, self._rank)
        if not len(steps):
            if length and not start:
                warn(
                    f"An epoch has no batches: {length:,} samples do not fill a global batch of {steps.global_batch:,}."
                )
            self._progress.reached, delivery.is_full = Point(epoch, length), not start
            return
        with closing(self._pipeline.run(blend, plan, steps, self._rank)) as batches:
            for step, batch in enumerate(batches):
                self._ledger.record(batch.planned, batch.failures)
                delivery.changes |= batch.changes
                if is_last := step + 1 == len(steps):
                    delivery.is_full = not start
                    batches.close()  # A trainer may stop at `len()` and never ask again.
                if delivery is self._delivery:  # An older pass that is still alive no longer counts.
                    self._progress.reached = Point(epoch, length if is_last else steps.positions(step).stop)
                yield self._pipeline.outputs.arrange(batch.columns)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next pass. Without this, epochs follow one another."""
        self._progress.set_epoch(whole_number("epoch", epoch))

    def state_dict(self) -> dict[str, Any]:
        """What has been delivered, as a few JSON values that are the same on every rank."""
        return State(self._progress.reached, self._shuffle, self._identify()).to_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next pass goes on from `state`, with its seed and order, on any layout of ranks and workers."""
        saved = State.from_dict(state)
        blend = as_when_saved(self._dataset._blend, saved.data)
        identity = self._identify() if blend is self._dataset._blend else identify(blend)
        if found := differences(saved.data, identity):
            raise StateError(
                f"The state (there) was saved from other data than this loader has (here): {'; '.join(found)}.",
                f"Open the same data, and {remedy_for(self._dataset._blend, blend)}.",
            )
        is_mid_epoch = 0 < saved.point.samples_delivered < len(blend)
        self._shuffle = ordering.resume(saved.shuffle, self._order, self._world_size, is_mid_epoch=is_mid_epoch)
        if blend is not self._dataset._blend:
            self._dataset = self._dataset._like(blend)
        self._identity, self._delivery = identity, None
        self._progress.restore(saved.point)

    def gather(self, values: Any, group: Any = None) -> Any:
        """All ranks' rows in dataset order. Every rank calls it after a full pass.

        `values` is a tensor, array or list with a row for each sample, in the order delivered.
        """
        return collectives.gather(values, self._delivery, self._rank, self._world_size, group)

    def verify_ranks(self, group: Any = None) -> None:
        """Raises on every rank unless all see the same data with the same settings. Every rank calls it."""
        settings = {
            "data": self._identify(),
            "skip_shards": [s.file.name for one in self._dataset._blend.sources for s in one.skipped.values()],
            **asdict(self._steps(0)),
            **asdict(self._shuffle),
            **self._progress.next_start(len(self._dataset))._asdict(),
        }
        collectives.verify(settings, self._rank, self._world_size, group)

    def _set_epoch_for_trainer(self, epoch: int) -> None:
        reached, is_resumed = self._progress.reached, bool(self._delivery and self._delivery.steps.start)
        if is_resumed and epoch > reached.epoch and (left := len(self._dataset) - reached.samples_delivered):
            warn(
                f"The trainer left the resumed epoch with {left:,} samples to go. Lightning counts steps by "
                "itself, so within an epoch it needs the global batch size that the checkpoint had."
            )
        self.set_epoch(epoch)

    def _steps(self, start: int) -> Steps:
        return Steps(len(self._dataset), self._batch_size, self._world_size, self._drop_last, start)

    def _identify(self) -> Identity:
        self._identity = self._identity or identify(self._dataset._blend)
        return self._identity
