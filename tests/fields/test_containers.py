"""Reaching the tensors of a batch."""

import gc
import weakref

import pytest
import torch

from streamdata.fields.containers import map_leaves, tensors_in
from tests.support.containers import CONTAINERS


def negated(batch):
    return map_leaves(torch.neg, batch, torch.is_tensor)


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_container_is_copied_with_its_type_and_the_original_stays(name):
    wrap, unwrap = CONTAINERS[name]
    tensor = torch.tensor([1, 2])
    original = wrap(tensor)
    result = negated(original)
    assert unwrap(original) is tensor
    assert unwrap(result).tolist() == [-1, -2]
    assert type(result) is (dict if name == "mapping proxy" else type(original))
    assert [id(found) for found in tensors_in(original)] == [id(tensor)]


def test_the_containers_of_transformers_keep_their_type():
    transformers = pytest.importorskip("transformers")
    for make in (transformers.BatchEncoding, transformers.BatchFeature, transformers.modeling_outputs.BaseModelOutput):
        original = make({"last_hidden_state": torch.tensor(1)})
        result = negated(original)
        assert type(result) is make
        assert (original["last_hidden_state"], result["last_hidden_state"], result.last_hidden_state) == (1, -1, -1)


def test_a_model_within_a_batch_is_left_alone():
    model = torch.nn.Linear(1, 1)
    assert negated([model, torch.tensor(1)])[0] is model


def test_a_walk_does_not_keep_the_batch_alive():
    tensor = torch.tensor(1)
    reference = weakref.ref(tensor)
    gc.disable()
    try:
        tensors_in([tensor])
        del tensor
        assert reference() is None
    finally:
        gc.enable()
