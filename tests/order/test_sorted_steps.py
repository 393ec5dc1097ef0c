import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from streamdata.order.cycles import Layout
from streamdata.order.hashing import hash_words
from streamdata.order.plan import Plan
from streamdata.order.settings import Shuffle
from streamdata.schedule.buckets.sorted_steps import SortedSteps, Stretch


def plan_of(length, lanes):
    counts = np.diff(np.linspace(0, length, 17).astype(int))
    return Plan([Layout(counts)], [length], Shuffle("quasi_random", 1, (lanes,), (50,)), epoch=0)


def measure(samples):
    return (hash_words(samples) % 97).astype(float)


def in_order_of_delivery(order):
    chunks = order.chunks
    strips = np.arange(len(order.strip_edges) - 1)
    parts = []
    place = chunks.start
    while place < chunks.tail_start:
        parts.append(order.sort(chunks.around(place), strips).positions.ravel())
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


def test_a_column_keeps_its_lane_and_a_strip_can_be_sorted_alone():
    order = SortedSteps(plan_of(100_000, 4), [Stretch(0, 280)], measure)
    steps = order.chunks.around(30_000)
    whole = order.sort(steps, np.arange(len(order.strip_edges) - 1))
    assert (whole.positions % 4 == np.arange(280) // 70).all()
    assert whole.measures.std(axis=1).max() < 0.1 * whole.measures.std()
    some = order.sort(steps, np.array([2, 7]))
    assert (some.positions == whole.positions[:, some.columns]).all()


def test_the_order_is_pinned_because_saved_states_rely_on_it():
    order = SortedSteps(plan_of(1003, 2), [Stretch(0, 6), Stretch(30, 4)], measure)
    positions = in_order_of_delivery(order)
    assert [*positions[:8], *positions[-4:]] == [276, 100, 181, 233, 114, 105, 175, 221, 982, 687, 701, 1002]
