"""Picks the mma kernel's tile from shapes and the number of SMs. The rules follow from its sizes; none was fitted."""

import math
from typing import NamedTuple

from moe_gemm.backends.mma.variant import Tile
from moe_gemm.formats.base import PLAIN, Format, block_count


class Tiles(NamedTuple):
    """The tiles for one kind of weights.

    Attributes:
        thin, narrow: these wait for memory. They have few columns, so that there are enough to keep every SM reading.
        wide: it reads less from L2 than the square one, for the same arithmetic.
    """

    thin: Tile
    narrow: Tile
    medium: Tile
    square: Tile
    wide: Tile


def tiles_for(format: Format) -> Tiles:
    """Widening weights takes so many registers that a warp has room for the sums of fewer rows."""
    warp_rows = 64 if format is PLAIN else 48
    return Tiles(
        thin=Tile(col_warps=2, row_warps=1, rows=16),
        narrow=Tile(col_warps=2, row_warps=1, rows=32),
        medium=Tile(col_warps=4, row_warps=1, rows=warp_rows),
        square=Tile(col_warps=2, row_warps=2, rows=2 * warp_rows),
        wide=Tile(col_warps=4, row_warps=2, rows=2 * warp_rows),
    )


def for_rows(format: Format, rows: int, groups: int, cols: int, sms: int) -> Tile:
    """The narrowest tile that holds nearly every group, since a group with two tiles reads its weights twice."""
    tiles, mean = tiles_for(format), rows / groups
    large_group = min(rows, mean + 2 * math.sqrt(mean))  # If tokens choose at random, few groups are larger.
    for tile in (tiles.thin, tiles.narrow, tiles.medium):
        if large_group <= tile.rows:
            return tile
    return _largest(tiles, groups * math.ceil(mean / tiles.wide.rows), cols, sms)


def for_gemm(shared: Tile, format: Format, cols: int) -> Tile:
    """The tile for one GEMM of a call. It must have the rows of the `shared` one, in which the plan counts.

    A LoRA's factors need few columns. They are also the only 16-bit weights that meet the tiles of quantised ones.
    """
    thin = shared._replace(col_warps=1)
    return thin if format is PLAIN and (cols <= thin.cols or shared not in tiles_for(PLAIN)) else shared


def for_wgrad(groups: int, rows: int, cols: int, sms: int) -> Tile:
    """For a result of [groups, rows, cols]."""
    tiles = tiles_for(PLAIN)
    return _largest(tiles, groups * block_count(rows, tiles.wide.rows), cols, sms)


def sms_per_group(rows: int, cols: int) -> int:
    """About how many SMs one group of such a wgrad occupies, with any tile."""
    wide = tiles_for(PLAIN).wide
    return block_count(rows, wide.rows) * block_count(cols, wide.cols)


def _largest(tiles: Tiles, row_tiles: int, cols: int, sms: int) -> Tile:
    """The wide tile, unless it would leave SMs idle, or a fifth of its columns unused."""
    wide, square = (block_count(cols, tile.cols) for tile in (tiles.wide, tiles.square))
    return tiles.wide if row_tiles * wide >= sms and 5 * square > 8 * wide else tiles.square
