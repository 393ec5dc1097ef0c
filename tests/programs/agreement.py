"""Run under torchrun on 4 ranks. Any failed assertion fails the job."""

import gc
import os
import sys
import time
from itertools import islice
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator

from streamdata import DataError, Loader, Order, open_clip_data, open_dataset
from tests.pipes.test_chain import label_of
from tests.support.readers import chain

root = Path(sys.argv[1])
data = open_dataset(root / "data")
other = open_dataset(root / "other")
own_share = list(chain(root / "data").shuffle().sharding_filter().map(label_of))  # Before there is a group.
dist.init_process_group("gloo")
rank = dist.get_rank()
is_odd_one = rank == 2


def from_all(value):
    values = [None] * 4
    dist.all_gather_object(values, value)
    return values


def loader(dataset=data, batch_size=2, **options):
    return Loader(dataset, batch_size, **{"fields": "label", "num_workers": 0, **options})


def refusals(case):
    """Runs a case on every rank, and returns all their errors as one text."""
    gc.collect()
    dist.barrier()
    message = ""
    try:
        case()
    except DataError as error:
        message = str(error)
    return "".join(from_all(message))


def in_step(shared):
    """Makes a pass with a collective after each batch, through which all ranks learn that one has stopped."""
    batches = iter(shared)
    for _ in range(len(shared)):
        try:
            next(batches)
        except DataError:
            from_all(True)
            raise
        if any(from_all(False)):
            return


def at_epoch(epoch):
    shared = loader()
    shared.set_epoch(epoch)
    list(shared)


def at_step(step):
    shared = loader()
    shared.seek(step)
    list(shared)


def late_with_one_step():
    time.sleep(0.5 * is_odd_one)
    list(loader(batch_size=15, seed=int(is_odd_one)))


def with_extra_loaders_first():
    if rank == 0:
        next(iter(loader(seed=7)))
        list(loader(other, 4, shuffle=False))
        list(loader(seed=3, world_size=1))
        time.sleep(0.3)
    in_step(loader())


def with_an_extra_loader_before_a_barrier():
    if rank == 0:
        list(loader(other))
    dist.barrier()
    time.sleep(0.3 * (rank == 0))
    list(loader())


def in_different_orders():
    both = [loader(), loader(other)]
    for one in both[:: -1 if rank % 2 else 1]:
        list(one)
        time.sleep(0.2)


def with_looks_on_one_rank():
    shared = loader()
    if rank == 1:
        next(iter(shared))
        shared.batch_at(3, epoch=5)
        list(islice(shared, 3))
        shared.set_epoch(0)
    in_step(shared)
    in_step(shared)


def with_one_rank_many_epochs_ahead():
    shared = loader(batch_size=15)
    time.sleep(0.5 * is_odd_one)
    for _ in range(20):
        list(shared)


def in_pairs(dataset=data, **options):
    list(loader(dataset, rank=rank % 2, world_size=2, **options))


def with_bad_images(folder):
    list(loader(open_dataset(root / folder), fields="image", shuffle=False))


REFUSED = [
    (lambda: list(loader(seed=rank)), "seed is"),
    (late_with_one_step, "seed is 0 there, and 1 here"),
    (lambda: list(loader(other if is_odd_one else data)), "shards there"),
    (lambda: list(loader(data[rank : rank + 40])), "other samples"),
    (lambda: list(loader(batch_size=2 + is_odd_one)), "batch_size is"),
    (lambda: list(loader(shuffle=not is_odd_one)), "order is"),
    (lambda: list(loader(shuffle=Order("quasi_random", lanes=1 + is_odd_one))), "lanes is"),
    (lambda: list(loader(drop_last=is_odd_one)), "drop_last is"),
    (lambda: at_epoch(int(is_odd_one)), "epoch is"),
    (lambda: at_step(int(is_odd_one)), "samples_delivered is"),
    (lambda: list(islice(loader(seed=rank).stream(), 4)), "seed is"),
    (lambda: list(loader(rank=rank % 2, world_size=4)), "both have rank"),
    (lambda: in_step(loader(data[rank : rank + 48], seed=rank)), "other samples"),
    (lambda: in_pairs(seed=rank), "no process is rank"),
    (lambda: with_bad_images("30-bad"), "of the epoch's 40 samples were bad"),
]
ACCEPTED = [
    with_extra_loaders_first,
    with_an_extra_loader_before_a_barrier,
    in_different_orders,
    with_looks_on_one_rank,
    with_one_rank_many_epochs_ahead,
    in_pairs,
    lambda: in_pairs(seed=rank // 2),
    lambda: in_pairs(other if rank // 2 else data),
    lambda: list(loader(seed=rank, world_size=1)),
    lambda: with_bad_images("19-bad"),
]
for number, (case, expected) in enumerate(REFUSED):
    said = refusals(case)
    assert expected in said, (number, expected, said)
for number, case in enumerate(ACCEPTED):
    said = refusals(case)
    assert not said, (number, said)

assert sorted(label for share in from_all(own_share) for label in share) == list(range(62))

if rank == 0:
    validation = open_clip_data(loader(shuffle=False)).dataloader
    assert torch.cat(list(validation)).tolist() == list(range(validation.num_samples)) == list(range(62))

accelerator = Accelerator(cpu=True)
gathered = [accelerator.gather_for_metrics({"labels": batch})["labels"] for batch in loader(shuffle=False)]
assert torch.cat(gathered).tolist() == list(range(62))
for steps_with_optimizer in (False, True):
    accelerator = Accelerator(cpu=True, step_scheduler_with_optimizer=steps_with_optimizer)
    training = loader()
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
    scheduler = accelerator.prepare(torch.optim.lr_scheduler.LinearLR(optimizer, total_iters=len(training)))
    if steps_with_optimizer:
        with pytest.raises(ValueError, match="step_scheduler_with_optimizer=False"):
            list(training)
    else:
        assert len(list(training)) == 7

dist.barrier()
(root / f"finished-{rank}").touch()
os._exit(0)
