"""`Loader`: joins a dataset, a schedule, fields and an executor, and keeps the position."""

import math
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from streamdata.batch.assembly import Batch
from streamdata.batch.bad_samples import BadSample, BadSampleLog
from streamdata.batch.stages import Job, Recipe
from streamdata.cluster import host
from streamdata.datasets.dataset import Dataset, as_dataset, blend_of, with_blend
from streamdata.datasets.identity import Identity, identify
from streamdata.errors import DataError, suggest, warn, whole_number
from streamdata.fields.field import Transform
from streamdata.fields.outputs import Fields, ImageTransforms, Outputs
from streamdata.formats.sources import Source, name_of
from streamdata.imaging import kernel
from streamdata.imaging.suggestion import suggest_conversion
from streamdata.loading import collectives
from streamdata.loading.stats import Stats
from streamdata.order.settings import Order
from streamdata.order.steps import Steps
from streamdata.prefetch.prefetcher import Executor, ExecutorSettings
from streamdata.schedule.buckets.schedule import schedule_for
from streamdata.schedule.ordering import resolve_order, resume_order
from streamdata.schedule.schedule import Delivery, Pass, Point, Schedule
from streamdata.state.cursor import Progress
from streamdata.state.resuming import check_sorting, fit_state
from streamdata.state.state import Bookmark, State

_WORKER_TYPES = ("auto", "thread", "process")
_FALSE_STARTS_TO_WARN_OF = 2  # One look at a batch before training is no mistake.
_SAMPLES_TO_MISS_A_SOURCE = 10_000


class _Sampler(NamedTuple):
    set_epoch: Callable[[int], None]
    loader: "Loader"


class Loader:
    """This rank's batches of a dataset: each sample once, the same steps on every rank, resumable.

    It is a plain iterable on purpose: trainers shard a `DataLoader` a second time.

    Example:
        >>> loader = Loader(open_dataset("cc3m", root="data"), 32, image_transform=ImageTransform(224))
        >>> for images, texts, keys in loader:
        ...     pass

    Args:
        dataset: From `open_dataset` or `mix`; also within torch's `Subset`, as from `random_split`.
        batch_size: For each rank.
        image_transform: For "image": an `ImageTransform`, or any callable on a PIL image. A list gives
            several views. With None, images come as a list of PIL images.
        text_transform: For "text" and "texts". Tensors are stacked, and 1×L is squeezed first.
        fields: `Field`s, or the names of sources. A tuple yields tuples, a mapping yields dicts, and
            one by itself yields that field alone.
        sample_transform: Called on each sample, which is shaped like `fields`, after the fields' transforms.
        collate_fn: Makes a batch from a list of samples, in place of stacking.
        shuffle: True, False for dataset order, or an `Order`.
        seed: The same on every rank.
        drop_last: By default, whether it shuffles. If set, bad samples are replaced, not left out.
        rank: By default from `torch.distributed`, else from the launcher's environment, else 0.
        world_size: Likewise, else 1.
        num_workers: At most the usable cores. With 0, the caller does the work.
        worker_type: "thread", "process", or "auto": threads for the kernel, and processes for Python code.
        persistent_workers: Whether workers outlive a pass, and begin the next one early, until `close()`.
        batches_ahead: How many batches are made before they are asked for.
        timeout: How many seconds to wait for one batch. By default, for ever.
        pin_memory: Whether tensors come in pinned memory, if there is a GPU.
        device: Where tensors are delivered. Images travel as uint8, and are normalised there.
        max_bad_fraction: The share of bad samples that stops the run. With 0, the first does.
        exif_orientation: Whether to turn images as their EXIF tag says.

    Raises:
        ValueError: For an argument out of range, an unknown field, or a transform that no field would get.
        DataError: While iterating, for a damaged shard, too many bad samples, or a timeout.
    """

    def __init__(
        self,
        dataset: "Dataset | torch.utils.data.Subset[Any]",
        batch_size: int = 256,
        *,
        image_transform: ImageTransforms = None,
        text_transform: Transform | None = None,
        fields: Fields = ("image", "text", "key"),
        sample_transform: Transform | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        shuffle: bool | Order = True,
        seed: int = 0,
        drop_last: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        num_workers: int = 4,
        worker_type: str = "auto",
        persistent_workers: bool = False,
        batches_ahead: int = 3,
        timeout: float | None = None,
        pin_memory: bool = False,
        device: torch.device | str | int | None = None,
        max_bad_fraction: float = 0.05,
        exif_orientation: bool = False,
    ) -> None:
        self._dataset = as_dataset(dataset, "Loader")
        blend = blend_of(self._dataset)
        self._batch_size = whole_number("batch_size", batch_size, 1)
        self._drop_last = bool(shuffle if drop_last is None else drop_last)
        self._asked_rank = rank
        self._asked_world_size = world_size
        self._rank, self._world_size = host.rank_and_world(rank, world_size)
        self._has_seen_group = _has_process_group()
        self._order = _as_order(shuffle)
        self._shuffle = resolve_order(self._order, blend, whole_number("seed", seed, None), self._world_size)

        recipe = Recipe(
            outputs=Outputs(fields, image_transform, text_transform, blend.bare_names, blend.typed_members()),
            sample_transform=_checked_hook("sample_transform", sample_transform),
            collate_fn=_checked_hook("collate_fn", collate_fn),
            exif_orientation=exif_orientation,
            normalizes_on_device=device is not None,
        )
        self._bucketing = recipe.bucketing
        for output in recipe.outputs:
            suggest_conversion(output.transform)
        settings = ExecutorSettings(
            batch_size=self._batch_size,
            num_workers=whole_number("num_workers", num_workers),
            worker_type=_checked_worker_type(worker_type),
            persistent_workers=bool(persistent_workers),
            batches_ahead=whole_number("batches_ahead", batches_ahead),
            timeout=_checked_timeout(timeout, num_workers),
            pin_memory=bool(pin_memory),
            device=None if device is None else torch.device(device),
        )
        self._stats = Stats(has_workers=num_workers > 0)
        self._executor = Executor(Job(blend, recipe), settings, self._stats.add_download)
        self._bad_samples = BadSampleLog(max_bad_fraction)
        self._progress = Progress()
        self._identity: Identity | None = None
        self._retired: tuple[Bookmark, ...] = ()
        self._delivery: Delivery | None = None
        self._is_delivering = False
        self._has_warned_of_false_starts = False
        self._unseen_sources = {source for output in recipe.outputs if output.weights for source in output.sources}

    @property
    def dataset(self) -> Dataset:
        return self._dataset

    @property
    def batch_size(self) -> int:
        return self._batch_size

    @property
    def epoch(self) -> int:
        """Within a loop, the epoch of the batch in hand. Outside one, the epoch that comes next."""
        if self._is_delivering:
            return self._progress.reached.epoch
        return self._progress.next_start(len(self._dataset)).epoch

    @property
    def num_bad(self) -> int:
        """How many bad samples this rank has met."""
        return self._bad_samples.count

    @property
    def bad_samples(self) -> list[BadSample]:
        """This rank's last 1,000, each with `key` and `cause`."""
        return list(self._bad_samples.latest)

    @property
    def sampler(self) -> _Sampler:
        """Only `set_epoch`, where Lightning and most training loops look for it."""
        return _Sampler(self._set_epoch_for_trainer, self)

    @property
    def batch_sampler(self) -> None:
        """None. Lightning reads this from whatever has a `sampler`."""

    if not TYPE_CHECKING:  # Or a type checker would accept any attribute.

        def __getattr__(self, name: str) -> Any:
            # Accelerate's skip_first_batches has no hook, and would fail with no word of why. It reads this
            # attribute to build a DataLoader like the one that it was given.
            if name == "multiprocessing_context":
                raise TypeError(
                    "A Loader cannot be rebuilt as a DataLoader, as by skip_first_batches, and needs no skipping.\n"
                    "Call accelerator.register_for_checkpointing(loader) before save_state and load_state, or "
                    "loader.load_state_dict(state). The next pass then goes on where it was, and reads nothing again."
                )
            return object.__getattribute__(self, name)

    def __len__(self) -> int:
        """The batches in a full pass, on every rank."""
        return len(self._steps(start=0))

    def __iter__(self) -> Iterator[Any]:
        """A generator, so the epoch is fixed by the first `next()`: Lightning calls `iter()` early, and twice."""
        schedule = self._begin_pass()
        if len(schedule):
            self._warn_of_false_starts()
            yield from self._batches(schedule, is_stream=False)
        elif len(self._dataset) and not schedule.steps.start:
            warn(self._no_batches())

    def stream(self) -> Iterator[Any]:
        """Batches without end, across epochs, with no pause between them.

        The state follows it. A new stream goes on where the last was left, and one that is running
        follows `load_state_dict` and `set_epoch`. Raises `DataError` if an epoch has no batches.
        """
        while True:
            if not len(self):
                raise DataError(self._no_batches(), "Lower batch_size, or pass drop_last=False.")
            schedule = self._begin_pass()
            if len(schedule):
                yield from self._batches(schedule, is_stream=True)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next pass. Without this, epochs follow one another."""
        self._progress.set_epoch(whole_number("epoch", epoch), len(self._dataset))

    def state_dict(self) -> dict[str, Any]:
        """What has been delivered, as a few JSON values that are the same on every rank."""
        self._follow_process_group()
        return State(self._progress.reached, self._shuffle, self._identify(), self._retired).to_dict()

    def load_state_dict(self, state: Mapping[str, Any], *, allow_new_mix: bool = False) -> None:
        """The next pass goes on from `state`, with its seed and order, on any layout of ranks and workers.

        With `allow_new_mix`, the mix may have other shares, and more or fewer datasets. Each goes on from
        where it was. Raises `DataError` if the state is from other data, or from another kind of order.
        """
        self._follow_process_group()
        blend = blend_of(self._dataset)
        fitted, restored = fit_state(State.from_dict(state), blend, self._order, allow_new_mix=allow_new_mix)
        check_sorting(fitted.point, self._bucketing)
        is_mid_epoch = 0 < fitted.point.samples_delivered < len(restored)
        self._shuffle = resume_order(fitted.shuffle, self._order, self._world_size, is_mid_epoch=is_mid_epoch)
        if restored is not blend:
            self._dataset = with_blend(self._dataset, restored)
            self._executor = self._executor.with_blend(restored)
        self._identity = fitted.data
        self._retired = fitted.retired
        self._delivery = None
        self._is_delivering = False
        self._progress.restore(fitted.point)

    def stats(self) -> dict[str, float]:
        """This rank's totals so far, as plain numbers for a logger.

        They are `batches`, `samples`, `bad`, `bytes_read` and `bytes_downloaded`; `wait_seconds`, for which
        the caller waited; and the workers' seconds in each stage: `download_seconds`, `read_seconds`,
        `decode_seconds`, `transform_seconds`, `collate_seconds` and `device_seconds`.
        """
        return self._stats.to_dict()

    def close(self) -> None:
        """Ends all workers, and any pass in progress. The position stays, and a later pass starts new workers."""
        self._executor.close()

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def gather(self, values: Any, group: Any = None) -> Any:
        """All ranks' rows in dataset order. Every rank calls it after a full pass.

        `values` is a tensor, array or list with a row for each sample, in the order delivered. Raises
        `ValueError` on every rank if one has passed another number of rows.
        """
        return collectives.gather(values, self._delivery, self._rank, self._world_size, group)

    def verify_ranks(self, group: Any = None) -> None:
        """Raises `DataError` on every rank unless all see the same data with the same settings. All call it."""
        steps = self._steps(start=0)
        settings = {
            "data": self._identify(),
            "skip_shards": [shard.file.name for shard in blend_of(self._dataset).shards if shard.is_skipped],
            **asdict(steps),
            **asdict(self._shuffle),
            "buckets": repr(self._bucketing),
            **self._progress.next_start(len(self._dataset))._asdict(),
        }
        collectives.verify(settings, self._rank, self._world_size, group)

    def __repr__(self) -> str:
        steps = self._steps(start=0)
        job = self._executor.job
        order = f"{self._shuffle.kind} order"
        if self._shuffle.kind == "quasi_random":
            order += f" (lanes {max(self._shuffle.lanes):,}, window {max(self._shuffle.windows):,})"
        parts = [
            f"{len(steps):,} steps of {self._batch_size:,} on rank {self._rank} of {self._world_size}",
            order,
            f"{self._executor.describe()}",
            f"kernel: {kernel.describe() if job.kernel_outputs else 'not used'}",
        ]
        return f"<Loader of {len(self._dataset):,} samples: {'; '.join(parts)}>"

    def _begin_pass(self) -> Schedule:
        self._follow_process_group()
        length = len(self._dataset)
        epoch, start, sorting = self._progress.begin_pass(length)
        settings = Pass(self._shuffle, epoch, self._steps(start), self._rank, self._bucketing, sorting)
        schedule = schedule_for(blend_of(self._dataset), settings)
        self._delivery = Delivery(schedule)
        if not len(schedule):
            self._delivery.is_full = not start
            self._progress.advance(Point(epoch, length), length, is_stream=False)
        return schedule

    def _batches(self, first: Schedule, *, is_stream: bool) -> Generator[Any, None, None]:
        """Until the epoch ends; or for a stream, until the user moves the position."""
        asked_at = time.perf_counter()
        executor = self._executor
        delivery = self._delivery
        assert delivery
        jumps = self._progress.jumps
        is_first = True
        is_over = False
        with ExitStack() as stack:
            stack.callback(setattr, self, "_is_delivering", False)
            abandoning = stack.enter_context(ExitStack())
            run = abandoning.enter_context(closing(executor.start(first, is_endless=is_stream)))
            while not is_over:
                schedule, step, batch = run.next_batch()
                if is_stream and schedule.settings != delivery.schedule.settings:
                    delivery = Delivery(schedule)
                if is_stream:
                    self._delivery = delivery
                self._record(batch, delivery, step, is_stream=is_stream)
                if step + 1 == len(schedule) and not is_stream:
                    is_over = True
                    abandoning.pop_all()
                    executor.finish(run)  # Now, since a trainer may stop at `len()` and never ask again.

                batch.usage["wait_seconds"] = time.perf_counter() - asked_at
                self._stats.add_batch(batch.usage, is_first=is_first)
                yield executor.job.arrange(batch.columns)
                del batch  # Or its memory could not be used again for the next.
                asked_at = time.perf_counter()
                is_first = False
                is_over = is_over or (is_stream and jumps != self._progress.jumps)

    def _record(self, batch: Batch, delivery: Delivery, step: int, *, is_stream: bool) -> None:
        schedule = delivery.schedule
        is_last = step + 1 == len(schedule)
        self._bad_samples.record(len(batch.spec), batch.failures, self._world_size)
        self._warn_of_unseen_sources(batch.sources_seen, is_after_full_pass=is_last and not schedule.steps.start)
        delivery.changes |= batch.changes
        delivery.is_full = is_last and not schedule.steps.start
        if delivery is self._delivery:  # An older pass that is still alive no longer counts.
            self._is_delivering = True
            self._progress.advance(schedule.point_after(step), schedule.steps.length, is_stream=is_stream)

    def _warn_of_unseen_sources(self, seen: set[Source], *, is_after_full_pass: bool) -> None:
        """`OneOf` passes over what a sample lacks, so a mistyped source would go unnoticed."""
        self._unseen_sources -= seen
        if not self._unseen_sources:
            return
        has_seen_all = is_after_full_pass and self._world_size == 1
        if has_seen_all or self.stats()["samples"] >= _SAMPLES_TO_MISS_A_SOURCE:
            names = " or ".join(sorted(repr(name_of(source)) for source in self._unseen_sources))
            self._unseen_sources = set()
            warn(f"No sample so far has had {names}, so OneOf has never drawn that. Check the name.")

    def _warn_of_false_starts(self) -> None:
        is_repeating = self._progress.false_starts >= _FALSE_STARTS_TO_WARN_OF and self._order is not None
        if is_repeating and not self._has_warned_of_false_starts:
            self._has_warned_of_false_starts = True
            warn(
                "A pass that is left early starts again where it began, so these are the same samples again. "
                "To go on from batch to batch, take them from loader.stream()."
            )

    def _set_epoch_for_trainer(self, epoch: int) -> None:
        reached = self._progress.reached
        was_resumed = self._delivery is not None and self._delivery.schedule.steps.start > 0
        left = len(self._dataset) - reached.samples_delivered
        if was_resumed and epoch > reached.epoch and left:
            warn(
                f"The trainer left the resumed epoch with {left:,} samples to go. If it counts the epoch's steps by "
                "itself, resume it with the global batch size that the checkpoint had."
            )
        self.set_epoch(epoch)

    def _follow_process_group(self) -> None:
        """A loader that was built before `init_process_group` could only guess its rank."""
        if self._has_seen_group or not _has_process_group():
            return
        self._has_seen_group = True
        rank, world_size = host.rank_and_world(self._asked_rank, self._asked_world_size)
        if (rank, world_size) == (self._rank, self._world_size):
            return
        before = f"rank {self._rank} of {self._world_size}"
        self._rank = rank
        self._world_size = world_size
        if self._shuffle.kind == "partition":
            is_mid_epoch = self._progress.next_start(len(self._dataset)).samples_delivered > 0
            self._shuffle = resume_order(self._shuffle, self._order, world_size, is_mid_epoch=is_mid_epoch)
        warn(
            f"The loader was built before the process group, as {before}. It is now rank {rank} of {world_size}, "
            "so a length that was taken from it earlier is wrong. Build it after init_process_group."
        )

    def _steps(self, start: int) -> Steps:
        self._follow_process_group()
        return Steps(len(self._dataset), self._batch_size, self._world_size, self._drop_last, start)

    def _identify(self) -> Identity:
        if self._identity is None:
            self._identity = identify(blend_of(self._dataset))
        return self._identity

    def _no_batches(self) -> str:
        steps = self._steps(start=0)
        return (
            f"An epoch has no batches: {steps.length:,} samples do not fill a global batch of {steps.global_batch:,}."
        )


def steps_of(loader: Loader) -> Steps:
    """Those of a full pass. Like `outputs_of`, it is a function so that `Loader` shows users none of it."""
    return loader._steps(start=0)


def outputs_of(loader: Loader) -> Outputs:
    return loader._executor.job.outputs


def restored_steps_of(loader: Loader) -> Steps | None:
    """Returns the rest of the epoch if a state from within it has been loaded since the last pass, and else None."""
    delivered = loader._progress.reached.samples_delivered
    if loader._delivery is None and delivered:
        return loader._steps(start=delivered)
    return None


def loader_behind(iterable: Any) -> Loader | None:
    """Returns the loader that `iterable` is, or that it wraps while passing on its `sampler`."""
    sampler = getattr(iterable, "sampler", None)
    return sampler.loader if isinstance(sampler, _Sampler) else None


def _has_process_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _as_order(shuffle: bool | Order) -> Order | None:
    """None is dataset order."""
    if isinstance(shuffle, Order):
        return shuffle
    if shuffle not in (True, False):
        raise TypeError(f"shuffle is True, False or an Order, such as Order('quasi_random'), not {shuffle!r}.")
    return Order() if shuffle else None


def _checked_hook(name: str, hook: Any) -> Any:
    if not (hook is None or callable(hook)):
        raise TypeError(f"{name} must be callable, and {hook!r} is not.")
    return hook


def _checked_worker_type(worker_type: str) -> str:
    if worker_type not in _WORKER_TYPES:
        raise ValueError(f"There is no worker_type {worker_type!r}. {suggest(str(worker_type), _WORKER_TYPES)}")
    return worker_type


def _checked_timeout(timeout: float | None, num_workers: int) -> float | None:
    if not timeout or timeout == math.inf:  # For torch's DataLoader too, 0 means none.
        return None
    if not timeout > 0:
        raise ValueError(f"timeout is a number of seconds above 0, or None, not {timeout}.")
    if not num_workers:
        raise ValueError("timeout needs workers: with num_workers=0, the caller does the work, and cannot stop itself.")
    return float(timeout)
