"""A stand-in for CUDA, whose tensors live on the CPU. It raises `Misuse` where real CUDA would race or waste a GPU.

Each stream counts its operations, and knows up to which count it has waited for each other stream. A tensor
knows the stream and the count at which it was written.
"""

import threading
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

REAL_TO = torch.Tensor.to
REAL_EMPTY = torch.empty
# CUDA stages a copy of a few constants without waiting, pinned or not. Every tensor of a batch is larger.
CONSTANTS_BYTES = 24


class Misuse(AssertionError):
    pass


class Stream:
    def __init__(self, gpu):
        self.device = torch.device("cuda", gpu)
        self.operations = 0
        self.waited_for = {}

    def record_event(self):
        return self, self.operations

    def wait_event(self, event):
        stream, operations = event
        self.waited_for[stream] = max(operations, self.waited_for.get(stream, 0))


@dataclass
class Allocation:
    cuda: "FakeCuda"
    stream: Stream
    written_at: int
    recorded_on: set = field(default_factory=set)


class GpuTensor(torch.Tensor):
    is_cuda = True
    is_cpu = False

    @property
    def device(self):
        return self.allocation.stream.device

    def record_stream(self, stream):
        if stream.device != self.device:
            raise Misuse(f"a tensor on {self.device} is recorded on a stream of {stream.device}")
        self.allocation.recorded_on.add(stream)

    def is_pinned(self):
        return False

    def pin_memory(self):
        raise RuntimeError("only tensors on the CPU can be pinned")

    def cpu(self):
        self.allocation.cuda.check_use(self)
        return plain(self).clone()

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        arguments = (args, kwargs or {})
        tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
        args, kwargs = tree_map_only(GpuTensor, plain, arguments)
        result = function(*args, **kwargs)
        if function.__name__ in ("__get__", "stride", "size", "dim", "__len__"):  # These do not read the memory.
            return result
        if len({tensor.device for tensor in tensors if tensor.ndim}) > 1:
            raise RuntimeError("the tensors are on different devices")
        on_gpu = [tensor for tensor in tensors if isinstance(tensor, GpuTensor)]
        cuda = on_gpu[0].allocation.cuda
        for tensor in on_gpu:
            cuda.check_use(tensor)
        return tree_map_only(torch.Tensor, lambda tensor: cuda.written(tensor, on_gpu[0].device.index), result)


def plain(tensor):
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.as_subclass(torch.Tensor)


class ThreadState(threading.local):
    def __init__(self):
        self.gpu = 0
        self.streams = {}


class FakeCuda:
    """A node with `count` GPUs, of which `own_gpu` is this rank's. Its methods take the place of torch's."""

    def __init__(self, count, own_gpu):
        self.count = count
        self.own_gpu = own_gpu
        self.side_streams = []
        self.blocking_copies = 0
        self._default_streams = [Stream(gpu) for gpu in range(count)]
        self._pinned = {}
        self._thread = ThreadState()

    def install(self, monkeypatch):
        for name in ("current_device", "set_device", "device", "current_stream", "stream"):
            monkeypatch.setattr(torch.cuda, name, getattr(self, name))
        monkeypatch.setattr(torch.cuda, "Stream", self.new_stream)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: self.count)
        monkeypatch.setattr(torch, "empty", self.empty)
        monkeypatch.setattr(torch.Tensor, "to", lambda *args, **kwargs: self.to(*args, **kwargs))
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: self.pin_memory(tensor))
        monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: self.is_pinned(tensor))
        return self

    def current_device(self):
        return self._thread.gpu

    def set_device(self, device):
        self._thread.gpu = self._index(device)

    @contextmanager
    def device(self, device):
        before = self._thread.gpu
        self.set_device(device)
        try:
            yield
        finally:
            self._thread.gpu = before

    def new_stream(self, device=None):
        self.side_streams.append(Stream(self._index(device)))
        return self.side_streams[-1]

    def current_stream(self, device=None):
        gpu = self._index(device)
        return self._thread.streams.get(gpu, self._default_streams[gpu])

    @contextmanager
    def stream(self, stream):
        before = self.current_stream(stream.device)
        self._thread.streams[stream.device.index] = stream
        try:
            with self.device(stream.device):
                yield
        finally:
            self._thread.streams[stream.device.index] = before

    def empty(self, *args, pin_memory=False, **kwargs):
        tensor = REAL_EMPTY(*args, **kwargs)
        return self.pin_memory(tensor) if pin_memory else tensor

    def pin_memory(self, tensor):
        if self.is_pinned(tensor):
            return tensor
        self._check_thread("pinning")
        pinned = tensor.clone()
        self._pinned[pinned.untyped_storage().data_ptr()] = pinned  # Kept, so that the address is not used again.
        return pinned

    def is_pinned(self, tensor):
        return tensor.untyped_storage().data_ptr() in self._pinned

    def to(self, tensor, *args, **kwargs):
        target = args[0] if args else kwargs.get("device")
        if not isinstance(target, str | torch.device):
            return REAL_TO(tensor, *args, **kwargs)
        if torch.device(target).type != "cuda":
            return REAL_TO(tensor.cpu(), *args, **kwargs)
        gpu = self._index(target)
        if tensor.device == torch.device("cuda", gpu):
            return tensor
        self._check_thread("a copy")
        if not kwargs.get("non_blocking"):
            self.blocking_copies += 1
        elif not self.is_pinned(tensor) and tensor.nbytes > CONSTANTS_BYTES:
            raise Misuse("a non-blocking copy from memory that is not pinned")
        return self.written(tensor.clone(), gpu)

    def written(self, values, gpu):
        stream = self.current_stream(gpu)
        stream.operations += 1
        tensor = values.as_subclass(GpuTensor)
        tensor.allocation = Allocation(self, stream, stream.operations)
        return tensor

    def check_use(self, tensor):
        self._check_thread("work")
        stream = self.current_stream(tensor.device)
        allocation = tensor.allocation
        if stream is allocation.stream:
            return
        if stream.waited_for.get(allocation.stream, 0) < allocation.written_at:
            raise Misuse("a tensor is used on another stream without wait_event")
        if stream not in allocation.recorded_on:
            raise Misuse("a tensor is used on another stream without record_stream")

    def _check_thread(self, what):
        if self._thread.gpu != self.own_gpu:
            raise Misuse(f"{what} in a thread whose current GPU is {self._thread.gpu}, not {self.own_gpu}")

    def _index(self, device):
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        if index is None:
            return self._thread.gpu
        if not 0 <= index < self.count:
            raise RuntimeError("CUDA error: invalid device ordinal")
        return index
