from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamdata import Order
from streamdata.order.cycles import Layout
from streamdata.order.hashing import hash_words, uniform
from streamdata.order.locality import blocks_held, nodes_per_block
from streamdata.order.plan import Plan
from streamdata.order.settings import Shuffle, default_lanes, default_window
from streamdata.order.stand_ins import candidates_for
from streamdata.order.steps import Steps

shard_counts = st.lists(st.integers(0, 40), min_size=1, max_size=12).filter(any)


def plan_of(counts, kind="quasi_random", lanes=1, window=None, epoch=0, seed=0):
    shuffle = Shuffle(kind, seed, (lanes,), (window or sum(counts),))
    return Plan([Layout(np.array(counts))], [sum(counts)], shuffle, epoch)


@given(shard_counts, st.integers(1, 20), st.integers(1, 100), st.integers(0, 3))
def test_lanes_and_windows_visit_each_sample_once(counts, lanes, window, epoch):
    samples = plan_of(counts, lanes=lanes, window=window, epoch=epoch).samples(np.arange(sum(counts)))
    assert sorted(samples) == list(range(sum(counts)))


@given(st.lists(st.tuples(shard_counts, st.integers(1, 150), st.integers(1, 5)), min_size=1, max_size=3))
def test_in_a_mix_samples_come_again_only_after_all_have_had_their_turn(sources):
    counts, quotas, lanes = zip(*sources)
    layouts, shuffle = [Layout(np.array(c)) for c in counts], Shuffle("quasi_random", 1, lanes, (7,) * len(lanes))
    run = np.concatenate([Plan(layouts, quotas, shuffle, epoch).samples(np.arange(sum(quotas))) for epoch in range(4)])
    first = 0
    for size, quota in zip(map(sum, counts), quotas):
        own = run[(first <= run) & (run < first + size)].tolist()
        assert len(own) == 4 * quota
        assert all(len(set(turn := own[at : at + size])) == len(turn) for at in range(0, len(own), size))
        first += size


@pytest.mark.parametrize(
    ("kind", "lanes", "expected"),
    [
        ("random", 1, [177, 127, 13, 186, 209, 147, 78, 37, 15, 107, 115, 81]),
        ("quasi_random", 4, [88, 99, 79, 45, 49, 37, 152, 140, 148, 205, 215, 204]),
        ("partition", 2, [219, 51, 189, 149, 133, 182, 201, 89, 190, 26, 114, 72]),
    ],
)
def test_the_order_is_pinned_because_saved_states_rely_on_it(kind, lanes, expected):
    plan = plan_of([50, 7, 0, 43, 100, 31], kind, lanes, window=20 if kind == "quasi_random" else None, epoch=3, seed=5)
    assert plan.samples(plan.positions(Steps(231, 6, 2, True), 9, range(2))).tolist() == expected


def test_the_order_of_a_mix_is_pinned():
    layouts = [Layout(np.array(counts)) for counts in ([30, 30, 40], [9], [25, 26])]
    plan = Plan(layouts, [70, 25, 40], Shuffle("quasi_random", 5, (4, 1, 2), (30, 9, 10)), epoch=2)
    assert plan.samples(plan.positions(Steps(135, 12, 1, True), 7, range(1))).tolist() == [
        65,
        137,
        63,
        104,
        0,
        140,
        105,
        116,
        33,
        57,
        101,
        58,
    ]


def test_random_numbers_for_augmentation_are_pinned():
    assert uniform(hash_words(4, 0, 1, 0, np.array([77])), 2, stream=1).tolist() == [
        [0.8553952500876533, 0.2790416344820392]
    ]


def test_a_rank_keeps_to_its_own_shards():
    plan, steps = plan_of([100] * 64, lanes=4, window=100), Steps(6400, 8, 4, True)
    shards = [
        {s // 100 for step in range(len(steps)) for s in plan.samples(plan.positions(steps, step, range(r, r + 1)))}
        for r in range(4)
    ]
    assert list(map(len, shards)) == [16] * 4
    assert len(set().union(*shards)) == 64


def test_a_lane_needs_one_shard_at_a_time_and_the_next():
    plan, steps = plan_of([100] * 67, lanes=4, window=100), Steps(6700, 8, 4, True)
    assert {len(held) for held in blocks_held(plan, steps, range(1), ahead=3)} == {1, 2}


@pytest.mark.parametrize(("nodes", "lanes", "factor"), [(4, 8, 1.0), (2, 1, 2.0), (3, 8, 1.25)])
def test_the_predicted_download_factor_counts_shared_lanes(nodes, lanes, factor):
    plan = plan_of([1000] * 128, lanes=lanes, window=1000)
    assert nodes_per_block(plan, Steps(128_000, 12, 2 * nodes, True), ranks_per_node=2) == factor


def test_stand_ins_come_from_the_window_and_from_outside_the_batch_first():
    plan = plan_of([10] * 8, lanes=2, window=10)
    window = set(range(first := int(plan.samples(np.array([3]))[0]) // 10 * 10, first + 10))
    taken = set(sorted(window)[:7])
    order = list(candidates_for(plan, np.array([3]), taken, lambda samples: samples < 0)[0].near)
    assert (set(order[:3]), set(order[3:10])) == (window - taken, taken)
    assert Counter(order) == Counter(range(80))
    assert order[:4] == [49, 47, 48, 46]  # Saved states rely on these.


def test_defaults_follow_the_number_of_shards():
    assert [default_lanes(shards) for shards in (1, 31, 32, 332, 6704, 500_000)] == [1, 1, 2, 16, 128, 128]
    assert default_window(3_320_000, 332, 16) == 20_000
    assert default_window(67_040_000, 6704, 128) == 10_000


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"kind": "quasi"}, "quasi_random"), ({"lanes": 0}, "at least 1"), ({"kind": "random", "window": 5}, "quasi")],
)
def test_a_meaningless_order_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        Order(**settings)
