"""Quick, seeded runs of the fuzzers in `tests/programs`."""

import subprocess
import sys

import pytest

from tests.programs import fuzz_kernel, fuzz_tar
from tests.support.ranks import ROOT


def test_a_mutated_tar_is_read_or_refused_and_a_sound_one_agrees_with_tarfile():
    outcomes = fuzz_tar.run(seed=0, rounds=3000)
    assert min(outcomes["read"], outcomes["refused"]) > 300


def test_the_kernel_stays_within_its_memory_under_address_sanitizer():
    if not fuzz_kernel.sanitizer():
        pytest.skip("needs GCC's AddressSanitizer")
    command = [sys.executable, "-m", "tests.programs.fuzz_kernel", "--rounds", "2000"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    rendered, refused = map(int, result.stdout.split()[::2])
    assert min(rendered, refused) > 100
