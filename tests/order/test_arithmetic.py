import math
from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from streamdata.order.hashing import hash_words, scramble, uniform
from streamdata.order.mixing import apportion, interleave
from streamdata.order.permutation import permute
from streamdata.order.steps import Steps


def test_the_hash_is_splitmix64():
    assert scramble(0x9E3779B97F4A7C15) == 0xE220A8397B1DCDAF  # Its first output for the seed 0.


def test_ints_and_arrays_hash_alike():
    words = [0, 5, -1, 2**62]
    assert hash_words(7, np.array(words), 3).tolist() == [hash_words(7, word, 3) for word in words]


def test_uniform_numbers_are_uniform_and_unrelated():
    keys = hash_words(1, np.arange(20_000))
    draws = np.hstack([uniform(keys, 3), uniform(keys, 3, stream=1)])
    assert np.allclose(np.quantile(draws, [0.1, 0.5, 0.9], axis=0).T, [0.1, 0.5, 0.9], atol=0.015)
    assert np.allclose(np.corrcoef(draws.T), np.eye(6), atol=0.03)


@given(st.integers(1, 3000), st.integers(0, 2**64 - 1))
def test_a_permutation_sends_each_element_to_another_place(size, key):
    assert sorted(permute(np.arange(size), size, key)) == list(range(size))


def test_every_element_is_equally_likely_in_every_place():
    for size in (2, 3, 10):
        keys = np.repeat(hash_words(0, np.arange(5000)), size)
        elements = np.tile(np.arange(size), 5000)
        pairs = Counter(zip(elements.tolist(), permute(elements, size, keys).tolist()))
        assert len(pairs) == size**2
        assert all(abs(count - 5000 / size) < 4.5 * math.sqrt(5000 / size) for count in pairs.values())


def test_neighbours_in_a_huge_permutation_are_unrelated():
    places = permute(np.arange(50_000), 5 * 10**9, key=3)
    assert len(set(places.tolist())) == 50_000
    assert abs(np.corrcoef(places[:-1], places[1:])[0, 1]) < 0.02


@given(st.lists(st.floats(0.001, 100), min_size=1, max_size=8), st.integers(0, 10**12))
def test_quotas_sum_to_the_total_and_follow_the_weights(weights, total):
    quotas = apportion(weights, total)
    assert sum(quotas) == total
    assert all(abs(quota - weight * total / sum(weights)) < 1.001 for quota, weight in zip(quotas, weights))


@given(st.lists(st.integers(0, 300), min_size=2, max_size=9).filter(any))
def test_shares_hold_in_every_stretch(quotas):
    total, covered = sum(quotas), 0
    for source, where, draws in interleave(np.arange(total), quotas):
        assert draws.tolist() == list(range(quotas[source]))
        surplus = np.searchsorted(where, np.arange(total + 1)) - np.arange(total + 1) * quotas[source] / total
        assert surplus.max() - surplus.min() < math.ceil(math.log2(len(quotas)))
        covered += len(where)
    assert covered == total


def test_interleaving_is_exact_where_products_overflow():
    quotas = [7_000_000_001, 2_999_999_998]
    positions = np.arange(sum(quotas) - 1000, sum(quotas))
    _, where, draws = next(interleave(positions, quotas))
    assert draws.tolist() == [position * quotas[0] // sum(quotas) for position in positions[where].tolist()]
    assert draws[-1] == quotas[0] - 1


@given(st.integers(0, 200), st.integers(1, 9), st.integers(1, 9), st.booleans(), st.floats(0, 1))
def test_steps_cover_the_epoch_and_starve_no_rank(length, batch_size, world_size, drop_last, done):
    start = int(done * length)
    steps = Steps(length, batch_size, world_size, drop_last, start)
    batches = [
        steps.positions(step)[steps.share(step, range(rank, rank + 1))]
        for step in range(len(steps))
        for rank in range(world_size)
    ]
    delivered = [position for batch in batches for position in batch]
    assert delivered == list(range(start, start + len(delivered)))
    assert all(len(batch) <= batch_size for batch in batches)
    if drop_last:
        assert all(len(batch) == batch_size for batch in batches)
        assert 0 <= length - start - len(delivered) < steps.global_batch
    else:
        assert len(delivered) == length - start
        assert all(batches) or batch_size == 1 or length - start < world_size
