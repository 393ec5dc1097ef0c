"""Which failures of a collective are blamed on another rank."""

import pytest
import torch.distributed as dist

from streamdata import DataError
from streamdata.cluster.exchange import reporting_lost_ranks
from tests.support.ranks import torchrun


def test_a_real_rank_that_is_silent_or_gone_is_reported():
    assert torchrun(2, "-m", "tests.programs.lost_rank").stdout.split()[-2:] == ["silent", "gone"]


@pytest.mark.parametrize(
    "error",
    [
        dist.DistBackendError("NCCL error: invalid usage. Duplicate GPU detected : rank 1 and rank 0 both on device 0"),
        RuntimeError("CUDA error: the launch timed out and was terminated"),
        RuntimeError("CUDA out of memory"),
        RuntimeError("No backend type associated with device type cpu"),
    ],
)
def test_this_ranks_own_errors_stay_themselves(error):
    with pytest.raises(RuntimeError) as caught, reporting_lost_ranks():
        raise error
    assert caught.value is error


@pytest.mark.parametrize(
    "message", ["NCCL error: remote process exited or there was a network error", "caught collective operation timeout"]
)
def test_nccls_words_for_a_lost_rank_are_known(message):
    with pytest.raises(DataError, match="Another rank did not answer"), reporting_lost_ranks():
        raise dist.DistBackendError(message)
