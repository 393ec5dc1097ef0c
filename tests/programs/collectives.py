"""Run under torchrun on 3 ranks. Any failed assertion fails the job."""

import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from streamdata import DataError, Loader, build_dataloader, open_dataset

root = Path(sys.argv[1])
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
data = open_dataset(root / "data")
good = [number for number in range(62) if number != 30]

# An all-reduce in every step hangs unless all ranks take the same number of steps.
args = SimpleNamespace(data_root=root, data_name="data", input_size=16, batch_size=4, num_workers=2, pin_mem=False)
for is_train in (True, False):
    loader, seen, steps = build_dataloader(args, rank, world, is_train), torch.zeros(62), 0
    loader.verify_ranks()
    for _, _, keys in loader:
        step = torch.bincount(torch.tensor([int(key[-6:]) for key in keys], dtype=torch.int64), minlength=62)
        dist.all_reduce(step)
        seen, steps = seen + step, steps + 1
    assert steps == len(loader) == (5 if is_train else 6)
    assert seen.nonzero().flatten().tolist() == good or (is_train and seen.sum() == 60 and (seen > 1).sum() <= 1)

for shuffle in (False, True):
    loader = Loader(data, 4, fields=("label", "text", "image"), shuffle=shuffle, drop_last=False)
    labels, texts, _ = zip(*loader)
    doubled = loader.gather(torch.cat(labels)[:, None] * 2.0, fill=-1)
    assert doubled.tolist() == [[2.0 * number if number in good else -1] for number in range(62)]
    captions = loader.gather([text for batch in texts for text in batch], drop_bad=True)
    assert captions == [f"caption {number}" for number in good]
    with pytest.raises(ValueError, match=r"1 sample\(s\) were bad.*00003.tar/000030"):  # Also where it was not met.
        loader.gather(torch.cat(labels))
    with pytest.raises(ValueError, match=r"rank 1 passed \d+ rows for the"):
        loader.gather(torch.cat(labels)[rank == 1 :])

rows = loader.gather([{"row": row} for row in torch.cat(labels)[:, None].repeat(1, 100)], drop_bad=True)
assert [row["row"][0].item() for row in rows] == good
assert {row["row"].untyped_storage().nbytes() for row in rows} == {800}  # Not the tensor that each is a view of.
with pytest.raises(ValueError, match=r"rank 1 could not send its values.*pickle"):
    loader.gather([(lambda: 0) if rank == 1 else 0] * len(torch.cat(labels)))

loader = Loader(data.select([5, 4]), 4, fields="label", shuffle=False)  # Fewer samples than ranks.
assert loader.gather(torch.cat(list(loader))).tolist() == [5, 4]

if rank == 0:  # Alone, while the others wait at the next collective.
    alone = Loader(data, 8, fields="label", shuffle=False, rank=0, world_size=1)
    alone.verify_ranks()
    assert alone.gather(torch.cat(list(alone))).tolist() == list(range(62))

for odd_one, message in [
    (Loader(open_dataset(root / "short"), 4), "Rank 2.*4 shards there, and 5 here"),
    (Loader(data, 4, seed=2), "seed is 2 there, and 0 here"),
    (Loader(open_dataset(root / "data", skip_shards=["00001.tar"]), 4), r"skip_shards is \['00001.tar'\] there"),
    (Loader(data, 5), "batch_size is 5 there"),
    (Loader(data, 4, rank=0), r"ranks \[0, 1, 0\]"),
]:
    with pytest.raises(DataError, match=message):
        (odd_one if rank == 2 else Loader(data, 4)).verify_ranks()

dist.barrier()
if rank != 2:  # Which leaves here, as it would on finding that a shard of its range is missing.
    with pytest.raises(DataError, match="Another rank did not answer"):
        Loader(data, 4).verify_ranks()
(root / f"finished-{rank}").touch()
os._exit(0)
