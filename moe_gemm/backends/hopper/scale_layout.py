"""Puts the block scales of a GEMM's rows in the order that it reads fastest; see scale_transpose.cuh."""

import torch

from moe_gemm.backends.fp8 import block_count
from moe_gemm.backends.hopper.variant import Tile
from moe_gemm.backends.plan import PLAN_THREADS
from moe_gemm.backends.structs import Matrix, ScaleTranspose

_BLOCK_STEPS = 16
_SECTOR_ITEMS = 8
# With less, memory sets the GEMM's time, or the copy costs more than it saves.
_FEWEST_ROWS_PER_GROUP, _FEWEST_RESULTS_PER_ROW = 192, 768


def is_by_step(scale: torch.Tensor) -> bool:
    """Whether each step's scales are contiguous, from a 16-byte boundary."""
    return scale.ndim == 2 and scale.stride(0) == 1 and scale.stride(1) % 4 == 0 and scale.data_ptr() % 16 == 0


def empty_by_step(like: torch.Tensor, rows: int, steps: int) -> torch.Tensor:
    """Unwritten [rows, steps] scales, contiguous along the rows."""
    return like.new_empty(steps, rows + -rows % _SECTOR_ITEMS, dtype=torch.float32).mT[:rows]


def scales_for(
    tile: Tile, scale: torch.Tensor, live_rows: int, groups: int, cols: int
) -> tuple[torch.Tensor, ScaleTranspose | None]:
    """The scales to give a GEMM that does not gather, and the setup kernel's job if they are a copy."""
    if not tile.b_on_m or is_by_step(scale):
        return scale, None
    rows, steps = scale.shape
    if live_rows < _FEWEST_ROWS_PER_GROUP * groups or live_rows * cols < _FEWEST_RESULTS_PER_ROW * rows:
        return scale, None
    copy = empty_by_step(scale, rows, steps)
    blocks = block_count(rows, PLAN_THREADS) * block_count(steps, _BLOCK_STEPS)
    return copy, ScaleTranspose(scale.data_ptr(), *scale.stride(), Matrix.of(copy.mT), rows, steps, blocks)
