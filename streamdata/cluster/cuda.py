"""Every call into `torch.cuda`. A GPU is named by its index."""

import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

_side_streams: dict[int, Any] = {}
os.register_at_fork(after_in_child=_side_streams.clear)  # A stream belongs to the process that made it.


def is_available() -> bool:
    return torch.cuda.is_available()


def gpu_count() -> int:
    return torch.cuda.device_count()


def current_gpu() -> int:
    """Returns the calling thread's GPU. Every new thread starts on GPU 0."""
    return torch.cuda.current_device()


def index_of(device: torch.device) -> int:
    """Returns the GPU that a CUDA device means in this thread: plain "cuda" is the current GPU."""
    return current_gpu() if device.index is None else device.index


def using_gpu(gpu: int | None) -> AbstractContextManager[Any]:
    """Makes `gpu` the calling thread's current GPU for a block. With None, CUDA is not touched."""
    return nullcontext() if gpu is None else torch.cuda.device(gpu)


def side_stream(gpu: int) -> Any:
    """Returns the one stream on which this process copies batches to `gpu`.

    torch caches freed memory by stream, so each further stream would hold its own batches' worth.
    """
    if gpu not in _side_streams:
        _side_streams.setdefault(gpu, torch.cuda.Stream(gpu))  # If two threads race, both get the first.
    return _side_streams[gpu]


def current_stream(gpu: int) -> Any:
    return torch.cuda.current_stream(gpu)


def using_stream(stream: Any) -> AbstractContextManager[Any]:
    return torch.cuda.stream(stream)


def pinned_empty(shape: tuple[int, ...], dtype: torch.dtype = torch.uint8) -> torch.Tensor:
    """Allocates pinned memory. That opens a context on the thread's current GPU, so call it within `using_gpu`."""
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)
