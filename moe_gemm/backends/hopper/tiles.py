"""The tiles that a GEMM can use, and the choice among them by estimated time.

A tile fits its MMA's width to the rows on the device, so a wide one wastes no arithmetic on a small group. What it
costs is the shared memory that would keep more weights in flight, and the parallelism of having fewer, larger tiles.
Each candidate is one more kernel to compile for a model, so there are few.
"""

import functools

from moe_gemm.backends.experts import Experts
from moe_gemm.backends.hopper.cost import Shape, cycles
from moe_gemm.backends.hopper.variant import PANEL_ROWS, Operand, Promotion, Tile, promotion

_SMALL, _MEDIUM, _WIDE = Tile(1, 1, 64), Tile(2, 1, 128), Tile(2, 1, 256, "B")
_NARROW = Tile(1, 1, 128)  # for a single GEMM with too few columns to fill the GPU otherwise
# Two atoms put a gate row and its up row in one thread, and share the scratch registers of promoted FP8 sums.
# Gathered rows cannot be multicast, so the weights are.
_SMALL_PAIR, _MEDIUM_PAIR, _WIDE_PAIR = Tile(1, 2, 64), Tile(2, 2, 128, width_step=8), Tile(2, 2, 128, "A", 8)
# With an activation, the warpgroups cannot divide a short tile's panels, so it takes as long as a full one.
_B_ON_M, _SHARED_B_ON_M = Tile(2, 2, 128, "None", 128, b_on_m=True), Tile(2, 2, 128, "B", PANEL_ROWS, b_on_m=True)
# Two consumers take all of an SM's registers, so their block cannot start beside the layer's small kernels.
_LATE_START_CYCLES = 3000

GEMM_TILES: dict[Promotion, tuple[Tile, ...]] = {
    "None": (_SMALL, _MEDIUM, _NARROW, _WIDE),
    "Plain": (_SMALL, _MEDIUM, _WIDE_PAIR),
    "Scaled": (_SMALL, _MEDIUM, _SHARED_B_ON_M),
}


def layer_tiles(sums: Promotion, gated: bool, whole_panels: bool) -> tuple[tuple[Tile, Tile], ...]:
    """Tiles for the GEMMs that gather and for those that do not. A plan for the smaller of a pair serves both.

    `whole_panels` says that no 64 rows of gate or of up weights cross a block of scales.
    """
    firsts = (_SMALL_PAIR, _MEDIUM_PAIR, _WIDE_PAIR)
    if sums == "Scaled":
        # Requantising needs exactly one block of 128 results in a tile, and a wider one has no registers for scales.
        small, medium = (Tile(2, 1 + gated, width) for width in (64, 112))
        firsts = (small, _B_ON_M, _B_ON_M) if whole_panels else (small, medium, medium)
    return tuple(zip(firsts, (_SMALL, _MEDIUM, GEMM_TILES[sums][-1]), strict=True))


def _rounded(rows: int) -> int:
    """Keeps five bits. A choice then holds for at least 3% of rows, so it is soon cached and `precompile` finds it."""
    unit = 1 << max(0, rows.bit_length() - 5)
    return rows // unit * unit + unit // 2


def for_gemm(rows: int, groups: int, n: int, k_bytes: int, sms: int, sums: Promotion) -> Tile:
    return _for_shape(Shape(_rounded(rows), groups, n, k_bytes), sms, sums)


@functools.lru_cache(maxsize=4096)
def _for_shape(shape: Shape, sms: int, sums: Promotion) -> Tile:
    usable = [tile for tile in GEMM_TILES[sums] if tile.cluster <= sms]
    return min(usable, key=lambda tile: cycles(tile, shape, sms, sums))


def for_layer(rows: int, experts: Experts, sms: int) -> tuple[Tile, Tile]:
    (groups, hidden, width), fp8, gated = experts.w_out.shape, experts.fp8, experts.fused_activation.gated
    sums = "None" if fp8 is None else promotion(fp8.row_block is not None, fp8.fast_accum)
    whole_panels = not gated or experts.interleaved or len(experts.w_in) == 2 or width % PANEL_ROWS == 0
    rows, item_bytes = _rounded(rows), experts.w_out.element_size()
    first = Shape(rows, groups, experts.preactivation_width, hidden * item_bytes)
    return _for_shapes(first, Shape(rows, groups, hidden, width * item_bytes), sms, sums, gated, whole_panels)


@functools.lru_cache(maxsize=4096)
def _for_shapes(
    first: Shape, second: Shape, sms: int, sums: Promotion, gated: bool, whole_panels: bool
) -> tuple[Tile, Tile]:
    def estimate(pair: tuple[Tile, Tile]) -> float:
        late_start = _LATE_START_CYCLES * (pair[1].consumers - 1)
        return cycles(pair[0], first, sms, sums) + cycles(pair[1], second, sms, sums) + late_start

    return min((pair for pair in layer_tiles(sums, gated, whole_panels) if pair[1].cluster <= sms), key=estimate)


def for_wgrad(gathered: Operand, sms: int) -> Tile:
    """The gathered operand takes the narrow side, and the other one is multicast."""
    if gathered == "B":
        return Tile(2, 2, 128, "A" if sms > 1 else "None", PANEL_ROWS)
    return Tile(2, 1, 256, "B" if sms > 1 else "None", PANEL_ROWS)


def reads_weights_once(rows: int, groups: int) -> bool:
    """Whether weights should leave L2 first. That saves 2% at one token, and costs up to 8% at 64 rows per group."""
    return rows <= 4 * groups
