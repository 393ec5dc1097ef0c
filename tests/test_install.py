"""The package as users get it: outside the checkout, from a wheel or a git URL."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.ranks import ROOT
from tests.support.shards import write_shards

MAIN_JOB = """
import sys, types, streamdata
from streamdata.imaging import kernel
args = types.SimpleNamespace(data_root=".", data_name="SBU", input_size=32, batch_size=4, num_workers=2, pin_mem=False)
shapes = [tuple(images.shape) for images, _, _ in streamdata.build_dataloader(args, 1, 2)]
print(streamdata.__file__, kernel.describe(), shapes)
"""


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.fixture
def source(tmp_path):
    """A repository of the working tree's source, with nothing built in it."""
    if not shutil.which("git"):
        pytest.skip("needs git")
    ignore = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "__pycache__", "build", "dist", "tests", "docs")
    copy = shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=ignore)
    for command in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "Copy"]):
        run("git", *command, cwd=copy)
    return copy


def main_job(requirement, tmp_path, **environment):
    site = tmp_path / "site"
    run(
        sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, requirement, env=os.environ | environment
    )
    write_shards(tmp_path / "sbu/sbu", [9, 8])
    result = run(sys.executable, "-c", MAIN_JOB, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    assert result.stdout.startswith(str(site))
    assert result.stdout.endswith("[(4, 3, 32, 32), (4, 3, 32, 32)]\n")
    return result


def test_from_a_wheel_built_from_the_source_distribution(source, tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", source)
    [wheel] = (tmp_path / "dist").glob("*.whl")
    assert "libjpeg-turbo and the C kernel" in main_job(wheel, tmp_path).stdout
    assert (
        "cc3m_valid" in run(tmp_path / "site/bin/streamdata", "list", env={"PYTHONPATH": str(tmp_path / "site")}).stdout
    )


@pytest.mark.slow
def test_from_a_git_url(source, tmp_path):
    assert "libjpeg-turbo and the C kernel" in main_job(f"git+{source.as_uri()}", tmp_path).stdout


@pytest.mark.slow
def test_without_a_compiler_it_still_works_and_says_so(source, tmp_path):
    assert "The C kernel is not built" in main_job(source, tmp_path, CC="false").stderr
