import doctest

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import streamdata.order.reordering
from streamdata.order.cycles import Layout
from streamdata.order.hashing import hash_words
from streamdata.order.plan import Plan
from streamdata.order.reordering import IN_TURN
from streamdata.order.settings import Shuffle
from streamdata.schedule.buckets.sorted_steps import SortedSteps, Stretch


def plan_of(length, lanes):
    counts = np.diff(np.linspace(0, length, 17).astype(int))
    return Plan([Layout(counts)], [length], Shuffle("quasi_random", 1, (lanes,), (50,)), epoch=0)


def measure(samples):
    return (hash_words(samples) % 97).astype(float)


def in_order_of_delivery(order):
    chunks = order.chunks
    parts = []
    place = chunks.start
    while place < chunks.tail_start:
        parts.append(order.sorted_chunk(chunks.around(place), order.all_groups).positions.ravel())
        place += len(parts[-1])
    return np.concatenate([*parts, order.tail()])


@given(
    st.integers(16, 2500), st.integers(1, 5), st.lists(st.tuples(st.integers(1, 70), st.integers(1, 300)), max_size=4)
)
def test_every_position_comes_once_however_often_the_global_batch_changes(length, lanes, runs):
    plan = plan_of(length, lanes)
    stretches = []
    delivered = []
    for global_batch, count in [*runs, (7, length)]:
        stretches.append(Stretch(len(delivered), global_batch))
        order = SortedSteps(plan, tuple(stretches), measure)
        if len(delivered) + count > order.chunks.tail_start:  # The tail is one step, and ends the epoch.
            count = length
        delivered += in_order_of_delivery(order)[:count].tolist()
        assert max(delivered) < order.chunks.frontier(len(delivered))
    assert sorted(delivered) == list(range(length))


def test_a_column_keeps_its_lane_and_a_group_can_be_sorted_alone():
    order = SortedSteps(plan_of(100_000, 4), [Stretch(0, 280)], measure)
    steps = order.chunks.around(30_000)
    whole = order.sorted_chunk(steps, order.all_groups)
    assert (whole.positions % 4 == np.arange(280) // 70).all()
    assert whole.measures.std(axis=1).max() < 0.1 * whole.measures.std()
    some = order.sorted_chunk(steps, np.array([2, 7]))
    assert (some.positions == whole.positions[:, some.columns]).all()


def test_the_order_is_pinned_because_saved_states_rely_on_it():
    order = SortedSteps(plan_of(1003, 2), [Stretch(0, 6), Stretch(30, 4)], measure)
    positions = in_order_of_delivery(order)
    assert [*positions[:8], *positions[-4:]] == [276, 100, 181, 233, 114, 105, 175, 221, 982, 687, 701, 1002]


@given(st.lists(st.tuples(st.integers(0, 30), st.randoms(use_true_random=False)), min_size=1, max_size=5))
def test_a_reordering_puts_what_was_taken_first_however_often_that_happens(rounds):
    reordering, taken = IN_TURN, []
    for count, rng in rounds:
        ahead = range(len(taken), len(taken) + count + rng.randrange(20))
        chosen = rng.sample(ahead, count)
        taken += reordering.apply(np.array(chosen, np.int64)).tolist()
        reordering = reordering.then(len(taken), np.setdiff1d(ahead, chosen).astype(np.int64))
        order = reordering.apply(np.arange(300)).tolist()
        assert set(order[: len(taken)]) == set(taken) and sorted(order) == list(range(300))


def test_the_worked_example_of_a_reordering_is_true():
    results = doctest.testmod(streamdata.order.reordering)
    assert results.attempted and not results.failed
