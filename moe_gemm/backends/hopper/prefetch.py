"""Decides which weights the kernel that writes the plan pulls into L2; see weight_prefetch.cuh."""

from moe_gemm.backends.structs import WeightPrefetch
from moe_gemm.runtime.builder import Ref
from moe_gemm.runtime.layout import row_major_view

_BLOCKS = 64
_BYTES = 10 << 20  # About what memory can deliver before the GEMM issues its first load.
_MOST_ROWS = 256  # With more rows the GEMM takes so long that the gain is lost in it.
_FEW_ROWS = 32  # Past this it pays only while groups have about two rows at most. Each row asks for its group again.


def prefetch_for(w: Ref, rows: int, all_sms: bool) -> WeightPrefetch:
    """For a GEMM of `rows` rows with `w`. The spare blocks spread out, so they are for calls that may use every SM."""
    groups, matrices = min(rows, w.shape[0]), row_major_view(w)
    most_rows = min(_MOST_ROWS, max(_FEW_ROWS, 2 * w.shape[0]))
    if not all_sms or rows > most_rows or matrices.strides[1] != matrices.shape[2]:
        return WeightPrefetch()
    matrix_bytes = w.shape[1] * w.shape[2] * w.dtype.itemsize
    chunk_bytes = min(_BYTES // groups, matrix_bytes) // _BLOCKS // 128 * 128
    return WeightPrefetch(w.address, w.strides[0] * w.dtype.itemsize, _BLOCKS if chunk_bytes else 0, chunk_bytes)
