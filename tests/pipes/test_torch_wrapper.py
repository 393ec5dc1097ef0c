"""The check of the private wrapper in which torch's `DataLoader` puts a datapipe."""

import runpy
from types import SimpleNamespace

import pytest
from torch.utils.data.datapipes import datapipe

from streamdata.pipes import stateful_loader


@pytest.mark.parametrize("wrapper", [None, lambda pipe: SimpleNamespace(_pipe=pipe)], ids=["gone", "changed"])
def test_a_torch_with_another_wrapper_is_refused_on_import(monkeypatch, wrapper):
    monkeypatch.setattr(datapipe, "_IterDataPipeSerializationWrapper", wrapper)
    with pytest.raises(ImportError, match="changed how a DataLoader wraps a datapipe"):
        runpy.run_path(stateful_loader.__file__)
