import json
import multiprocessing
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader
from torch.utils.data.datapipes.iter import IterableWrapper

from streamdata import DataError
from streamdata.pipes import FileLister, FileOpener
from tests.pipes.test_chain import is_even, label_of, share
from tests.support.readers import chain
from tests.support.shards import write_shards

StatefulDataLoader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:Local function")

CHAINS = {
    "samples": lambda at: share(chain(at).shuffle(), 2, 1),
    "filtered": lambda at: share(chain(at).filter(is_even), 1, 0).shuffle(buffer_size=7),
    "paths": lambda at: FileOpener(share(FileLister(at).shuffle(), 1, 0), "b").load_from_tar().webdataset().shuffle(),
}


def as_lists(batches):
    return [batch.tolist() for batch in batches]


@pytest.mark.fork
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("build", CHAINS.values(), ids=CHAINS)
def test_a_stateful_loader_resumes_and_decodes_nothing_that_it_skips(shards, build, workers):
    def decode(item):
        with decoded.get_lock():
            decoded.value += 1
        return label_of(item)

    def loader(seed, epoch):
        pipe = build(shards).map(decode)
        pipe.set_epoch(epoch)
        return StatefulDataLoader(pipe, 4, num_workers=workers, generator=torch.Generator().manual_seed(seed))

    decoded = multiprocessing.Value("i")
    first = loader(seed=1, epoch=3)
    batches = iter(first)
    list(islice(batches, 3))
    state = first.state_dict()
    rest = as_lists(batches)

    decoded.value = 0
    second = loader(seed=2, epoch=0)
    second.load_state_dict(state)
    assert as_lists(second) == rest != []
    assert decoded.value == sum(map(len, rest))
    assert sum(map(len, second)) > decoded.value / 3 > 0  # The next pass is not cut short.


@pytest.mark.parametrize("workers", [0, 1])
def test_after_a_state_from_the_end_of_a_pass_the_next_is_whole(shards, workers):
    first, second = (StatefulDataLoader(share(chain(shards), 1, 0).map(label_of), 8, num_workers=workers) for _ in "ab")
    list(first)
    second.load_state_dict(first.state_dict())
    assert torch.cat(list(second)).tolist() == list(range(62))


def test_spawned_workers_resume_too(shards):
    pipe = share(chain(shards), 1, 0).map(label_of).batch(8)
    first = StatefulDataLoader(pipe, None, num_workers=1, collate_fn=list)
    next(iter(first))
    second = StatefulDataLoader(pipe, None, num_workers=1, collate_fn=list, multiprocessing_context="spawn")
    second.load_state_dict(first.state_dict())
    assert [label for batch in second for label in batch] == list(range(8, 62))


def test_a_chain_resumes_by_itself_from_json_and_a_stored_state_keeps_its_samples(shards):
    first, second = (CHAINS["samples"](shards).map(label_of) for _ in "ab")
    items = iter(first)
    list(islice(items, 27))
    state = json.loads(json.dumps(first.state_dict()))
    assert state == {
        "version": 1,
        "layout": ["5 files (names f9c1f0f1)", "62 samples", "share 1 of 2"],
        "orders": [[False, None, 0, 0, 10_000], [True, None, 0, 0, 10_000]],
        "done": 27,
    }
    second.load_state_dict(state)
    assert list(second) == list(items) == [56, 18, 15, 33]
    assert len(list(second)) == 31


def test_a_state_of_another_share_or_other_data_is_refused(shards, tmp_path):
    state = share(chain(shards), 2, 0).state_dict()
    for other in (share(chain(shards), 2, 1), share(chain(write_shards(tmp_path / "other", [62])), 2, 0)):
        other.load_state_dict(state)
        with pytest.raises(DataError, match="same data, rank, world size and workers"):
            list(other)


def test_pipes_that_cannot_resume_do_not_claim_to(shards):
    members = FileOpener(FileLister(shards), "b").load_from_tar()
    for pipe in (members, IterableWrapper(range(3))):
        assert not hasattr(DataLoader(pipe).dataset, "state_dict")
    with pytest.raises(TypeError, match="no state"):
        members.state_dict()
