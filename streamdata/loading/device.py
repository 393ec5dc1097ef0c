"""The last leg of a batch: into pinned memory, and on to a device."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from streamdata.imaging.kernel import Format
from streamdata.loading.collate import map_tensors


class Transfer:
    """On CUDA, batches are copied and normalised on a side stream, while the model runs."""

    def __init__(self, device: torch.device | None, pin_memory: bool) -> None:
        is_cuda = device is not None and device.type == "cuda"
        self.pins = (pin_memory or is_cuda) and torch.cuda.is_available()
        self._device = device
        self._stream = torch.cuda.Stream(device) if is_cuda else None
        # A new thread starts on GPU 0, where pinning would create a context in every rank.
        self._gpu = self._stream.device if self._stream else torch.cuda.current_device() if self.pins else None

    def in_this_thread(self) -> AbstractContextManager[Any]:
        return nullcontext() if self._gpu is None else torch.cuda.device(self._gpu)

    def send(self, columns: list[Any], formats: Mapping[int, Format]) -> tuple[list[Any], Any]:
        """`formats` says what each column of uint8 images is to become. Also returns an event for `receive`."""
        if self.pins:
            columns = [map_tensors(torch.Tensor.pin_memory, column) for column in columns]
        if self._device is None:
            return columns, None
        stream = self._stream
        with torch.cuda.stream(stream) if stream else nullcontext():
            columns = [map_tensors(lambda t: t.to(self._device, non_blocking=bool(stream)), c) for c in columns]
            for at, format in formats.items():
                columns[at] = format.normalise(columns[at])
        return columns, stream.record_event() if stream else None

    def receive(self, columns: list[Any], event: Any) -> None:
        """Hands a batch over to the caller's stream."""
        if self._stream:
            own = torch.cuda.current_stream(self._stream.device)
            own.wait_event(event)
            for column in columns:  # Or the side stream could reuse the memory while the model reads it.
                map_tensors(lambda tensor: tensor.record_stream(own), column)
