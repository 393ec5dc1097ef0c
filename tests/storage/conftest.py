import json
import socket

import pytest

from streamdata.storage import retry
from tests.support.server import Server
from tests.support.shards import write, write_shards


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(retry, "_FIRST_WAIT", 0.001)
    monkeypatch.setattr(retry, "_LONGEST_WAIT", 0.01)
    monkeypatch.setattr(retry, "_closed_until", {})


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    """A client that falls back on its real host fails here."""

    def look_up(host, *arguments, **options):
        assert host in ("127.0.0.1", "localhost"), f"A test tried to reach {host}."
        return real(host, *arguments, **options)

    real = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", look_up)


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
