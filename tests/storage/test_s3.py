"""Against moto's S3 server, on loopback, with dummy credentials."""

import json
import uuid

import pytest

from streamdata import Cache, DataError, Loader, Order, open_dataset
from streamdata.cli.main import main
from tests.support.ranks import labels, loaders
from tests.support.server import Server
from tests.support.shards import samples, tar_bytes

s3fs = pytest.importorskip("s3fs")


@pytest.fixture
def options(s3_options):
    return s3_options


@pytest.fixture
def s3(options):
    return s3fs.S3FileSystem(**options, skip_instance_cache=True)


@pytest.fixture
def bucket(s3, folder):
    s3.mkdir(name := uuid.uuid4().hex)
    s3.pipe({f"{name}/data/{path.name}": path.read_bytes() for path in folder.iterdir()})
    return f"s3://{name}"


@pytest.mark.parametrize("tail", ["data", "data/", "data/*.tar", "data/{00000..00015}.tar"])
def test_a_bucket_gives_what_the_folder_does(bucket, options, folder, tail):
    remote, local = open_dataset(f"{bucket}/{tail}", storage_options=options), open_dataset(folder)
    assert labels(loaders(remote, 8, 2, shuffle=Order(lanes=2))) == labels(loaders(local, 8, 2, shuffle=Order(lanes=2)))
    assert remote[13]["key"] == f"{bucket}/data/00001.tar/000013"


def test_both_readers_take_storage_options(bucket, options, read):
    assert len(read(f"{bucket}/data", storage_options=options)) == 192


def test_fsspecs_chained_urls_work(bucket, options, tmp_path):
    chained = {"s3": options, "simplecache": {"cache_storage": str(tmp_path / "theirs")}}
    data = open_dataset(f"simplecache::{bucket}/data/{{00000..00001}}.tar", storage_options=chained)
    assert labels(loaders(data, 8, 1, shuffle=False)) == list(range(24))


@pytest.mark.slow
def test_worker_processes_make_their_own_connections(bucket, options, s3, folder, tmp_path, start_method):
    main(["index", "--store", str(folder)])
    s3.put_file(str(folder / "streamdata.index"), f"{bucket}/data/streamdata.index")
    data = open_dataset(f"{bucket}/data", storage_options=options, cache=Cache(tmp_path / "unused"))
    loader = Loader(data, 48, text_transform=str.upper, fields="text", shuffle=False, num_workers=2)
    assert [text for batch in loader for text in batch] == [f"CAPTION {number}" for number in range(192)]
    assert not (tmp_path / "unused").exists()  # So the workers read ranges themselves.
    assert data[5]["label"] == 5  # And the parent's connection has survived them.


@pytest.mark.slow
def test_a_listing_of_more_than_a_thousand_objects_is_complete(s3, options):
    s3.mkdir("many")
    names, shard = [f"{number}.tar" for number in range(1100)], tar_bytes(samples([0]))
    s3.pipe(
        {f"many/{name}": shard for name in names} | {"many/sizes.json": json.dumps(dict.fromkeys(names, 1)).encode()}
    )
    data = open_dataset("s3://many/*.tar", storage_options=options)
    assert (len(data), data[-1]["key"]) == (1100, "s3://many/1099.tar/000000")


def test_a_changed_or_missing_object_is_noticed(bucket, options, s3):
    source = f"{bucket}/data/00000.tar"
    assert labels(loaders(open_dataset(source, storage_options=options), 1, 1, shuffle=False), 1) == [0]
    s3.pipe(source, tar_bytes(samples(range(500, 512))))
    assert labels(loaders(open_dataset(source, storage_options=options), 1, 1, shuffle=False), 1) == [500]
    s3.rm(source)
    with pytest.raises(DataError, match=f"{source} is missing"):
        open_dataset(f"{bucket}/data", storage_options=options)
    with pytest.raises(DataError, match=f"no folder {bucket}/nothing"):
        open_dataset(f"{bucket}/nothing", storage_options=options)


def test_a_refusal_fails_at_once_and_a_stall_ends_in_an_error(options, tmp_path, monkeypatch):
    monkeypatch.setenv("STREAMDATA_ATTEMPTS", "2")
    with Server(tmp_path) as server:
        options = options | {"endpoint_url": server.url}
        server.fault = lambda *_: "403"
        with pytest.raises(DataError, match="Access to s3://bucket/data is denied") as raised:
            open_dataset("s3://bucket/data", storage_options=options)
        assert "dummy" not in str(raised.value) and len(server.log) <= 2
        monkeypatch.setenv("STREAMDATA_TIMEOUT", "0.01")
        server.fault = lambda *_: server.closing.wait(60) and "403"
        with pytest.raises(DataError, match="2 attempts in a row failed"):
            open_dataset("s3://bucket/data", storage_options=options)


def test_a_mistyped_profile_is_not_retried(s3_options):
    with pytest.raises(DataError, match=r"ProfileNotFound.*\nCheck the URL and storage_options"):
        open_dataset(
            "s3://bucket/data", storage_options={"endpoint_url": s3_options["endpoint_url"], "profile": "typo"}
        )
