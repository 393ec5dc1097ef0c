from tests.programs.soak import soak


def test_a_job_that_is_killed_again_and_again_on_a_faulty_store_delivers_an_undisturbed_run(tmp_path, monkeypatch):
    monkeypatch.setenv("STREAMDATA_TIMEOUT", "0.5")
    assert "through 2 kills" in soak(tmp_path, seed=0, kills=2, world_sizes=(1, 2, 3))
