"""A sparse subset of remote shards is fetched by byte ranges."""

import pytest

from streamdata import Cache, Loader, open_dataset
from streamdata.cli.main import main
from tests.support.server import Server
from tests.support.shards import encode, noise, write_tar
from tests.support.tables import facts, write_parquet


@pytest.fixture
def served(tmp_path, monkeypatch):
    photo = encode(noise(0, 99, 99), quality=95)
    for shard in range(4):
        numbers = range(100 * shard, 100 * shard + 100)
        members = [(f"{n:06d}.{kind}", data) for n in numbers for kind, data in [("jpg", photo), ("cls", str(n))]]
        write_tar(tmp_path / f"data/{shard}.tar", members)
        write_parquet(tmp_path / f"data/{shard}.parquet", list(map(facts, numbers)))
    assert main(["index", "--store", str(tmp_path / "data")]) == 0
    monkeypatch.setenv("STREAMDATA_CACHE", str(tmp_path / "new node"))
    with Server(tmp_path / "data") as server:
        yield server


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("pattern", ["/", "/{0..3}.tar"])
def test_a_twentieth_of_the_samples_costs_under_a_tenth_of_the_bytes(served, tmp_path, pattern, shuffle):
    data = open_dataset(served.url + pattern, cache=Cache(limit="200kB")).where("stem::INT % 20 = 3 AND width = 130")
    loader = Loader(data, 5, fields=("label", "image", "similarity"), shuffle=shuffle)
    rows = [
        (label, round(100 * score))
        for labels, _, scores in loader
        for label, score in zip(labels.tolist(), scores.tolist())
    ]
    assert sorted(rows) == [(number, number) for number in range(3, 400, 20)]
    whole = sum(path.stat().st_size for path in (tmp_path / "data").glob("*.tar"))
    assert 0 < loader.stats()["bytes_downloaded"] < sum(request.sent for request in served.log) < whole / 10


def test_half_of_a_shard_is_cheaper_whole(served):
    list(Loader(open_dataset(served.url + "/").where("stem::INT % 2 = 0"), 50, fields=("label", "image")))
    assert sum(request.method == "GET" and request.name.endswith(".tar") for request in served.log) == 4
