"""Keeping Lightning's count of an epoch's steps in line with a loader that has been restored."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from streamdata.errors import warn
from streamdata.loading.loader import loader_behind, restored_steps_of

_COUNTS = ("ready", "started", "processed", "completed")

# Lightning has no public way to set its count of the epoch's steps, so these parts of its loop are used.
_PRIVATE_PARTS = (
    "fit_loop.epoch_loop.restarting",
    "fit_loop.epoch_loop.batch_progress.is_last_batch",
    *(f"fit_loop.epoch_loop.batch_progress.current.{count}" for count in _COUNTS),
)


def align_lightning(trainer: Any, iterables: Sequence[Any]) -> None:
    """Puts Lightning's count of the epoch's steps where a restored loader is, if that is the only one of `iterables`.

    Lightning restores that count from the checkpoint, where it is in steps of the old global batch, and
    ends the epoch and validates when it reaches `len(loader)`.
    """
    if len(iterables) != 1:
        return
    loader = loader_behind(iterables[0])
    if loader is None:
        return
    _check_private_parts(trainer)
    rest = restored_steps_of(loader)
    epoch_loop = trainer.fit_loop.epoch_loop
    progress = epoch_loop.batch_progress
    if rest is None or not epoch_loop.restarting or not progress.current.ready:
        return

    samples_left = rest.length - rest.start
    limit = min(len(loader), trainer.num_training_batches)  # `limit_train_batches` may lower it.
    if progress.is_last_batch or not samples_left:
        done = limit
    elif len(rest):
        done = min(len(loader) - len(rest), limit - 1)
    else:
        done = limit
        warn(
            f"The resumed epoch has {samples_left:,} samples left, which do not fill a global batch. So it ends "
            "without a step, and Lightning does not validate it. Call trainer.validate for that."
        )
    shift = done - progress.current.ready
    for count in _COUNTS:
        setattr(progress.current, count, getattr(progress.current, count) + shift)


def _check_private_parts(trainer: Any) -> None:
    """Raises when training starts, so that a missing part is not found only when a run has to be resumed."""
    for name in _PRIVATE_PARTS:
        try:
            attrgetter(name)(trainer)
        except AttributeError:
            raise RuntimeError(
                f"This version of Lightning has no trainer.{name}, which a Loader needs to resume within an epoch.\n"
                "Install Lightning 2.6, or upgrade streamdata."
            ) from None
