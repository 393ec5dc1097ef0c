"""Starting worker processes that behave: quiet on Ctrl-C, one core each, and gone when the parent is."""

import multiprocessing
import os
import pickle
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from multiprocessing.context import BaseContext

import torch


def start_context(users_objects: Mapping[str, object]) -> BaseContext:
    """The program's start method, which stays open to change. The objects are what workers will need."""
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    for name, value in users_objects.items() if method != "fork" else ():
        try:
            pickle.dumps(value)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise TypeError(
                f"{name} cannot be sent to a worker that starts by {method}: {error}.\n"
                "Define it at the top level of a module, or pass num_workers=0."
            ) from None
    return multiprocessing.get_context(method)


def prepare_worker() -> None:
    """The first thing that a worker does."""
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent hears it too, and shuts us down.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Not a handler inherited from the trainer.
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()


@contextmanager
def errors_fit_to_send() -> Iterator[None]:
    """An exception that cannot be rebuilt in the parent would pass for a worker's death."""
    try:
        yield
    except Exception as error:
        try:
            pickle.loads(pickle.dumps(error))
        except Exception:
            raise RuntimeError(f"{type(error).__name__} in a worker: {error}") from error
        raise


def _exit_with_parent(launcher: int) -> None:
    parent = multiprocessing.parent_process()
    while parent and parent.is_alive() and os.getppid() == launcher:
        time.sleep(0.5)
    os._exit(1)
