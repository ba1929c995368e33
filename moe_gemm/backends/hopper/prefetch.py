"""Decides which weights the kernel that writes the plan pulls into L2; see weight_prefetch.cuh."""

import torch

from moe_gemm.backends.layout import row_major_view
from moe_gemm.backends.structs import WeightPrefetch

_BLOCKS = 64
_BYTES = 10 << 20  # what memory delivers before the GEMM's first load
_MOST_ROWS = 32  # with more, the GEMM is long and the gain lost in it


def prefetch_for(w: torch.Tensor, rows: int, all_sms: bool) -> WeightPrefetch:
    """For a GEMM of `rows` rows with `w`. The spare blocks spread out, so they are for calls that may use every SM."""
    groups, matrices = min(rows, w.shape[0]), row_major_view(w)
    if not all_sms or rows > _MOST_ROWS or matrices.stride(1) != matrices.shape[2]:
        return WeightPrefetch()
    matrix_bytes = w.shape[1] * w.shape[2] * w.element_size()
    chunk_bytes = min(_BYTES // groups, matrix_bytes) // _BLOCKS // 128 * 128
    return WeightPrefetch(w.data_ptr(), w.stride(0) * w.element_size(), _BLOCKS if chunk_bytes else 0, chunk_bytes)
