"""Worker processes, for users' Python code and for more cores than one GIL can feed.

The kernel's output comes back through a few slots of shared memory that live as long as the pass.
Sharing each batch afresh would cost as much in page faults as the kernel does.
"""

import os
import pickle
import queue
import shutil
import time
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import torch.multiprocessing  # Teaches pickling between processes to share tensors.

from streamdata.errors import DataWarning, warn
from streamdata.loading.children import errors_fit_to_send, prepare_worker, start_context
from streamdata.loading.job import Job, Part
from streamdata.loading.workers import Memory, cut, rows_of
from streamdata.order.hashing import Ints
from streamdata.storage import cancellation
from streamdata.storage.sizes import show_size

_LARGEST_PART = 32
_SLOTS_PER_WORKER = 2  # One is filled while the other is emptied.
_WORTH_SHARING = 1 << 20

Slots = dict[int, torch.Tensor]  # By column: slots × rows × bytes.
Reply = tuple[bytes, dict[int, torch.Tensor], list[tuple[str, str | None]]]


class Processes:
    def __init__(self, job: Job, count: int, batch_size: int) -> None:
        context = start_context({f"The {column.field} transform": column.transform for column in job.columns})
        self._count, slots = count, count * _SLOTS_PER_WORKER
        self._rows = next(cut(batch_size, count, _LARGEST_PART)).stop
        self._slots = {at: _shared((slots, self._rows, f.image_bytes), torch.uint8) for at, f in job.formats.items()}
        self._free: queue.SimpleQueue[int] = queue.SimpleQueue()
        for slot in range(slots):
            self._free.put(slot)
        self._stopped = _Flag()
        self._couriers = ThreadPoolExecutor(slots, "streamdata-courier")
        self._pool = ProcessPoolExecutor(count, context, _start_worker, (job, self._slots, self._stopped))
        self._pool.submit(int)  # Forks now, before the pass has threads of its own.

    def load(self, positions: Ints, samples: Ints, memory: Memory) -> list[Part]:
        futures = [
            self._couriers.submit(self._fetch, positions[rows], samples[rows], rows_of(memory, rows))
            for rows in cut(len(samples), self._count, self._rows)
        ]
        return [future.result() for future in futures]

    def close(self) -> None:
        self._stopped.set()
        self._couriers.shutdown(cancel_futures=True)
        self._pool.shutdown(cancel_futures=True)
        del self._slots, self._stopped, self._pool  # Their descriptors close now, whoever still holds us.

    def _fetch(self, positions: Ints, samples: Ints, memory: Memory) -> Part:
        slot = self._free.get()
        try:
            pickled, stacked, notices = self._pool.submit(_work, positions, samples, slot).result()
            for at, rows in memory.items():
                np.copyto(rows, self._slots[at].numpy()[slot, : len(rows)])
        finally:
            self._free.put(slot)
        for message, topic in notices:
            warn(message, once_for=topic)
        part: Part = pickle.loads(pickled)  # From our own worker.
        for at, tensor in stacked.items():
            values = iter(tensor.unbind())
            part.columns[at] = [None if row in part.failures else next(values) for row in range(len(samples))]
        return part


class _Flag:
    """A signal that, unlike `multiprocessing.Event`, no killed worker can leave locked."""

    def __init__(self) -> None:
        self._byte = _shared((1,), torch.uint8).zero_()

    def set(self) -> None:
        self._byte.fill_(1)

    def wait(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while not self._byte.item() and (left := deadline - time.monotonic()) > 0:
            time.sleep(min(left, 0.05))
        return bool(self._byte.item())


def _shared(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    with torch.inference_mode(False):  # A pass may start within that mode, and end outside it.
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
    # Some versions of torch find out only when a page is touched, and die of SIGBUS.
    with suppress(RuntimeError):
        if not os.path.isdir("/dev/shm") or tensor.nbytes <= shutil.disk_usage("/dev/shm").free:
            return tensor.share_memory_()
    raise MemoryError(
        f"Shared memory is too small: worker processes need another {show_size(tensor.nbytes)} of /dev/shm.\n"
        "Enlarge it (docker run --shm-size=8g), or lower num_workers."
    )


# The rest runs in the workers.

_worker: dict[str, Any] = {}


def _start_worker(job: Job, slots: Slots, stopped: _Flag) -> None:
    _worker.update(job=job, slots=slots)
    prepare_worker()
    cancellation.watch(stopped)


def _work(positions: Ints, samples: Ints, slot: int) -> Reply:
    cancellation.pause()
    job: Job = _worker["job"]
    memory = {at: slots.numpy()[slot, : len(samples)] for at, slots in _worker["slots"].items()}
    with errors_fit_to_send(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", DataWarning)
        part = job.make(job.read(samples), positions, samples, memory)
    notices = []
    for warning in caught:  # Ours go to the parent, which gives each once for all workers.
        if isinstance(warning.message, DataWarning):
            notices.append((str(warning.message), warning.message.topic))
        elif (text := str(warning.message)) not in _worker.setdefault("shown", set()):
            _worker["shown"].add(text)
            warnings.showwarning(warning.message, warning.category, warning.filename, warning.lineno)

    stacked = {}
    for at, column in enumerate(part.columns):
        values = [value for row, value in enumerate(column) if row not in part.failures]
        if values and all(
            type(v) is torch.Tensor and (v.shape, v.dtype) == (values[0].shape, values[0].dtype) for v in values
        ):
            stacked[at], part.columns[at] = _stack(values), []
    return pickle.dumps(part), stacked, notices


def _stack(values: list[torch.Tensor]) -> Any:
    shape = (len(values), *values[0].shape)
    if len(values) * values[0].nbytes < _WORTH_SHARING:
        return _ByValue(torch.stack(values))
    return torch.stack(values, out=_shared(shape, values[0].dtype))


class _ByValue:
    """Arrives as the tensor, but travels through the pipe."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (pickle.dumps(self._tensor),)
