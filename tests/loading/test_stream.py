"""`stream()`, `epoch`, `stats()`, and the habits of training loops."""

import time
import warnings
from collections import Counter
from itertools import islice

import pytest
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from streamdata import DataError, DataWarning, Field, Loader, Order, mix, open_dataset
from streamdata.loading import stats
from tests.loading.test_resume import epoch_of, restored, saved, single
from tests.support.ranks import AUGMENT, labels, loaders
from tests.support.server import Server
from tests.support.shards import write, write_shards


def streamed(loader, steps):
    return [label for (batch,) in islice(loader.stream(), steps) for label in batch.tolist()]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_is_one_epoch_after_another_and_a_new_one_goes_on(shards, workers):
    loader = single(shards, num_workers=workers)
    expected = [label for epoch in range(4) for label in epoch_of(shards, epoch)]
    assert streamed(loader, 8) + streamed(loader, 4) + streamed(loader, 3) == expected[:150]
    [resumed] = restored(loaders(open_dataset(shards), 5, 1), loader.state_dict())
    assert streamed(resumed, 6) == expected[150:180]
    assert labels([loader]) + streamed(loader, 6) == expected[150:]


def test_epoch_is_that_of_the_batch_in_hand_or_else_the_next(shards):
    loader = single(shards)
    assert (loader.epoch, [loader.epoch for _ in loader], loader.epoch) == (0, [0] * 6, 1)
    assert [loader.epoch for _ in islice(loader.stream(), 7)] == [1] * 6 + [2]
    loader.set_epoch(9)
    assert loader.epoch == 9


def test_a_running_stream_follows_a_loaded_state_and_a_chosen_epoch(shards):
    loader = single(shards, num_workers=2)
    stream = loader.stream()
    next(stream)
    state, second = loader.state_dict(), next(stream)[0].tolist()
    loader.load_state_dict(state)
    assert next(stream)[0].tolist() == second
    loader.set_epoch(5)
    assert next(stream)[0].tolist() == epoch_of(shards, 5)[:10]
    assert (loader.state_dict()["epoch"], loader.state_dict()["samples_delivered"]) == (5, 10)


def test_a_stream_without_batches_is_an_error_not_a_hang(shards):
    with pytest.raises(DataError, match="do not fill a global batch"):
        next(Loader(open_dataset(shards), 99).stream())


@pytest.mark.parametrize(("steps", "set_epoch", "epoch", "skipped"), [(2, None, 0, 20), (2, 0, 0, 20), (6, 0, 0, 60)])
def test_looking_at_one_batch_does_not_lose_a_restored_position(shards, steps, set_epoch, epoch, skipped):
    first = single(shards)
    labels([first], steps)
    [loader] = restored([single(shards)], first.state_dict())
    next(iter(loader))
    if set_epoch is not None:
        loader.set_epoch(set_epoch)
    assert labels([loader]) == epoch_of(shards, epoch)[skipped:]


def test_taking_the_same_first_batch_again_and_again_gets_one_warning(shards):
    loader, evaluation = single(shards), single(shards, shuffle=False)
    with pytest.warns(DataWarning, match=r"loader\.stream\(\)") as caught:
        assert len({tuple(labels([loader], 1)) for _ in range(5)}) == 1
    assert len(caught) == 1
    for epoch in range(5):
        labels([evaluation], 1)
        (loader := single(shards) if not epoch else loader).set_epoch(epoch)
        labels([loader], 1)


@pytest.mark.fork
def test_stats_count_what_was_delivered(tmp_path):
    folder = write_shards(tmp_path / "data", [10, 10], bad={3})
    write(folder / "sizes.json", '{"00000.tar": 10, "00001.tar": 10}')
    fields = (Field("image", AUGMENT), Field("text", lambda text: time.sleep(0.01) or text))
    with Server(folder) as server:
        loader = Loader(open_dataset(f"{server.url}/{{00000..00001}}.tar"), 8, fields=fields, shuffle=False)
        assert not any(loader.stats().values())
        list(loader), list(loader)
    found, size = loader.stats(), sum(path.stat().st_size for path in folder.glob("*.tar"))
    assert (found["batches"], found["samples"], found["bad"], found["bytes_downloaded"]) == (6, 38, 2, size)
    assert 40 * 1500 < found["bytes_read"] < 2 * size
    assert found["transform_seconds"] >= 0.38 and found["wait_seconds"] >= 0.19
    assert all(type(value) in (int, float) and value > 0 for value in found.values())


@pytest.mark.parametrize(("waited", "lines"), [(0.3, 0), (0.4, 1)])
def test_a_caller_that_keeps_waiting_is_told_once_which_stage_is_slowest(caplog, monkeypatch, waited, lines):
    totals = stats.Stats(has_workers=True)
    for second in range(300):
        monkeypatch.setattr(time, "perf_counter", lambda second=second: second)
        usage = stats.Usage()
        usage.update(wait_seconds=waited, read_seconds=2, decode_seconds=1)
        totals.add_batch(usage, is_first=second == 0)
    assert len(caplog.messages) == lines
    assert all(
        "40% of the last 60 s. The slowest stage is read. Try faster storage" in line for line in caplog.messages
    )


def test_a_loader_built_before_the_process_group_follows_it(shards, monkeypatch):
    early, alone = single(shards), Loader(open_dataset(shards), 10, fields=("label",), num_workers=0)
    measured = Loader(open_dataset(shards), 10)
    assert len(measured) == len(early) == 6
    expected = labels(loaders(open_dataset(shards), 10, 2)[1:])
    for name, value in {"is_initialized": True, "get_rank": 1, "get_world_size": 2}.items():
        monkeypatch.setattr(dist, name, lambda *_, value=value: value)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert (labels([alone]), len(alone), len(early)) == (expected, 3, 6)
    for _ in range(2):
        with pytest.raises(DataError, match="was 6 before there was a process group, and is 3"):
            list(measured)


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    """Their labels are 0 to 19, 100 to 108, and 200 to 230."""
    folder = tmp_path_factory.mktemp("three")
    return [write_shards(folder / str(n), counts, first=100 * n) for n, counts in enumerate([[9, 11], [9], [15, 16]])]


mixes = st.dictionaries(st.integers(0, 2), st.integers(1, 5), min_size=2)
phases = st.lists(st.tuples(mixes, st.sampled_from([12, 36, 60]), st.integers(0, 14)), min_size=2, max_size=4)


@given(phases, st.sampled_from([Order("random"), Order(lanes=2, window=4)]))
def test_when_the_mix_changes_each_source_goes_on_from_where_it_was(three, phases, order):
    state, delivered = None, []
    for weights, length, steps in phases:
        data = mix([open_dataset(three[number]) for number in weights], weights=list(weights.values()), length=length)
        [loader], [again] = (loaders(data, 4, 1, shuffle=order) for _ in range(2))
        if state:
            loader.load_state_dict(state, allow_new_mix=True)
        again.load_state_dict(saved([loader]))
        own = streamed(loader, steps)
        assert streamed(again, steps) == own
        for step in range(steps):
            delivered += own[4 * step : 4 * step + 4]
            for first, size in [(0, 20), (100, 9), (200, 31)]:
                counts = Counter(delivered)
                turns = [counts[label] for label in range(first, first + size)]
                assert max(turns) - min(turns) <= 1
        state = saved([loader])


def test_a_new_mix_takes_its_new_shares_and_must_be_asked_for(three):
    a, b, c = map(open_dataset, three)
    [first] = loaders(mix([a, b], weights=[1, 1], length=400), 10, 1)
    labels([first], 3)
    [second] = loaders(mix([c, a], weights=[9, 1], length=400), 10, 1)
    with pytest.raises(DataError, match="allow_new_mix=True"):
        second.load_state_dict(first.state_dict())
    second.load_state_dict(first.state_dict(), allow_new_mix=True)
    assert Counter(label // 100 for label in labels([second])) == {2: 333, 0: 37}
    with pytest.raises(DataError, match="other data"):
        Loader(c).load_state_dict(first.state_dict(), allow_new_mix=True)
    with pytest.raises(DataError, match="allow_new_mix needs random or quasi_random order"):
        Loader(mix([a, b]), shuffle=False).load_state_dict(Loader(a, shuffle=False).state_dict(), allow_new_mix=True)
