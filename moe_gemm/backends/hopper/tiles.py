"""Chooses tiles from what the host knows: buffer shapes and the number of SMs.

Each list runs from the tile for a few rows per group to the tile for many. A tile fits its MMA's width to the rows on
the device, so a wide one wastes no arithmetic on a small group. What it costs is the shared memory that would keep more
weights in flight, and the parallelism of having fewer, larger tiles.
"""

from moe_gemm.backends.hopper.variant import Operand, Tile

# The most rows per group, on average, for each size but the last. Real routings give some groups several times that.
_MEAN_ROWS = (4, 48)

_PLAIN = (Tile(1, 1, 64), Tile(2, 1, 128), Tile(2, 1, 256, "B"))
# Two atoms put a gate row and its up row in one thread. Gathered rows cannot be multicast, so the weights are.
_GATHERING = (Tile(1, 2, 64), Tile(2, 2, 128, width_step=8), Tile(2, 2, 128, "A", width_step=8))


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


def for_gemm(rows: int, groups: int, n: int, sms: int) -> Tile:
    return _PLAIN[_size(rows, groups, n, sms)]


def for_layer(rows: int, groups: int, hidden: int, width: int, sms: int) -> tuple[Tile, Tile]:
    """The tiles of the GEMMs that gather and of those that do not. They hold the same rows, and so share a plan."""
    size = _size(rows, groups, max(hidden, width), sms)
    return _GATHERING[size], _PLAIN[size]


def for_wgrad(gathered: Operand, sms: int) -> Tile:
    """The gathered operand takes the narrow side, and the other one is multicast."""
    if gathered == "B":
        return Tile(2, 2, 128, "A" if sms > 1 else "None", width_step=64)
    return Tile(2, 1, 256, "B" if sms > 1 else "None", width_step=64)
