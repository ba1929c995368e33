"""The back end for SM90: one persistent kernel that gathers rows, multiplies with WGMMA and fuses the epilogues."""

from collections.abc import Sequence

from moe_gemm.backends import alignment
from moe_gemm.backends.base import Gemm, Wgrad
from moe_gemm.backends.hopper import tile_choice
from moe_gemm.backends.hopper.launch import emit
from moe_gemm.backends.hopper.variant import Tile, main_loop
from moe_gemm.formats.table import FORMATS
from moe_gemm.weights import LayerWeights

__all__ = ["WIDENS_FP8", "emit", "refusal", "tiles"]

WIDENS_FP8 = False


def refusal(work: Gemm | Wgrad | LayerWeights) -> str | None:
    if isinstance(work, LayerWeights) and work.loras and work.format.rows is not None:
        return ""  # It quantises the rows for FP8 weights as it goes, which leaves none for a LoRA's factors.
    return alignment.refusal(work)


def tiles(
    work: Gemm | Wgrad | LayerWeights, live_rows: int, sms: int, fast_accum: bool, batch_invariant: bool
) -> Sequence[Tile]:
    """One tile for a single GEMM. For a layer, one for the GEMMs that gather or activate, and one for the others."""
    if isinstance(work, Wgrad):
        return ()  # Its tiles cut up the result, and not the plan's rows.
    if isinstance(work, LayerWeights):
        return tile_choice.for_layer(live_rows, work, sms, main_loop(work.format, fast_accum), batch_invariant)
    x, (groups, n, _) = work.x[0].values, work.w[0].values.shape
    sums = main_loop(FORMATS[work.w[0].format], fast_accum)
    return (tile_choice.for_gemm(live_rows, groups, n, x.shape[1] * x.dtype.itemsize, sms, sums, batch_invariant),)
