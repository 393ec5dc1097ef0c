"""What Lightning and Accelerate look for on a loader, which they take for a `DataLoader`."""

import inspect
from collections.abc import Mapping
from typing import Any

from streamdata.errors import warn


def refuse_skip_first_batches() -> None:
    """Raises if Accelerate's function of that name is the caller. It would fail with no word of why."""
    if _locals_of_caller("skip_first_batches") is not None:
        raise TypeError(
            "skip_first_batches needs a DataLoader, and a Loader needs no skipping.\n"
            "Call accelerator.register_for_checkpointing(loader) before save_state and load_state, or "
            "loader.load_state_dict(state). The next pass then goes on where it was, and reads nothing again."
        )


def align_lightning(steps_in_epoch: int, steps_left: int, samples_left: int) -> None:
    """Puts Lightning's count of the epoch's steps where a restored loader is, if Lightning is the caller.

    Lightning restores that count from the checkpoint, where it is in steps of the old global batch, and
    ends the epoch and validates when it reaches `len(loader)`. It offers a loader no hook but `set_epoch`.
    """
    fit_loop: Any = (_locals_of_caller("on_advance_start") or {}).get("self")
    if type(fit_loop).__name__ != "_FitLoop" or len(fit_loop._combined_loader.flattened) > 1:
        return
    progress = fit_loop.epoch_loop.batch_progress
    if not (fit_loop.epoch_loop.restarting and progress.current.ready):
        return
    limit = min(steps_in_epoch, fit_loop.max_batches)  # `limit_train_batches` may lower it.
    if progress.is_last_batch or not samples_left:
        done = limit
    elif steps_left:
        done = min(steps_in_epoch - steps_left, limit - 1)
    else:
        done = limit
        warn(
            f"The resumed epoch has {samples_left:,} samples left, which do not fill a global batch. So it ends "
            "without a step, and Lightning does not validate it. Call trainer.validate for that."
        )
    shift = done - progress.current.ready
    for count in ("ready", "started", "processed", "completed"):
        setattr(progress.current, count, getattr(progress.current, count) + shift)


def _locals_of_caller(function_name: str) -> Mapping[str, Any] | None:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == function_name:
            return frame.f_locals
        frame = frame.f_back
    return None
