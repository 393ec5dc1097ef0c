"""`index` and `check` over several ranks, and after a kill."""

import json
import os
import socket
from pathlib import Path

import pytest

from streamdata.cli import check
from streamdata.cluster import process_group
from streamdata.shards import tar
from tests.support.ranks import torchrun
from tests.support.shards import write_shards


@pytest.fixture
def data(tmp_path):
    return write_shards(tmp_path / "data", [4, 5, 6, 7, 8], bad={2, 20})


@pytest.fixture
def scans(tmp_path, monkeypatch):
    """Gives the shards that any forked worker has scanned since it was last called."""

    def scan(descriptor, shown):
        with open(log, "a") as file:
            print(Path(shown).stem[-1], file=file)
        return real(descriptor, shown)

    def take():
        scanned = "".join(sorted(set(log.read_text().split())))
        log.write_text("")
        return scanned

    log, real = tmp_path / "scans", tar.scan
    log.touch()
    monkeypatch.setattr(tar, "scan", scan)
    return take


def test_ranks_with_caches_of_their_own_split_the_shards_and_merge_one_result(run, data, tmp_path):
    output = torchrun(2, "-m", "tests.programs.commands", data, tmp_path).stdout
    indexed, end = json.JSONDecoder().raw_decode(output)
    assert (indexed["shards"], indexed["samples"], indexed["scanned"]) == (5, 30, 5)
    assert [json.loads((tmp_path / f"rank{rank}").read_text()) for rank in range(2)] == [
        {"scanned": ["00000", "00002", "00004"], "codes": [0, 1]},
        {"scanned": ["00001", "00003"], "codes": [0, 0]},
    ]
    assert json.loads(output[end:]) == run("check", data, "--json").facts
    stored = (data / "streamdata.index").read_bytes()
    run("index", data, "--store")
    assert (data / "streamdata.index").read_bytes() == stored


@pytest.mark.fork
@pytest.mark.parametrize("command", ["index", "check"])
def test_without_a_group_rank_0_finds_the_results_in_the_cache_and_does_what_is_missing(
    run, data, scans, monkeypatch, command
):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "3")
    monkeypatch.setenv("SLURM_PROCID", "1")
    result = run(command, data)
    assert (result.code, result.out, scans()) == (0, "", "14")
    monkeypatch.setenv("SLURM_PROCID", "0")  # Rank 2 never comes.
    facts = run(command, data, "--json").facts
    assert (facts["shards"], facts["samples"], scans()) == (5, 30, "023")
    assert command == "index" or [bad["key"][-2:] for bad in facts["bad_samples"]] == ["02", "20"]


@pytest.mark.filterwarnings("always::streamdata.errors.DataWarning")
def test_one_rank_of_a_job_that_runs_the_command_alone_does_not_hang(run, data, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    for name, value in {"RANK": 0, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(process_group, "_SECONDS_TO_JOIN", 0.2)
    result = run("index", data, "--store")
    assert "Not all 2 ranks came" in result.err and "30 samples in 5 shards" in result.out


@pytest.mark.fork
def test_a_killed_check_goes_on_where_it_was_and_a_finished_one_starts_afresh(run, data, scans, monkeypatch):
    def die_at_the_fourth(bound, required):
        if bound.shard.file.name == "00003.tar":
            os._exit(1)
        return real(bound, required)

    real = check._check
    with monkeypatch.context() as patch:
        patch.setattr(check, "_check", die_at_the_fourth)
        assert "worker was killed" in run("check", data, "--workers", 1).err
    assert scans() == "012"
    write_shards(data, [4])  # The first is mended meanwhile.
    resumed = run("check", data, "--json").facts
    assert scans() == "034"
    assert run("check", data, "--json").facts == resumed
    assert scans() == "01234"
