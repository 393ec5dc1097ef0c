"""What quasi-random order asks of the nodes' caches, worked out from the plan itself."""

from collections.abc import Iterator

import numpy as np

from streamdata.order.hashing import Ints, uniform
from streamdata.order.plan import Plan
from streamdata.order.steps import Steps

_MOMENTS = 24
_LONGEST_RUN = 8


def look_ahead(plan: Plan, steps: Steps) -> int:
    """How many steps before their first use blocks are fetched: a quarter of the life of a window."""
    shuffle = plan.shuffle
    lives = [
        lanes * window * steps.length // (quota * steps.global_batch)
        for lanes, window, quota in zip(shuffle.lanes, shuffle.windows, plan.quotas)
        if quota
    ]
    return min(lives, default=0) // 4


def blocks_held(plan: Plan, steps: Steps, ranks: range, ahead: int) -> Iterator[set[tuple[int, int]]]:
    """At moments throughout the pass, the blocks that some ranks use or have fetched ahead."""
    for step in _moments(steps, _MOMENTS):
        runs = [*_run(plan, steps, step), *_run(plan, steps, step + ahead)]
        yield plan.blocks_in_play(np.concatenate([plan.positions(steps, at, ranks) for at in runs]))


def nodes_per_block(plan: Plan, steps: Steps, ranks_per_node: int) -> float:
    """How many nodes need a block at the same time, on average. Ideally 1."""
    everyone = range(steps.world_size)
    nodes = [everyone[first : first + ranks_per_node] for first in everyone[::ranks_per_node]]
    fetched = distinct = 0
    for step in _moments(steps, 2):
        run: dict[int, Ints] = {at: plan.positions(steps, at, everyone) for at in _run(plan, steps, step)}
        held = [plan.blocks_in_play(np.concatenate([run[at][steps.share(at, node)] for at in run])) for node in nodes]
        fetched += sum(map(len, held))
        distinct += len(set().union(*held))
    return fetched / max(1, distinct)


def _moments(steps: Steps, count: int) -> list[int]:
    """Scattered rather than evenly spaced, so that they cannot fall in step with the windows."""
    return sorted({int(share * len(steps)) for share in uniform(np.ones(1, np.uint64), count)[0]})


def _run(plan: Plan, steps: Steps, step: int) -> range:
    """Enough steps in a row for ranks to meet all the lanes that they ever do."""
    lanes = max(plan.shuffle.lanes)
    repeats_at_once = len(plan.quotas) == 1 and steps.global_batch % lanes == 0
    length = 1 if repeats_at_once else _LONGEST_RUN * -(-lanes // steps.global_batch)
    first = max(0, min(step, len(steps) - length))
    return range(first, min(first + length, len(steps)))
