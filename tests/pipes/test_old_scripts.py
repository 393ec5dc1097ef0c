"""What scripts for torchdata 0.6 do to their pipes."""

from types import MethodType, SimpleNamespace

import pytest
from torch.utils.data import DataLoader, get_worker_info

from streamdata.pipes import SHARDING_PRIORITIES, FileLister
from tests.pipes.test_chain import is_even, label_of, share
from tests.support.readers import chain
from tests.support.shards import write_shards

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture
def patched_class(shards):
    kind = type(chain(shards))
    yield kind
    del kind.__len__


def test_a_patch_of_len_harms_no_other_pipe(shards, patched_class):
    patched_class.__len__ = lambda pipe: len(pipe.source_datapipe)
    assert len(chain(shards)) == 62
    assert len(FileLister(shards).shuffle()) == 5
    assert len(share(chain(shards), 2, 0).shuffle()) == 31
    with pytest.raises(TypeError, match="no length"):
        len(chain(shards).filter(is_even).shuffle())


def record_unless_default(pipe, count, number, sharding_group=SHARDING_PRIORITIES.DEFAULT):
    if sharding_group != SHARDING_PRIORITIES.DEFAULT:
        pipe.groups[sharding_group] = count, number
        pipe._update_num_of_instances()


@pytest.mark.fork
@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("patches", [False, True])
@pytest.mark.parametrize("numbering", [None, "rank first", "worker first"])
def test_each_sample_comes_once_however_the_filter_is_set(shards, workers, patches, numbering):
    def labels_of(rank):
        def count_workers_too(worker):
            ranks = sharded.num_of_instances
            sharded.num_of_instances *= get_worker_info().num_workers
            if numbering == "rank first":
                sharded.instance_id = sharded.instance_id * workers + worker
            else:
                sharded.instance_id += worker * ranks

        sharded = chain(shards).shuffle().sharding_filter()
        if patches:
            sharded.apply_sharding = MethodType(record_unless_default, sharded)
        sharded.apply_sharding(2, rank, sharding_group=SHARDING_PRIORITIES.DISTRIBUTED)
        assert len(sharded) == 31
        start = count_workers_too if numbering else None
        return list(DataLoader(sharded.map(label_of), None, shuffle=True, num_workers=workers, worker_init_fn=start))

    assert sorted(labels_of(0) + labels_of(1)) == list(range(62))


@pytest.mark.fork
@pytest.mark.parametrize("workers", [0, 2])
def test_a_job_without_a_group_is_sharded_as_its_launcher_says(shards, monkeypatch, workers):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    pipe = chain(shards).sharding_filter().map(label_of)
    assert sorted(DataLoader(pipe, None, num_workers=workers)) == list(range(1, 62, 2))


@pytest.mark.fork
@pytest.mark.parametrize("workers", [0, 2])
def test_the_classic_script_runs_with_its_import_changed(shared, tmp_path, patched_class, workers):
    source = (shared / "classic/loader.py.txt").read_text().replace("torchdata.datapipes.iter", "streamdata.pipes")
    script = {}
    exec(f"import torch\n{source}", script)
    write_shards(tmp_path / "cc3m/cc3m", [20, 1, 17])
    args = SimpleNamespace(
        data_root=str(tmp_path), data_name=["cc3m"], input_size=8, batch_size=4, num_workers=workers, pin_mem=False
    )
    loaders = [script["build_dataloader"](args, rank, 3, is_train=False) for rank in range(3)]
    texts = [text for loader in loaders for _, batch, _ in loader for text in batch]
    assert sorted(texts) == sorted(f"caption {number}" for number in range(38))
