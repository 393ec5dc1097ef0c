import json

import pytest

from streamdata.storage import retry
from tests.support.server import Server
from tests.support.shards import write, write_shards


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(retry, "_FIRST_WAIT", 0.001)
    monkeypatch.setattr(retry, "_LONGEST_WAIT", 0.01)


@pytest.fixture
def folder(tmp_path):
    """16 shards of 12 samples, with their counts beside them."""
    write(tmp_path / "www/data/sizes.json", json.dumps({f"{number:05d}.tar": 12 for number in range(16)}))
    return write_shards(tmp_path / "www/data", [12] * 16)


@pytest.fixture
def server(folder):
    with Server(folder.parent) as running:
        yield running


@pytest.fixture
def url(server):
    return f"{server.url}/data/{{00000..00015}}.tar"
