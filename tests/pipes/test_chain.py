import json
import os
import subprocess
import sys
from collections import Counter

import pytest
import torch
from torch.utils.data import DataLoader, IterDataPipe

from streamdata import DataError, apply_transform, build_datapipe, build_preprocess
from streamdata.datasets import reading
from streamdata.pipes import SHARDING_PRIORITIES, FileLister, FileOpener
from tests.support.ranks import ROOT, torchrun
from tests.support.readers import chain
from tests.support.shards import jpeg, write, write_shards

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:`shuffle=True` was set")


def label_of(item):
    return int(item[".cls"].read())


def is_even(item):
    return int(item["__key__"][-1]) % 2 == 0


def is_text(member):
    return member[0].endswith(".txt")


def read_member(member):
    return member[0], member[1].read()


def share(pipe, world, rank):
    pipe = pipe.sharding_filter()
    pipe.apply_sharding(world, rank, sharding_group=SHARDING_PRIORITIES.DISTRIBUTED)
    return pipe


def loaded(pipe, seed=0, **options):
    return list(DataLoader(pipe.map(label_of), None, generator=torch.Generator().manual_seed(seed), **options))


ORACLE = """
import json, sys
{first}
import torchdata.datapipes.iter as theirs
import streamdata.pipes as ours
results = []
for pipes in (theirs, ours):
    paths = lambda: pipes.FileLister([sys.argv[1]], "*.tar", recursive=True)
    members = lambda: pipes.FileOpener(paths(), mode="b").load_from_tar(length=62)
    shared = members().webdataset().sharding_filter()
    shared.apply_sharding(3, 1, sharding_group=ours.SHARDING_PRIORITIES.DISTRIBUTED)
    show = lambda item: {{name: value if name == "__key__" else value.read().hex() for name, value in item.items()}}
    files = [(path, stream.read().hex()) for path, stream in members()]
    results.append([files, *map(show, members().webdataset()), *map(show, shared)])
print(json.dumps(results))
"""


@pytest.mark.parametrize("first", ["", "import streamdata.pipes"])
def test_items_are_what_torchdata_09_gave_and_both_can_be_imported(shards, first):
    if not (peer := ROOT / ".peers/torchdata09").is_dir():
        pytest.skip("needs torchdata 0.9, which scripts/test installs")
    if f"cp3{sys.version_info.minor}-" not in next(peer.glob("torchdata-*/WHEEL")).read_text():
        pytest.skip("torchdata 0.9 was installed for another version of Python")
    command = [sys.executable, "-c", ORACLE.format(first=first), shards]
    theirs, ours = json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(peer)}))
    assert len(theirs) == 1 + 62 + 21
    assert ours == theirs


def test_len_is_the_real_count_and_then_this_ranks_share(shards):
    samples = FileOpener(FileLister([shards], "*.tar"), mode="b").load_from_tar(length=999).webdataset()
    assert (len(samples), len(samples.shuffle())) == (62, 62)
    for rank, count in enumerate([21, 21, 20]):
        pipe = share(samples.shuffle(), 3, rank).map(label_of)
        assert isinstance(pipe, IterDataPipe)
        assert len(pipe) == len(list(pipe)) == count
        assert len(pipe.batch(4)) == len(list(pipe.batch(4))) == -(-count // 4)
    with pytest.raises(TypeError, match="no length"):
        len(samples.filter(is_even).shuffle())


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize(
    "build",
    [
        lambda at, rank: share(chain(at).shuffle(), 2, rank),
        lambda at, rank: share(chain(at), 2, rank).shuffle(buffer_size=7),
        lambda at, rank: share(chain(at).shuffle().map(dict), 2, rank),
        lambda at, rank: (
            FileOpener(share(FileLister(at).shuffle(), 2, rank), "b").load_from_tar().webdataset().shuffle()
        ),
        lambda at, rank: share(FileOpener(FileLister(at).shuffle(), "b").load_from_tar().webdataset(), 2, rank),
    ],
)
def test_with_a_seed_for_each_rank_every_sample_still_comes_once(shards, build, workers):
    """The classic recipe shuffled by that seed before it sharded, so that ranks overlapped."""
    shares = [loaded(build(shards, rank), seed=rank, num_workers=workers) for rank in range(2)]
    assert sorted(shares[0] + shares[1]) == list(range(62))
    assert shares[0] != sorted(shares[0])


def test_a_filter_before_the_shuffle_changes_none_of_that(shards):
    shares = [loaded(share(chain(shards).filter(is_even).shuffle(), 2, rank), seed=rank) for rank in range(2)]
    assert sorted(shares[0] + shares[1]) == list(range(0, 62, 2))


def test_the_dataloaders_seed_only_reorders_and_set_epoch_deals_anew(shards):
    pipe = share(chain(shards).shuffle(), 2, 0)
    first = loaded(pipe, seed=1)
    pipe.set_epoch(0)
    second = loaded(pipe, seed=2)
    assert first != second and set(first) == set(second)
    pipe.map(label_of).batch(2).set_epoch(1)
    assert set(loaded(pipe, seed=1)) != set(first)
    assert set(loaded(share(chain(shards).shuffle(seed=5), 2, 0))) != set(first)


@pytest.mark.parametrize(
    "options",
    [None, {}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "spawn"}],
)
def test_without_set_epoch_each_pass_is_the_next_epoch(shards, options):
    def share_in(epoch):
        fresh = share(chain(shards).shuffle(), 2, 0)
        fresh.set_epoch(epoch)
        return set(map(label_of, fresh))

    pipe = share(chain(shards).shuffle(), 2, 0).map(label_of)
    next(iter(pipe))  # A look moves nothing.
    passes = pipe if options is None else DataLoader(pipe, None, **options)
    assert [set(passes) for _ in range(3)] == [share_in(epoch) for epoch in range(3)]
    pipe.set_epoch(7)
    assert [set(passes) for _ in range(2)] == [share_in(7), share_in(8)]
    assert share_in(0) != share_in(1)


@pytest.mark.fork
@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
def test_a_short_pass_with_many_bad_samples_stops_at_its_end(tmp_path, options):
    def loader(bad):
        pipe = chain(write_shards(tmp_path / str(bad), [40], bad=range(bad))).shuffle().sharding_filter()
        return DataLoader(pipe.map(apply_transform).map(len), None, **options)

    with pytest.raises(DataError, match="of the epoch's 40 samples were bad"):
        list(loader(30))
    few = loader(19)
    assert [len(list(few)) for _ in range(3)] == [21] * 3


def test_dataloaders_shuffle_switches_it_on_and_off(shards):
    assert loaded(chain(shards).shuffle(), shuffle=False) == list(range(62))
    shuffled = loaded(chain(shards).sharding_filter(), shuffle=True, num_workers=2)
    assert shuffled != sorted(shuffled) == list(range(62))


def test_shards_are_shuffled_too(tmp_path):
    """The classic recipe's buffer only ever held the first shards at the start."""
    first = loaded(chain(write_shards(tmp_path, [10] * 30)).shuffle(buffer_size=10))[:20]
    assert len({label // 10 for label in first}) > 10


def test_64_consumers_read_each_byte_once(tmp_path, monkeypatch):
    """In the classic recipe each of them read every tar."""
    folder, reads, real = write_shards(tmp_path, [32] * 4), Counter(), reading.read_spans
    monkeypatch.setattr(
        reading, "read_spans", lambda spans, **k: reads.update((f.name, at) for f, at, _ in spans) or real(spans, **k)
    )
    assert sum(len(list(share(chain(folder).shuffle(), 64, rank))) for rank in range(64)) == 128
    assert (len(reads), set(reads.values())) == (3 * 128, {1})


def test_build_datapipe_works_under_fork_and_spawn_and_outlives_a_bad_image(tmp_path, start_method):
    write_shards(tmp_path / "mine", [9, 8], bad={4})
    pipes = [build_datapipe(tmp_path, "mine", build_preprocess(8), str.upper, True, 2, rank) for rank in range(2)]
    batches = [batch for workers, pipe in zip((2, 0), pipes) for batch in DataLoader(pipe, 4, num_workers=workers)]
    assert {images.shape[1:] for images, _, _ in batches} == {(3, 8, 8)}
    assert sorted(text for _, texts, _ in batches for text in texts) == sorted(
        f"CAPTION {n}" for n in range(17) if n != 4
    )


@pytest.mark.slow
def test_in_a_process_group_sharding_is_automatic_unless_it_is_explicit(shards):
    assert torchrun(2, "-m", "tests.programs.pipes_in_a_group", shards).stdout.count("finished") == 2


def test_apply_transform_gives_the_triple_even_after_the_streams_were_read(shards):
    item = next(iter(chain(shards)))
    assert item[".jpg"].read() == jpeg(0)
    assert apply_transform(item, lambda image: image.mode, len) == ("RGB", 9, f"{shards}/00000.tar/000000")


def test_an_exception_in_a_mapped_function_and_too_many_bad_samples_do_end_the_run(tmp_path):
    samples = chain(write_shards(tmp_path, [1100], bad=range(0, 1100, 10)))
    with pytest.raises(TypeError):
        list(samples.map(abs))
    with pytest.raises(DataError, match="were bad"):
        list(samples.map(apply_transform))


def test_members_can_be_mapped_and_filtered_before_they_are_grouped(shards):
    members = FileOpener(FileLister(shards), mode="b").load_from_tar()
    assert next(iter(members.filter(is_text).map(read_member).webdataset())) == {
        "__key__": f"{shards}/00000.tar/000000",
        ".txt": b"caption 0",
    }


def test_files_of_any_kind_can_be_listed_and_opened(tmp_path):
    paths = [str(write(tmp_path / name, name)) for name in ("2.txt", "10.TXT", "deep/1.txt", "x.md")]
    assert list(FileLister(tmp_path, "*.txt")) == paths[:2]
    assert [(path, stream.read()) for path, stream in FileOpener(paths[2:])] == list(
        zip(paths[2:], ["deep/1.txt", "x.md"])
    )
