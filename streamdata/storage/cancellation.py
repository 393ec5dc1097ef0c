"""Lets a worker's waits and downloads end as soon as nobody wants their result."""

import threading
import time
from concurrent.futures import CancelledError
from typing import Protocol


class Signal(Protocol):
    def wait(self, timeout: float) -> bool: ...


_thread = threading.local()


def watch(signal: Signal) -> None:
    """From now on, `pause` raises in this thread once `signal` is set."""
    _thread.signal = signal


def pause(seconds: float = 0) -> None:
    signal: Signal | None = getattr(_thread, "signal", None)
    if signal is None:
        time.sleep(seconds)
    elif signal.wait(seconds):
        raise CancelledError
