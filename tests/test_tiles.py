"""The cost model's choices at the extremes, where the right one is beyond doubt."""

import pytest

from moe_gemm.backends.hopper import tiles


@pytest.mark.parametrize("sums", tiles.GEMM_TILES)
def test_few_rows_spread_over_the_sms_and_many_share_their_operands(sums):
    assert tiles.for_gemm(2, 8, 2048, 8192, 132, sums) == min(tiles.GEMM_TILES[sums], key=lambda tile: tile.cols)
    assert tiles.for_gemm(65536, 8, 8192, 8192, 132, sums).cluster == 2


@pytest.mark.parametrize("sums", tiles.GEMM_TILES)
def test_one_sm_gets_no_cluster(sums):
    assert tiles.for_gemm(65536, 8, 8192, 8192, 1, sums).cluster == 1
