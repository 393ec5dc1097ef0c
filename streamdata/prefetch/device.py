"""The last leg of a batch: into pinned memory, and on to a device."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from streamdata.fields.collate import map_tensors
from streamdata.imaging.formats import Format


class Transfer:
    """For CUDA, `send` copies and normalises on a side stream, while the model runs.

    Other devices are not known to be safe from a second thread, so their copy waits for `receive`.
    """

    def __init__(self, device: torch.device | None, pin_memory: bool) -> None:
        is_cuda = device is not None and device.type == "cuda"
        self.pins = (pin_memory or is_cuda) and torch.cuda.is_available()
        self._device = device
        self._stream = torch.cuda.Stream(device) if is_cuda else None
        self._moves_in_background = is_cuda or (device is not None and device.type == "cpu")
        self._gpu: Any = None  # A new thread starts on GPU 0, where pinning would create a context in every rank.
        if self._stream:
            self._gpu = self._stream.device
        elif self.pins:
            self._gpu = torch.cuda.current_device()

    def in_this_thread(self) -> AbstractContextManager[Any]:
        return nullcontext() if self._gpu is None else torch.cuda.device(self._gpu)

    def send(self, columns: list[Any], formats: Mapping[int, Format]) -> tuple[list[Any], Any]:
        """`formats` says what each column of uint8 images is to become. Also returns an event for `receive`."""
        if self.pins:
            columns = map_tensors(_pinned, columns)
        if self._stream:
            with torch.cuda.stream(self._stream):
                columns = self._moved(columns, formats)
            return columns, self._stream.record_event()
        if self._moves_in_background:
            columns = self._moved(columns, formats)
        return columns, None

    def receive(self, columns: list[Any], formats: Mapping[int, Format], event: Any) -> list[Any]:
        """Hands a batch over, in the caller's thread."""
        if self._stream:
            own = torch.cuda.current_stream(self._stream.device)
            own.wait_event(event)
            # Or the side stream could reuse the memory while the model reads it.
            map_tensors(lambda tensor: tensor.record_stream(own), columns)
        elif self._device is not None and not self._moves_in_background:
            columns = self._moved(columns, formats)
        return columns

    def _moved(self, columns: list[Any], formats: Mapping[int, Format]) -> list[Any]:
        columns = map_tensors(lambda tensor: tensor.to(self._device, non_blocking=bool(self._stream)), columns)
        for number, format in formats.items():
            columns[number] = format.normalise(columns[number])
        return columns


def _pinned(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.pin_memory() if tensor.is_cpu else tensor
