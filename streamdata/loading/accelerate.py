"""Running beside Accelerate, which assumes that it has sharded and padded every loader itself.

`prepare` passes a `Loader` through without calling anything on it, and Accelerate lists neither its accelerators nor
its schedulers. So they are found through their public classes, by the garbage collector, when a pass begins.
"""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch


def refuse_scheduler_that_steps_for_each_rank() -> None:
    """Raises `ValueError` if a prepared scheduler would run through a schedule of `len(loader)` steps too fast."""
    if not _has_several_processes():
        return
    from accelerate.scheduler import AcceleratedScheduler

    for scheduler in _instances_of(AcceleratedScheduler):
        if scheduler.step_with_optimizer and not scheduler.split_batches:
            raise ValueError(
                "Accelerate steps a prepared scheduler once for each rank, but len(loader) counts only this rank's "
                "steps. So the learning rate's schedule would end early.\n"
                "Pass Accelerator(step_scheduler_with_optimizer=False), and count the schedule in this rank's updates."
            )


@contextmanager
def gathering_uneven_batches() -> Iterator[None]:
    """Lets `gather_for_metrics` take another number of rows from each rank, in a pass and after it.

    A pass that is left early undoes that, since it may have been a look on one rank, and all must gather alike.
    """
    changed = []
    if _has_several_processes():
        from accelerate import Accelerator

        for accelerator in _instances_of(Accelerator):
            if "gather_for_metrics" not in vars(accelerator):
                accelerator.gather_for_metrics = partial(_gather_for_metrics, accelerator)
                changed.append(accelerator)
    try:
        yield
    except BaseException:
        for accelerator in changed:
            del accelerator.gather_for_metrics
        raise


def _gather_for_metrics(accelerator: Any, input_data: Any, use_gather_object: bool = False) -> Any:
    from accelerate.utils import recursively_apply

    try:
        recursively_apply(lambda tensor: tensor, input_data, error_on_other_type=True)
    except TypeError:
        use_gather_object = True
    if use_gather_object or accelerator.gradient_state.in_dataloader:  # Those need no help.
        return type(accelerator).gather_for_metrics(accelerator, input_data, use_gather_object)
    return recursively_apply(partial(_gather_rows, accelerator), input_data)


def _gather_rows(accelerator: Any, tensor: torch.Tensor) -> torch.Tensor:
    rows = torch.atleast_1d(tensor)
    counts = accelerator.gather(torch.tensor([len(rows)], device=rows.device)).tolist()
    padding = rows.new_zeros((max(counts) - len(rows), *rows.shape[1:]))
    padded = accelerator.gather(torch.cat([rows, padding]))
    return torch.cat([piece[:count] for piece, count in zip(padded.tensor_split(len(counts)), counts)])


def _has_several_processes() -> bool:
    if "accelerate" not in sys.modules:
        return False
    from accelerate.state import PartialState, is_initialized

    return is_initialized() and PartialState().num_processes > 1


def _instances_of(kind: type) -> list[Any]:
    referrers = gc.get_referrers(kind, *kind.__subclasses__())
    return [referrer for referrer in referrers if issubclass(type(referrer), kind)]
