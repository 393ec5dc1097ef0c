"""A state from within an epoch of buckets gives each remaining sample once, or is refused, whatever has changed."""

import json
import re
from collections import Counter
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamdata import AspectBuckets, DataError, mix, open_dataset
from streamdata.cli.main import main
from streamdata.schedule.buckets import sorted_steps
from tests.loading.test_buckets import FILES, LANES, ranks_of, true_size, write_columns, write_data
from tests.loading.test_resume import saved
from tests.support.ranks import labels

pytestmark = pytest.mark.filterwarnings("ignore::streamdata.DataWarning")

OPTIONS = {"fields": ("label", "index", "image"), "drop_last": False}


@pytest.fixture(params=["small global batch", "large global batch"])
def is_large(request, monkeypatch):
    """Past a global batch of 512, no rank knows all that a chunk has left. Here that begins at 3."""
    if request.param == "large global batch":
        monkeypatch.setattr(sorted_steps, "_LARGEST_BATCH_THAT_IS_ALL_SHARED", 2)
        monkeypatch.setattr(sorted_steps, "_WIDEST_GROUP", 2)
        monkeypatch.setattr(sorted_steps, "SHARED_COLUMNS", 2)
    return request.param == "large global batch"


def begun(data, steps=9, batch_size=2, **options):
    ranks = ranks_of(data, batch_size, 2, **OPTIONS | options)
    return labels(ranks, steps), saved(ranks)


def resume(state, data, batch_size=2, allow_new_mix=False, **options):
    ranks = ranks_of(data, batch_size, 2, **OPTIONS | options)
    for rank in ranks:
        rank.load_state_dict(state, allow_new_mix=allow_new_mix)
    return ranks


def store_sizes(folder):
    assert main(["index", str(folder), "--store", "--image-sizes", "--workers", "1"]) == 0


def nearly_true_size(number):
    width, height = true_size(number)
    return 100 * width + number * 7 % 11, 100 * height


@pytest.mark.parametrize("change", ["index stored", "index removed", "columns added"])
def test_an_epoch_keeps_the_sizes_that_it_began_with(tmp_path, is_large, change):
    folder = write_data(tmp_path, 4, 50)
    if change != "columns added":
        write_columns(folder, 50, nearly_true_size)
    if change == "index removed":
        store_sizes(folder)
    whole, _ = begun(open_dataset(folder), None)
    before, state = begun(open_dataset(folder))

    if change == "index stored":
        store_sizes(folder)
    elif change == "index removed":
        (folder / "streamdata.index").unlink()
    else:
        write_columns(folder, 50, nearly_true_size)
    assert begun(open_dataset(folder), None)[0] != whole
    assert before + labels(resume(state, open_dataset(folder))) == whole


@pytest.mark.parametrize("change", ["other columns", "no columns", "other images"])
@pytest.mark.parametrize("batch_size", [2, 5])
def test_when_the_sizes_have_changed_each_sample_comes_once_or_the_state_is_refused(
    tmp_path, is_large, change, batch_size
):
    folder = write_data(tmp_path, 4, 50)
    if change != "other images":
        write_columns(folder, 50, nearly_true_size)
    before, state = begun(open_dataset(folder))
    if change == "other images":
        write_data(folder, 4, 50, image_of=lambda number: FILES[number // 2 % 9])
    elif change == "other columns":
        write_columns(folder, 50, lambda number: nearly_true_size(number + 3))
    else:
        for path in folder.glob("*.parquet"):
            path.unlink()

    if is_large:
        with pytest.raises(DataError, match="cannot be sorted the same way again"):
            resume(state, open_dataset(folder), batch_size)
        return
    ranks = resume(state, open_dataset(folder), batch_size)
    before += labels(ranks, 4)
    assert sorted(before + labels(resume(saved(ranks), open_dataset(folder), 3))) == list(range(200))


@pytest.mark.parametrize("shuffle", [True, False, LANES], ids=["random", "sequential", "lanes"])
@pytest.mark.parametrize("is_mix", [False, True])
def test_after_a_shard_is_lost_every_other_sample_comes_once(tmp_path, shuffle, is_mix):
    def opened(**options):
        data = open_dataset(folder, **options)
        return mix([data[:70], data[70:]]) if is_mix else data

    folder = write_data(tmp_path, 4, 50)
    before, state = begun(opened(), shuffle=shuffle)
    (folder / "00001.tar").unlink()
    after = labels(resume(state, opened(skip_shards={"00001.tar": 50}), shuffle=shuffle))
    assert sorted(label for label in before + after if label // 50 != 1) == [*range(50), *range(100, 200)]


def test_a_shard_that_comes_back_changes_no_other_samples_step(tmp_path, is_large):
    folder = write_data(tmp_path, 4, 50)
    whole, _ = begun(open_dataset(folder, skip_shards=["00001.tar"]), None)
    before, state = begun(open_dataset(folder, skip_shards=["00001.tar"]))
    after = labels(resume(state, open_dataset(folder)))
    assert before + [label for label in after if label // 50 != 1] == whole


def test_with_stored_sizes_a_lost_shard_changes_no_other_samples_step(tmp_path, is_large):
    folder = write_data(tmp_path, 4, 50)
    store_sizes(folder)
    whole, _ = begun(open_dataset(folder), None)
    before, state = begun(open_dataset(folder))
    (folder / "00001.tar").unlink()
    after = labels(resume(state, open_dataset(folder, skip_shards=["00001.tar"])))
    assert after == [label for label in whole[len(before) :] if label // 50 != 1]


@pytest.mark.parametrize("is_large", ["large global batch"], indirect=True)
def test_a_lost_shard_is_refused_only_if_the_begun_steps_need_it_and_the_advice_works(tmp_path, is_large):
    folder = write_data(tmp_path, 6, 100)
    before, state = begun(open_dataset(folder), shuffle=False)
    after = labels(resume(state, open_dataset(folder, skip_shards=["00005.tar"]), shuffle=False))
    assert sorted(before + after) == list(range(500))

    without_first = open_dataset(folder, skip_shards=["00000.tar"])
    with pytest.raises(DataError, match=r"00000\.tar gave are gone") as raised:
        resume(state, without_first, shuffle=False)
    step, skipped = map(int, re.search(r"seek\((\d+), epoch=0\).*skips (\d+)", str(raised.value)).groups())
    ranks = ranks_of(without_first, 2, 2, shuffle=False, **OPTIONS)
    for rank in ranks:
        rank.seek(step, epoch=0)
    assert sorted(labels(ranks)) == list(range(len(before) + skipped, 600))


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    """Their labels start at 0, 1000 and 2000."""
    folder = tmp_path_factory.mktemp("three")
    return [open_dataset(write_data(folder / str(n), 2 + n, 40, first=1000 * n)) for n in range(3)]


def streamed(ranks, steps):
    return labels([islice(rank.stream(), steps) for rank in ranks])


phases = st.tuples(st.dictionaries(st.integers(0, 2), st.integers(1, 4), min_size=2), st.integers(1, 30))


@settings(max_examples=25)
@given(st.lists(phases, min_size=1, max_size=3), st.sampled_from([True, LANES]))
def test_however_often_the_mix_changes_no_sample_is_skipped_or_repeated(three, phases, shuffle):
    state, seen = None, []
    for weights, steps in phases:
        data = mix([three[number] for number in weights], weights=list(weights.values()), length=120)
        ranks = ranks_of(data, 2, 2, shuffle=shuffle, **OPTIONS)
        for rank in ranks if state else ():
            rank.load_state_dict(state, allow_new_mix=True)
        seen += streamed(ranks, steps)
        state = saved(ranks)

    # Each source by itself now gives what it still owes, up to a whole number of cycles.
    for number in {number for weights, _ in phases for number in weights}:
        own = [label for label in seen if label // 1000 == number]
        size = len(three[number])
        cycles = len(own) // size + 3
        alone = mix([three[number]], length=1000)
        [rank] = ranks_of(alone, 1, 1, shuffle=shuffle, **OPTIONS)
        rank.load_state_dict(state, allow_new_mix=True)
        [plain] = ranks_of(alone, 1, 1, shuffle=shuffle, fields=("label",), image_transform=None)
        plain.load_state_dict(rank.state_dict())
        own += streamed([plain], cycles * size - len(own))
        assert Counter(own) == dict.fromkeys(range(1000 * number, 1000 * number + size), cycles)


@pytest.mark.parametrize("is_large", ["large global batch"], indirect=True)
def test_with_a_large_global_batch_a_dataset_leaves_the_mix_by_a_weight_of_0(three, is_large):
    first, second, _ = three
    before, state = begun(mix([first, second], weights=[1, 1], length=160))
    with pytest.raises(DataError, match="with a weight of 0"):
        resume(state, first, allow_new_mix=True)
    own = [label for label in before if label < 1000]
    length = len(before) + len(first) - len(own)
    ranks = resume(state, mix([first, second], weights=[1, 0], length=length), allow_new_mix=True)
    own += labels(ranks, 3)
    own += labels(resume(saved(ranks), mix([first], length=length), allow_new_mix=True))
    assert sorted(own) == list(range(80))


def test_a_state_of_version_2_resumes_where_it_was(tmp_path):
    data = open_dataset(write_data(tmp_path, 4, 50))
    whole, _ = begun(data, None)
    before, state = begun(data)
    source, _ = json.loads(state["data"])
    sorting = {"sorting": ["'image' with exif_orientation=False", [[0, 4]]]}
    ranks = resume(state | {"version": 2, "data": json.dumps([source, sorting])}, data)
    before += labels(ranks, 5)
    assert before + labels(resume(saved(ranks), data)) == whole


def test_a_damaged_sorting_is_refused(tmp_path):
    data = open_dataset(write_data(tmp_path, 1, 50))
    _, state = begun(data)
    source, sorting = json.loads(state["data"])
    for damage in [{"stretches": [[40, 4]]}, {"stretches": []}, {"left_over": [0, 48, "AA=="]}]:
        with pytest.raises(DataError, match="sorting is damaged"):
            resume(state | {"data": json.dumps([source, sorting | damage])}, data)


@pytest.mark.parametrize("step", [1, 64])
def test_buckets_past_the_largest_side_are_refused_before_they_are_listed(step):
    with pytest.raises(ValueError, match="A side is at most 16,384"):
        AspectBuckets(area=10**12, step=step, max_side=10**9)
