"""Estimates a GEMM's time for a tile, from shapes alone. `python -m benchmarks.tiles` measures how well it chooses."""

import math
from typing import NamedTuple

from moe_gemm.backends.hopper.prefetch import MOST_PREFETCHED_ROWS
from moe_gemm.backends.hopper.variant import LINE_BYTES, PANEL_ROWS, Tile


class Rates(NamedTuple):
    """An H100's, fitted to measurements. Times are in cycles of a loaded SM."""

    memory_bytes: float = 1970  # per cycle, from device memory
    l2_bytes: float = 5820  # per cycle, to all SMs
    sm_bytes: float = 56.7  # per cycle, into one SM
    latency: float = 2020  # of a load, which the stages overlap
    tile: float = 81  # between one tile's last step and the next one's first
    stored: float = 0.025  # per result
    late_start: float = 1200
    cluster: float = 1510  # to start and end clusters
    tail: float = 0.74  # the share of a tile by which the last block finishes late
    overlap: float = 2.95  # the limits add as a norm of this order: infinity would be perfect overlap
    launches: float = 8300


class Shape(NamedTuple):
    rows: int
    groups: int
    cols: int
    depth_bytes: int


RATES = Rates()
CYCLES_PER_MICROSECOND = 1600
# A routing's group sizes relative to their mean, one for each eighth of the groups: log-normal, with a sigma of 0.5.
_SKEW = (0.418, 0.578, 0.705, 0.832, 0.973, 1.149, 1.402, 1.943)
_STAGES_BYTES = 200 * 1024  # roughly, after the staging buffers


def _step_cycles(tile: Tile, width: float, block_scales: bool, rates: Rates) -> float:
    panels = tile.consumers * tile.atoms
    # An MMA takes half a cycle per row of B, unless it waits for shared memory's 128 bytes a cycle.
    mma = 4 * panels * max(width / 2, (PANEL_ROWS + width) / 4)
    scale_reads = tile.consumers * width if block_scales and not tile.b_on_m else 0
    stages = _STAGES_BYTES // ((panels * PANEL_ROWS + tile.width) * LINE_BYTES)
    return max(mma + scale_reads, (panels * PANEL_ROWS + width) * LINE_BYTES / rates.sm_bytes, rates.latency / stages)


def cycles(tile: Tile, shape: Shape, sms: int, block_scales: bool = False, rates: Rates = RATES) -> float:
    """The combined time of three limits: the busiest SM, L2 and device memory."""
    live = max(1.0, min(shape.rows, shape.groups * -math.expm1(-shape.rows / shape.groups)))
    skew = _SKEW if shape.groups > 1 else (1.0,)
    steps, col_tiles = math.ceil(shape.depth_bytes / LINE_BYTES), math.ceil(shape.cols / tile.cols)
    tiles = busy = longest = l2_bytes = 0.0
    for share in skew:
        group_rows = max(1.0, share * shape.rows / live)
        row_tiles = math.ceil(group_rows / tile.rows)
        rows = group_rows / row_tiles
        width = min(tile.width, max(tile.width_step, rows * tile.width / tile.rows + tile.width_step / 2))
        results = width * tile.consumers * tile.atoms * PANEL_ROWS
        time = steps * _step_cycles(tile, width, block_scales, rates) + rates.tile + rates.stored * results
        count = live / len(skew) * row_tiles * col_tiles
        tiles, busy, longest = tiles + count, busy + count * time, max(longest, time)
        l2_bytes += count * (min(tile.cols, shape.cols) + rows) * shape.depth_bytes
    clusters = sms // tile.cluster
    sm_time = max(longest, busy / clusters + rates.tail * busy / tiles * min(1.0, tiles / clusters) ** 2)
    memory_bytes = (live * shape.cols + shape.rows) * shape.depth_bytes + 2 * shape.rows * shape.cols
    limits = (sm_time, l2_bytes / rates.l2_bytes, memory_bytes / rates.memory_bytes)
    # Two consumers take all of an SM's registers, so their block cannot start beside one that prefetches weights.
    late_start = rates.late_start if tile.consumers == 2 and shape.rows <= MOST_PREFETCHED_ROWS else 0
    combined: float = sum(limit**rates.overlap for limit in limits) ** (1 / rates.overlap)
    return combined + late_start + rates.cluster * (tile.cluster - 1) + rates.launches
