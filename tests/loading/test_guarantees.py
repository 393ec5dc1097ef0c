"""The seven guarantees, with fields, hooks, bad samples, layouts and a stopping point all drawn together."""

import copy
import gc
import json
import random
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.utils.data import default_collate

from streamdata import Field, Loader, OneOf, Order, SampleError, mix, open_dataset
from tests.support.ranks import AUGMENT
from tests.support.resources import in_use
from tests.support.shards import encode, npy, picture, sample, write_tar

GLOBAL_BATCH = 6


def noisy(value):
    return torch.tensor([len(str(value)) if isinstance(value, str) else 0, random.random(), np.random.rand()])


EXTRA_FIELDS = {
    "edges": Field(".edges.png", AUGMENT, like="pixels"),
    "own": Field("image", noisy),
    "tokens": Field(OneOf("text", ".json:recaption", weights=[1, 2]), noisy),
    "caption": OneOf("texts"),
    "latent": Field(".npy"),
    "score": Field(".json:scores.aesthetic"),
    "box": "crop",
}
workers = st.sampled_from(
    [
        {"num_workers": 0},
        {"num_workers": 2, "worker_type": "thread"},
        {"num_workers": 1},
        {"num_workers": 1, "worker_type": "process", "persistent_workers": True},
    ]
)
layouts = st.tuples(st.sampled_from([1, 2, 3]), workers)


def members(number, is_junk):
    document = {"recaption": "again " * (1 + number), "scores": {"aesthetic": number / 2}}
    extras = {"edges.png": encode(picture(number), "PNG"), "json": json.dumps(document), "npy": npy(np.full(2, number))}
    return sample(number, b"junk" if is_junk else None) + [
        (f"{number:06d}.{kind}", data) for kind, data in extras.items()
    ]


def rows_of(batch):
    columns = {name: values.tolist() if torch.is_tensor(values) else values for name, values in batch.items()}
    return [dict(zip(columns, row)) for row in zip(*columns.values(), strict=True)]


@pytest.mark.fork
@settings(max_examples=40)
@given(st.data())
def test_the_guarantees_hold_together(tmp_path_factory, draw):
    def pick(strategy, name):
        return draw.draw(strategy, name)

    # The data. Sample 0 is always good, so that a stand-in can be found.
    counts = pick(st.lists(st.integers(1, 9), min_size=1, max_size=4), "shards")
    size = sum(counts)
    junk = pick(st.sets(st.integers(1, 36), max_size=8), "junk")
    folder, numbers = tmp_path_factory.mktemp("data"), iter(range(size))
    for shard, count in enumerate(counts):
        write_tar(folder / f"{shard}.tar", [m for n in islice(numbers, count) for m in members(n, n in junk)])
    data, planned = open_dataset(folder), list(range(size))
    match pick(st.sampled_from(["plain", "subset", "mix"]), "kind"):
        case "subset":
            data, planned = data[::2], planned[::2]
        case "mix":
            data = mix([data, data[:1]], repeats=[1, 3])
            planned = [label for batch in Loader(data, 99, fields="label", shuffle=False) for label in batch.tolist()]

    # The recipe.
    rejected = pick(st.none() | st.sets(st.integers(1, 36), max_size=8), "rejected by sample_transform")
    bad = junk | (rejected or set())

    def sample_transform(one):
        if one["label"] in rejected:
            raise SampleError("it is rejected")
        return one | {"noise": torch.rand(2)}

    extras = pick(st.lists(st.sampled_from(sorted(EXTRA_FIELDS)), unique=True), "fields")
    options = {
        "fields": {
            "label": "label",
            "pixels": Field("image", AUGMENT),
            **{name: EXTRA_FIELDS[name] for name in extras},
        },
        "sample_transform": None if rejected is None else sample_transform,
        "collate_fn": pick(st.sampled_from([None, default_collate]), "collate_fn"),
        "shuffle": pick(st.sampled_from([False, True, Order(lanes=2, window=4)]), "shuffle"),
        "drop_last": pick(st.booleans(), "drop_last"),
        "max_bad_fraction": 1,
    }

    assume(len(data) >= GLOBAL_BATCH or not options["drop_last"])

    def ranks(layout, **other):
        world, own = layout
        return [
            Loader(data, GLOBAL_BATCH // world, rank=r, world_size=world, **options | own | other) for r in range(world)
        ]

    def run(loaders, steps=None):
        """Each step's rows over all ranks. The batches are read only once they have all been made."""
        kept = [[(batch, copy.deepcopy(batch)) for batch in islice(loader, steps)] for loader in loaders]
        for loader in loaders:
            loader.close()
        assert all(rows_of(batch) == rows_of(then) for one in kept for batch, then in one), "7: nothing is overwritten"
        return [[row for batch, _ in step for row in rows_of(batch)] for step in zip(*kept, strict=True)]

    def canonical(steps):
        """Without drop_last, the last two steps match as a union."""
        settled = len(steps) if options["drop_last"] else max(0, len(steps) - 2)
        return steps[:settled], sorted(repr(row) for step in steps[settled:] for row in step)

    gc.collect(0)
    before = in_use()
    [alone] = ranks((1, {"num_workers": 0}))
    expected = run([alone])
    delivered = [row["label"] for step in expected for row in step]
    assert len(expected) == len(alone), "1: true length"

    plan = run(ranks((1, {"num_workers": 0}), fields={"label": "label"}, sample_transform=None))
    plan = [row["label"] for step in plan for row in step]
    assert Counter(plan) <= Counter(planned) and len(planned) - len(plan) < GLOBAL_BATCH, "2: exactly once"
    assert alone.num_bad == sum(label in bad for label in plan), "6: bad samples are counted"
    assert {int(key[-6:]) for key, _ in alone.bad_samples} == bad & set(plan), "6: and named"
    if options["drop_last"]:
        assert all(new == old or old in bad for new, old in zip(delivered, plan, strict=True)), "6: and replaced"
        assert not bad & set(delivered)
    else:
        assert Counter(plan) == Counter(planned) and delivered == [n for n in plan if n not in bad], "5: exact"
        assert options["shuffle"] or plan == planned
    for row in (row for step in expected for row in step):
        assert row.get("latent", [row["label"]])[0] == 2 * row.get("score", row["label"] / 2) == row["label"]

    first = ranks(pick(layouts, "first layout"))
    assert {len(loader) for loader in first} == {len(alone)}, "1: on every rank"
    stop = pick(st.integers(0, max(0, len(alone) - (0 if options["drop_last"] else 2))), "stop")
    steps = run(first, stop)
    [state] = {json.dumps(loader.state_dict()) for loader in first}
    second = ranks(pick(layouts, "second layout"))
    for loader in second:
        loader.load_state_dict(json.loads(state))
        loader.set_epoch(0)
    assert canonical(steps + run(second)) == canonical(expected), "3 and 4: the same batches, resumed on any layout"

    after = in_use()
    assert after["threads"] <= before["threads"] and after["descriptors"] <= before["descriptors"], "7: no leak"
    assert set(after["processes"]) <= set(before["processes"])
