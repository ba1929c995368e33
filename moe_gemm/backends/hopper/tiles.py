"""Chooses tiles from what the host knows: buffer shapes and the number of SMs.

Each list runs from the tile for a few rows per group to the tile for many. A tile fits its MMA's width to the rows on
the device, so a wide one wastes no arithmetic on a small group. What it costs is the shared memory that would keep more
weights in flight, and the parallelism of having fewer, larger tiles.
"""

import dataclasses

from moe_gemm.backends.experts import Experts
from moe_gemm.backends.hopper.variant import PANEL_ROWS, Operand, Promotion, Tile, promotion

# The most rows per group, on average, for each size but the last. Real routings give some groups several times that.
_MEAN_ROWS = (4, 48)

_PLAIN = (Tile(1, 1, 64), Tile(2, 1, 128), Tile(2, 1, 256, "B"))
# Two atoms put a gate row and its up row in one thread. Gathered rows cannot be multicast, so the weights are.
_GATHERING = (Tile(1, 2, 64), Tile(2, 2, 128, width_step=8), Tile(2, 2, 128, "A", width_step=8))
# Promoted FP8 sums take a second set of registers, which two atoms can share. Block scales take a third.
_WIDEST = {"None": _PLAIN[2], "Plain": _GATHERING[2], "Scaled": Tile(2, 2, 112, "A")}
# With block scales this tile multiplies faster, but wastes more on the last rows of each group.
_B_ON_M = Tile(2, 2, 128, "A", width_step=PANEL_ROWS, b_on_m=True)
_B_ON_M_MEAN_ROWS = 384


def _size(rows: int, groups: int, cols: int, sms: int) -> int:
    """The largest size that the rows call for and that gives every SM a tile."""
    size = sum(rows > limit * groups for limit in _MEAN_ROWS)
    while size:
        tile = _PLAIN[size]
        blocks = max(groups, rows // tile.rows) * -(-cols // tile.cols) * tile.cluster
        if tile.cluster <= sms <= blocks:
            break
        size -= 1
    return size


def _contiguous(size: int, rows: int, groups: int, sums: Promotion) -> Tile:
    if size < len(_MEAN_ROWS):
        return _PLAIN[size]
    return _B_ON_M if sums == "Scaled" and rows > _B_ON_M_MEAN_ROWS * groups else _WIDEST[sums]


def reads_weights_once(rows: int, groups: int) -> bool:
    """Whether weights should leave L2 first. That saves 2% at one token, and costs up to 8% at 64 rows per group."""
    return rows <= _MEAN_ROWS[0] * groups


def for_gemm(rows: int, groups: int, n: int, sms: int, sums: Promotion) -> Tile:
    return _contiguous(_size(rows, groups, n, sms), rows, groups, sums)


def for_layer(rows: int, experts: Experts, sms: int) -> tuple[Tile, Tile]:
    """The tiles of the GEMMs that gather and of those that do not. A plan for the smaller of the two serves both."""
    (groups, hidden, width), fp8, gated = experts.w_out.shape, experts.fp8, experts.fused_activation.gated
    size = _size(rows, groups, max(hidden, width), sms)
    sums = "None" if fp8 is None else promotion(fp8.row_block is not None, fp8.fast_accum)
    first, second = _GATHERING[size], _contiguous(size, rows, groups, sums)
    if sums != "Scaled":
        return first, second
    # Up rows that start inside a panel of their scale grid need a scale for each warp.
    if second.b_on_m and (not gated or experts.interleaved or len(experts.w_in) == 2 or width % PANEL_ROWS == 0):
        return second, second
    # Requantising needs a tile with exactly one block of 128 results.
    widest = _WIDEST["Scaled"]
    first = dataclasses.replace(
        widest, atoms=1 + gated, width=min(first.width, widest.width), multicast=first.multicast
    )
    return first, widest if second.b_on_m else second


def for_wgrad(gathered: Operand, sms: int) -> Tile:
    """The gathered operand takes the narrow side, and the other one is multicast."""
    if gathered == "B":
        return Tile(2, 2, 128, "A" if sms > 1 else "None", width_step=64)
    return Tile(2, 1, 256, "B" if sms > 1 else "None", width_step=64)
