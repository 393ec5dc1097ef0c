"""Run under torchrun on 2 ranks."""

import sys

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from streamdata.pipes import SHARDING_PRIORITIES
from tests.pipes.test_chain import label_of
from tests.support.readers import chain

if __name__ == "__main__":
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(rank)
    for workers, method in [(0, None), (2, "fork"), (1, "spawn")]:
        for explicit in (None, (2, 1 - rank))[: 1 if method == "spawn" else 2]:
            pipe = chain(sys.argv[1]).shuffle().sharding_filter()
            if explicit:
                pipe.apply_sharding(*explicit, sharding_group=SHARDING_PRIORITIES.DISTRIBUTED)
            loader = DataLoader(pipe.map(label_of), None, num_workers=workers, multiprocessing_context=method)
            assert len(loader) == 31
            dist.all_gather_object(shares := [None, None], list(loader))
            assert sorted(shares[0] + shares[1]) == list(range(62))
            alone = chain(sys.argv[1]).shuffle().sharding_filter()
            alone.apply_sharding(*(explicit or (2, rank)))
            assert sorted(shares[rank]) == sorted(map(label_of, alone))
    print("finished")
    dist.destroy_process_group()
