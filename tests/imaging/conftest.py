import pytest

from streamdata import DataWarning
from streamdata.imaging import kernel


@pytest.fixture(params=["kernel", "fallback"])
def image_path(request, monkeypatch):
    """Runs a test with the C kernel, and again as if it could not be compiled."""
    if request.param == "fallback":
        monkeypatch.setattr(kernel, "_kernel", None)
        with pytest.warns(DataWarning, match="C kernel is not built"):
            kernel.warn_if_slow()
