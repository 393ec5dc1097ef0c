import numpy as np
import pytest
from PIL import Image

from tests.support.shards import encode, sample, write_tar

RED = (255, 0, 0)


@pytest.fixture
def wide_and_tall(tmp_path):
    files = [encode(Image.new("RGB", size, RED), "PNG") for size in [(80, 20), (20, 80)]]
    return write_tar(
        tmp_path / "0.tar", [member for number in range(8) for member in sample(number, files[number % 2])]
    )


def test_info_shows_the_spread_of_aspect_ratios_and_what_crops_keep(run, wide_and_tall):
    facts = run("info", wide_and_tall, "--json").facts["aspect_ratios"]
    assert (facts["percentiles"]["5"], facts["percentiles"]["95"]) == (0.25, 4)
    assert (facts["kept_by_square"], facts["kept_by_buckets"]) == (0.25, 1)
    assert "25% by a square, up to 100% by aspect buckets" in run("info", wide_and_tall).out


@pytest.mark.parametrize(
    ("flags", "area", "longest"),
    [(["--buckets", "--size", 32], 16 * 64, 64), (["--patches", 17, "--patch-size", 4], 256, 32)],
)
def test_preview_draws_images_in_their_own_shapes(run, wide_and_tall, tmp_path, flags, area, longest):
    assert run("preview", wide_and_tall, "-o", tmp_path / "sheet.png", "--count", 8, *flags).code == 0
    is_red = (np.asarray(Image.open(tmp_path / "sheet.png")) == RED).all(axis=2)
    assert is_red.sum() == 8 * area
    first_cell = is_red[:85, :150]
    assert sorted([first_cell.any(axis=0).sum(), first_cell.any(axis=1).sum()]) == [longest // 4, longest]
