import subprocess

import pytest

from streamdata import DataError, open_dataset
from streamdata.storage import patterns
from tests.support.shards import write_shards


@pytest.mark.parametrize(
    "pattern",
    ["{a/{00..01},b/{08..10}}.tar", "{10..8}", "{0..10..5}{a,b}", "x{a..c}", "{a,}{b}", "{{1..2}}", "{a,{b,c{1..3}}}"],
)
def test_braces_expand_as_in_the_shell(pattern):
    expected = subprocess.check_output(["bash", "-c", f"printf '%s\\n' {pattern}"], text=True).splitlines()
    assert patterns.expand_braces(pattern) == expected


@pytest.mark.parametrize("pattern", ["{0..999999999999}", "{a,{0..9999}{0..9999}}", "{a,b}" * 40])
def test_too_many_names_are_refused_before_they_are_made(pattern):
    with pytest.raises(DataError, match="the limit is 2,000,000"):
        patterns.expand_braces(pattern)


def test_braces_that_do_not_pair_up_are_refused():
    with pytest.raises(DataError, match="do not pair up"):
        patterns.expand_braces("{a,{0..3}.tar")


def test_nested_braces_open_shards_of_two_folders(tmp_path):
    write_shards(tmp_path / "a", [1, 2, 50], name="{:02d}.tar")
    write_shards(tmp_path / "b", [50, 4], name="{:02d}.tar")
    assert len(open_dataset(f"{tmp_path}/{{a/{{00..01}},b/01}}.tar")) == 7
