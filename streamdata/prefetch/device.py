"""The last leg of a batch: into pinned memory, and on to a device."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch

from streamdata.cluster import cuda
from streamdata.fields.containers import map_leaves, tensors_in
from streamdata.imaging.formats import Format


class Transfer:
    """Pins batches and moves them to a device. It is built in the thread whose current GPU "cuda" stands for.

    For CUDA, `send` copies and normalises on a side stream, while the model runs. Other devices are not
    known to be safe from a second thread, so their copy waits for `receive`.
    """

    def __init__(self, device: torch.device | None, pin_memory: bool) -> None:
        self._device = device
        self._gpu: int | None = None
        self._stream = None
        if device is not None and device.type == "cuda":
            self._gpu = cuda.index_of(device)
            self._device = torch.device("cuda", self._gpu)
            self._stream = cuda.side_stream(self._gpu)
        elif pin_memory and cuda.is_available():
            self._gpu = cuda.current_gpu()
        self.pins = self._gpu is not None

    def in_this_thread(self) -> AbstractContextManager[Any]:
        """Selects the loader's GPU. A new thread starts on GPU 0, where pinning would open a context in every rank."""
        return cuda.using_gpu(self._gpu)

    def send(self, columns: list[Any], formats: Mapping[int, Format]) -> tuple[list[Any], Any]:
        """Starts a batch on its way, and returns it with an event for `receive`.

        `formats` says what each column of uint8 images is to become.
        """
        if self.pins:
            columns = map_leaves(_pinned, columns, _pins_itself)
        if self._stream is not None:
            with cuda.using_stream(self._stream):
                columns = self._moved(columns, formats)
            return columns, self._stream.record_event()
        if self._device is not None and self._device.type == "cpu":
            columns = self._moved(columns, formats)
        return columns, None

    def receive(self, columns: list[Any], formats: Mapping[int, Format], event: Any) -> list[Any]:
        """Hands a batch over, in the caller's thread."""
        if self._stream is not None:
            callers_stream = cuda.current_stream(self._stream.device.index)
            callers_stream.wait_event(event)
            for tensor in tensors_in(columns):
                if tensor.is_cuda:
                    # Or the side stream could reuse the memory while the model reads it.
                    tensor.record_stream(callers_stream)
        elif self._device is not None and self._device.type != "cpu":
            columns = self._moved(columns, formats)
        return columns

    def _moved(self, columns: list[Any], formats: Mapping[int, Format]) -> list[Any]:
        columns = list(map_leaves(self._on_device, columns, _moves_itself))
        for number, format in formats.items():
            columns[number] = format.normalise(columns[number])
        return columns

    def _on_device(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.to(self._device, non_blocking=self._stream is not None and value.is_pinned())
        moved = value.to(self._device)
        return value if moved is None else moved  # A batch class may move itself in place.


def _pins_itself(value: Any) -> bool:
    """Tells whether `value` is a tensor, or a batch class with the method that torch's `DataLoader` calls."""
    return hasattr(type(value), "pin_memory")


def _moves_itself(value: Any) -> bool:
    """Tells whether `value` acts as a tensor. A `PackedSequence` does, and knows what must stay on the CPU."""
    return _pins_itself(value) and hasattr(type(value), "to")


def _pinned(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and not value.is_cpu:
        return value
    return value.pin_memory()
