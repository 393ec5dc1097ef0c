"""Memory for batches. Faulting in fresh pages costs more than the kernel, so it is used again."""

import weakref

import numpy as np
import torch

from streamdata.formats.images import Pixels

_ALIGNMENT = 64


class BatchMemory:
    """Blocks of `rows` × `row_bytes`. One returns when the caller has dropped its last view of it."""

    def __init__(self, rows: int, row_bytes: int, spares: int, *, pinned: bool) -> None:
        self._rows, self._row_bytes, self._spares, self._pinned = rows, row_bytes, spares, pinned
        self._free: list[Pixels] = []

    def take(self, rows: int) -> torch.Tensor:
        if self._pinned or not rows:
            # Only torch's allocator knows when an asynchronous copy has finished with pinned memory.
            return torch.empty((rows, self._row_bytes), dtype=torch.uint8, device="cpu", pin_memory=self._pinned)
        try:
            block = self._free.pop()
        except IndexError:
            block = np.empty(self._rows * self._row_bytes + _ALIGNMENT, np.uint8)  # NumPy asks for huge pages.
        lease = np.ndarray((rows, self._row_bytes), np.uint8, block, -block.ctypes.data % _ALIGNMENT)
        # The tensor's storage holds `lease`, and every view of the tensor holds the storage.
        weakref.finalize(lease, self._give_back, block)
        return torch.from_numpy(lease)

    def close(self) -> None:
        self._spares = 0
        self._free.clear()

    def _give_back(self, block: Pixels) -> None:
        if len(self._free) < self._spares:
            self._free.append(block)
