"""Other ways in which people wrote the start of the chain."""

import pytest
from torch.utils.data import DataLoader
from torch.utils.data.datapipes.iter import IterableWrapper

from streamdata.pipes import SHARDING_PRIORITIES, FileLister, FileOpener
from tests.pipes.test_chain import is_text, label_of
from tests.support.readers import chain

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def wrapped(shards):
    return IterableWrapper(sorted(map(str, shards.iterdir())))


def labels_from(files, workers=0):
    return list(DataLoader(files.load_from_tar().webdataset().map(label_of), None, num_workers=workers))


@pytest.mark.parametrize(
    "files",
    [
        lambda shards: FileOpener(wrapped(shards).map(str).shuffle().sharding_filter(), mode="b"),
        lambda shards: FileOpener(FileLister(shards), mode="b", length=5).shuffle().sharding_filter(),
        lambda shards: FileLister(shards, non_deterministic=True).sharding_filter().open_files(mode="b"),
        lambda shards: FileOpener([f"{shards}/{{00000..00004}}.tar"], mode="b").sharding_filter(),
        lambda shards: FileOpener(str(shards), mode="b").sharding_filter(),
    ],
    ids=["torchs-pipes", "after-the-opener", "open_files", "a-range", "a-bare-path"],
)
def test_workers_give_each_sample_once(shards, files):
    assert sorted(labels_from(files(shards), workers=2)) == list(range(62))


def test_torchs_own_filter_can_be_told_its_rank_afterwards(shards):
    files = FileOpener(paths := wrapped(shards).sharding_filter(), mode="b")
    paths.apply_sharding(2, 1, sharding_group=SHARDING_PRIORITIES.DISTRIBUTED)
    assert labels_from(files) == list(range(20, 38))


@pytest.mark.parametrize("step", ["shuffle", "sharding_filter"])
def test_a_step_that_cannot_be_followed_is_refused(shards, step):
    with pytest.raises(TypeError, match=r"sharding_filter\(\) last"):
        FileOpener(getattr(wrapped(shards), step)().map(str), mode="b")


def test_after_a_filter_on_members_there_is_no_false_length(shards):
    assert len(chain(shards)) == 62
    with pytest.raises(TypeError, match="no length"):
        len(FileOpener(FileLister(shards), mode="b").load_from_tar().filter(is_text).webdataset())
