"""Chooses tiles from what the host knows: buffer shapes and the number of SMs.

Each list runs from the tile for a few rows per group to the tile for many. A tile fits its MMA's width to the rows on
the device, so a wide one wastes no arithmetic on a small group. What it costs is the shared memory that would keep more
weights in flight, and the parallelism of having fewer, larger tiles.
"""

import dataclasses

from moe_gemm.backends.experts import Experts
from moe_gemm.backends.hopper.variant import Operand, Tile

# The most rows per group, on average, for each size but the last. Real routings give some groups several times that.
_MEAN_ROWS = (4, 48)

_PLAIN = (Tile(1, 1, 64), Tile(2, 1, 128), Tile(2, 1, 256, "B"))
# Two atoms put a gate row and its up row in one thread. Gathered rows cannot be multicast, so the weights are.
_GATHERING = (Tile(1, 2, 64), Tile(2, 2, 128, width_step=8), Tile(2, 2, 128, "A", width_step=8))
# FP8 sums that are promoted take a second set of registers, which the two atoms of a narrower tile can share.
_PROMOTING = (*_PLAIN[:2], _GATHERING[2])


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


def reads_weights_once(rows: int, groups: int) -> bool:
    """Whether weights should leave L2 first. That saves 3% at one token, and costs up to 8% at 64 rows per group."""
    return rows <= _MEAN_ROWS[0] * groups


def for_gemm(rows: int, groups: int, n: int, sms: int, *, promotes: bool) -> Tile:
    return (_PROMOTING if promotes else _PLAIN)[_size(rows, groups, n, sms)]


def for_layer(rows: int, experts: Experts, sms: int) -> tuple[Tile, Tile]:
    """The tiles of the GEMMs that gather and of those that do not. They hold the same rows, and so share a plan."""
    (groups, hidden, width), fp8 = experts.w_out.shape, experts.fp8
    size = _size(rows, groups, max(hidden, width), sms)
    first, by_block = _GATHERING[size], fp8 is not None and fp8.row_block is not None
    if by_block:
        # Requantising needs a tile with exactly one block of 128 results.
        first = dataclasses.replace(first, consumers=2, atoms=2 if experts.fused_activation.gated else 1)
    return first, (_PROMOTING if by_block or (fp8 is not None and not fp8.fast_accum) else _PLAIN)[size]


def for_wgrad(gathered: Operand, sms: int) -> Tile:
    """The gathered operand takes the narrow side, and the other one is multicast."""
    if gathered == "B":
        return Tile(2, 2, 128, "A" if sms > 1 else "None", width_step=64)
    return Tile(2, 1, 256, "B" if sms > 1 else "None", width_step=64)
