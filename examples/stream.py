"""Streams a dataset on every rank, and checks that each sample came exactly once.

torchrun --nproc-per-node=2 examples/stream.py DATA_ROOT DATA_NAME
"""

import argparse
import sys
import time

import torch
import torch.distributed as dist

from streamdata import build_dataloader


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_root")
    parser.add_argument("data_name")
    parser.set_defaults(input_size=224, batch_size=64, num_workers=1, pin_mem=False)
    args = parser.parse_args()

    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    is_exact = True
    for is_train in (True, False):
        loader, own, steps = build_dataloader(args, rank, world, is_train), [], 0
        start = time.perf_counter()
        for _images, _texts, keys in loader:
            dist.all_reduce(torch.zeros(1))  # As gradients would be: this hangs if the ranks' steps differ.
            own += keys
            steps += 1
        seconds = time.perf_counter() - start

        dist.all_gather_object(everyone := [[]] * world, own)
        keys, length = [key for keys in everyone for key in keys], len(loader.dataset)
        dropped = length % (args.batch_size * world) if is_train else 0
        is_exact &= steps == len(loader) and len(set(keys)) == len(keys) == length - dropped
        if rank == 0:
            print(
                f"{'Training' if is_train else 'Evaluation'}: {steps} steps on each of {world} ranks, "
                f"{len(keys) / seconds:,.0f} images a second; {len(set(keys)):,} of {length:,} samples came, "
                f"{len(keys) - len(set(keys))} twice, and {dropped} did not fill a last batch."
            )
    if rank == 0:
        print(f"Exactly once: {'yes' if is_exact else 'NO'}")
    dist.destroy_process_group()
    sys.exit(not is_exact)


if __name__ == "__main__":
    main()
