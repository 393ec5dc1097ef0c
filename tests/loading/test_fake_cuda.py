"""Streams, events, pinning and the choice of GPU, through real loaders against a strict stand-in for CUDA."""

import os
import re
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.nn.utils.rnn import pack_sequence

from streamdata import Loader, open_dataset
from streamdata.cluster import cuda
from streamdata.cluster.exchange import exchange
from streamdata.fields.containers import tensors_in
from streamdata.prefetch import device
from tests.loading.test_cuda import TRANSFORMS, loader_of
from tests.support import fake_cuda
from tests.support.containers import CONTAINERS
from tests.support.fake_cuda import FakeCuda, Misuse
from tests.support.ranks import ROOT

OWN = torch.device("cuda:2")
WORKERS = [{"num_workers": 0}, {"worker_type": "thread"}, {"worker_type": "process"}]


@pytest.fixture
def gpus(monkeypatch):
    """Four GPUs, of which this rank has selected the third."""
    fake = FakeCuda(count=4, own_gpu=OWN.index).install(monkeypatch)
    fake.set_device(OWN)
    cuda._side_streams.clear()
    yield fake
    cuda._side_streams.clear()


def collated(shards, make_batch, **options):
    """Returns the first batch of a loader whose `collate_fn` gives `make_batch` the labels 0 to 7."""

    def collate(labels):
        return make_batch(torch.tensor(labels))

    options = {"fields": "label", "shuffle": False, "worker_type": "thread", **options}
    return next(iter(Loader(open_dataset(shards), 8, collate_fn=collate, **options)))


def test_only_one_module_calls_torch_cuda():
    use = re.compile(r"torch\.cuda\b|from torch import .*\bcuda\b")
    users = [path for path in (ROOT / "streamdata").rglob("*.py") if use.search(path.read_text())]
    assert users == [ROOT / "streamdata/cluster/cuda.py"]


@pytest.mark.parametrize(
    ("name", "options"), [*((name, {}) for name in TRANSFORMS), *(("plain", each) for each in WORKERS)], ids=str
)
def test_batches_arrive_on_the_current_gpu_ready_for_use(shards, gpus, name, options):
    on_gpu = loader_of(shards, TRANSFORMS[name], device="cuda", **options)
    for ours, expected in zip(on_gpu, loader_of(shards, TRANSFORMS[name], num_workers=0), strict=True):
        assert {tensor.device for tensor in tensors_in(ours)} == {OWN}
        torch.testing.assert_close([tensor.cpu() for tensor in tensors_in(ours)], tensors_in(expected))
    assert gpus.blocking_copies == 0


@pytest.mark.parametrize("options", WORKERS, ids=str)
def test_pinning_happens_on_this_ranks_gpu(shards, gpus, options):
    for images, labels in loader_of(shards, pin_memory=True, **options):
        assert images.is_pinned() and labels.is_pinned()
    assert not gpus.side_streams


@pytest.mark.parametrize("options", WORKERS, ids=str)
def test_a_named_gpu_is_used_without_being_selected(shards, gpus, options):
    gpus.set_device(0)
    batches = list(loader_of(shards, device="cuda:2", shuffle=False, **options))
    assert gpus.current_device() == 0
    gpus.set_device(OWN)
    assert batches[0][1].cpu().tolist() == list(range(8))


def test_a_batch_is_ready_on_the_stream_that_asked_for_it(shards, gpus):
    with gpus.stream(gpus.new_stream()):
        _, labels = next(iter(loader_of(shards, device="cuda", shuffle=False)))
        assert labels.cpu().tolist() == list(range(8))


def test_a_gpu_that_is_not_there_is_an_error(shards, gpus):
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        next(iter(loader_of(shards, device="cuda:4")))


def test_each_gpu_has_one_side_stream_for_all_passes_and_loaders(shards, gpus):
    for name in ("cuda", "cuda:2", 2):
        loader = loader_of(shards, device=name)
        assert len([*loader, *loader]) == 14
    gpus.own_gpu = 1
    gpus.set_device(1)
    next(iter(loader_of(shards, device="cuda")))
    assert [stream.device.index for stream in gpus.side_streams] == [2, 1]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_does_not_inherit_a_stream(gpus):
    parents = cuda.side_stream(2)
    child = os.fork()
    if not child:
        os._exit(cuda.side_stream(2) is parents)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("name", CONTAINERS)
def test_tensors_arrive_in_any_container(shards, gpus, name):
    wrap, unwrap = CONTAINERS[name]
    labels = unwrap(collated(shards, wrap, device="cuda"))
    assert (labels.device, labels.cpu().tolist()) == (OWN, list(range(8)))
    assert unwrap(collated(shards, wrap, pin_memory=True)).is_pinned()


class PinsOnlyItsInputs:
    def __init__(self, labels):
        self.inputs = labels
        self.targets = labels + 1
        self.times_pinned = 0

    def pin_memory(self):
        self.inputs = self.inputs.pin_memory()
        self.times_pinned += 1
        return self


@pytest.mark.parametrize("name", ["alone", "wrapper", "dataclass"])
def test_a_batch_class_is_asked_to_pin_itself(shards, gpus, name):
    wrap, unwrap = CONTAINERS[name]

    def first(**options):
        return unwrap(collated(shards, lambda labels: wrap(PinsOnlyItsInputs(labels)), **options))

    batch = first(pin_memory=True)
    assert (batch.times_pinned, batch.inputs.is_pinned(), batch.targets.is_pinned()) == (1, True, False)
    batch = first(device="cuda")
    assert (batch.times_pinned, batch.inputs.device, batch.targets.device) == (1, OWN, OWN)
    assert (batch.targets - batch.inputs).cpu().tolist() == [1] * 8
    assert first().times_pinned == 0


def test_a_packed_sequence_keeps_its_batch_sizes_on_the_cpu(shards, gpus):
    packed = collated(shards, lambda labels: pack_sequence([labels]), device="cuda")
    assert (packed.data.device, packed.batch_sizes.device.type) == (OWN, "cpu")
    assert packed.data.cpu().tolist() == list(range(8))


@pytest.mark.parametrize(
    ("owner", "guard", "without", "complaint"),
    [
        (fake_cuda.Stream, "wait_event", lambda stream, event: None, "without wait_event"),
        (fake_cuda.GpuTensor, "record_stream", lambda tensor, stream: None, "without record_stream"),
        (device.Transfer, "in_this_thread", lambda transfer: nullcontext(), "current GPU is 0"),
    ],
)
def test_the_stand_in_notices_a_missing_guard(shards, gpus, monkeypatch, owner, guard, without, complaint):
    monkeypatch.setattr(owner, guard, without)
    with pytest.raises(Misuse, match=complaint):
        for images, _ in loader_of(shards, device="cuda"):
            images.cpu()


def test_the_stand_in_notices_a_non_blocking_copy_from_pageable_memory(gpus):
    with pytest.raises(Misuse, match="not pinned"):
        torch.arange(8).to("cuda", non_blocking=True)


@pytest.mark.parametrize(
    ("job", "gpu"),
    [
        ({}, 3),  # What init_process_group() makes on a GPU node, without set_device.
        ({"config": "cuda:nccl,xpu:xccl"}, 3),
        ({"config": "cpu:gloo,cuda:nccl", "values_on": "cuda:2"}, 0),  # Through the CPU, so no GPU is selected.
        ({"config": "cpu:gloo,cuda:gloo"}, 0),
        ({"current": 1}, 1),
        ({"values_on": "cuda:2"}, 2),
        ({"values_on": "cuda:2", "world_on": "cuda:1"}, 1),
        ({"group": SimpleNamespace(bound_device_id=None), "world_on": "cuda:1"}, 1),
        ({"group": SimpleNamespace(bound_device_id=torch.device("cuda:2"))}, 2),
        ({"visible": 1}, 0),
        ({"visible": 2}, 1),
        ({"variable": "SLURM_LOCALID"}, 3),
        ({"variable": "UNRELATED"}, 2),  # As under mp.spawn, where only the rank in the group is known.
    ],
    ids=str,
)
def test_objects_go_through_this_ranks_gpu(monkeypatch, job, gpu):
    def all_gather_object(replies, message, group):
        replies[:] = [torch.cuda.current_device()] * 2

    gpus = FakeCuda(job.get("visible", 4), own_gpu=gpu).install(monkeypatch)
    gpus.set_device(job.get("current", 0))
    world = SimpleNamespace(bound_device_id=job.get("world_on") and torch.device(job["world_on"]))
    monkeypatch.setenv(job.get("variable", "LOCAL_RANK"), "3")
    monkeypatch.setattr(dist, "group", SimpleNamespace(WORLD=world))
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_rank", lambda: 6)
    monkeypatch.setattr(dist, "get_world_size", lambda group: 2)
    monkeypatch.setattr(dist, "get_backend_config", lambda group: job.get("config", "cuda:nccl"))
    monkeypatch.setattr(dist, "all_gather_object", all_gather_object)
    values_on = job.get("values_on") and torch.device(job["values_on"])
    assert exchange("message", 2, job.get("group"), values_on) == [gpu, gpu]
    assert gpus.current_device() == job.get("current", 0)
