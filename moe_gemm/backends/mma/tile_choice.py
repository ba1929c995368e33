"""Picks the mma kernel's tile from shapes, and from the GPU's SMs and shared memory. It was tuned on an H100."""

import math
from typing import NamedTuple

from moe_gemm.backends.mma.variant import Job, Tile, fit
from moe_gemm.formats.base import PLAIN, Format, block_count
from moe_gemm.runtime.device import Device


class Tiles(NamedTuple):
    """The tiles for one kind of weights. Their steps are as long as fit, since each one costs a barrier and addresses.

    Attributes:
        thin, narrow: these wait for memory. They have few columns, so that there are enough to keep every SM reading.
        wide: it has the warps of two square ones, for an SM that lacks the shared memory for those.
    """

    thin: Tile
    narrow: Tile
    medium: Tile
    square: Tile
    wide: Tile


_LARGER_WIDENING = (Tile(128, 64, 128, 3), Tile(128, 128, 128, 2), Tile(256, 128, 64, 1))
_BY_BITS = {
    16: Tiles(
        Tile(128, 16, 64, 2), Tile(128, 32, 64, 3), Tile(128, 64, 64, 2), Tile(128, 128, 64, 2), Tile(256, 128, 32, 1)
    ),
    8: Tiles(Tile(128, 16, 128, 3), Tile(128, 48, 128, 3), *_LARGER_WIDENING),
    4: Tiles(Tile(128, 16, 256, 4), Tile(128, 32, 256, 3), *_LARGER_WIDENING),
}


def tiles_for(format: Format) -> Tiles:
    return _BY_BITS[format.bits or 16]


def for_rows(format: Format, rows: int, groups: int, cols: int, sms: int) -> Tile:
    """A narrower tile has more blocks to an SM. But a group with two tiles reads and widens its weights twice."""
    tiles, mean = tiles_for(format), rows / groups
    large_group = min(rows, mean + 2 * math.sqrt(mean))  # If tokens choose at random, few groups are larger.
    for tile, most in ((tiles.thin, 16), (tiles.narrow, 32 if format is PLAIN else 48), (tiles.medium, 96)):
        if large_group <= most:
            return tile
    square = tiles.square
    return square if groups * math.ceil(mean / square.rows) * block_count(cols, square.cols) >= sms else tiles.medium


def for_thin_gemm(shared: Tile) -> Tile:
    """For 16-bit weights of few rows. It must hold the rows of the call's `shared` tile, in which the plan counts."""
    return Tile(64, 1 << (shared.rows - 1).bit_length(), 64, 4)


def square_or_wide(job: Job, row_tiles: int, cols: int, gpu: Device, sms: int) -> Tile:
    """Both have the same rows, so each GEMM can choose. An SM needs eight warps, and none should be left idle."""
    tiles = tiles_for(job.format)
    fills_sms = row_tiles * block_count(cols, tiles.wide.cols) >= sms
    shares_sms = fit(job, tiles.square, gpu, sms == gpu.sm_count)[0].blocks > 1
    return tiles.wide if fills_sms and not shares_sms else tiles.square


def sms_per_group(rows: int, cols: int) -> int:
    """About how many SMs one group of a wgrad with such a result occupies, with either tile."""
    wide = tiles_for(PLAIN).wide
    return block_count(rows, wide.rows) * block_count(cols, wide.cols)


def takes_turns(tile: Tile, format: Format) -> bool:
    """Whether blocks take the tiles in turn, and claim none. Thin tiles all take about as long as each other.

    The blocks of an SM finish together, so with claims a last, partial wave would crowd onto some of the SMs.
    """
    return tile == tiles_for(format).thin
