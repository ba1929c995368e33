"""Where each row lies among packed groups, worked out on the device."""

import torch
from torch.nn import functional

Tensor = torch.Tensor


def _ends(m_sizes: Tensor, rows: int) -> Tensor:
    # Bad sizes are clamped as the setup kernel clamps them, so that no index leaves its buffer.
    return m_sizes.clamp(0, rows).cumsum(0).clamp(max=rows)


def in_a_group(m_sizes: Tensor, rows: int) -> Tensor:
    """Bool [rows]."""
    return torch.arange(rows, device=m_sizes.device) < _ends(m_sizes, rows)[-1]


def scale_positions(m_sizes: Tensor, rows: int, blocks: int) -> Tensor:
    """Int64 [blocks, rows]: the flat index of each activation scale in FBGEMM's group-wise layout.

    The groups follow one another, and each holds a [blocks, its rows] matrix. Rows past the last group count as one
    more group, which makes the result a permutation.
    """
    ends = functional.pad(_ends(m_sizes, rows), (0, 1), value=rows)
    row = torch.arange(rows, device=m_sizes.device)
    group = torch.searchsorted(ends, row, right=True)
    start, end = functional.pad(ends, (1, 0))[group], ends[group]
    block = torch.arange(blocks, device=m_sizes.device)[:, None]
    return start * (blocks - 1) + row + block * (end - start)
