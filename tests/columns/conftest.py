import pytest

from streamdata import open_dataset
from tests.support.tables import write_described_shards


@pytest.fixture
def folder(tmp_path):
    """40 samples, whose similarity is a hundredth of their label."""
    return write_described_shards(tmp_path / "root/described", [15, 0, 5, 20])


@pytest.fixture
def data(folder):
    return open_dataset(folder)
