"""CUTLASS's stock grouped kernel, fed by the setup kernel: any shape and address, on any GPU from SM80."""

import ctypes
import functools

import torch

from moe_gemm.backends.layout import is_aligned, is_row_major, row_major_view
from moe_gemm.backends.plan import new_plan, write_plan
from moe_gemm.backends.structs import ELEMENTS, PortableArguments, PortableOperand, PortableRequest
from moe_gemm.groups import Groups
from moe_gemm.runtime.device import device_of
from moe_gemm.runtime.kernel import Kernel

_GROUP_ROWS = -1  # in a problem size, stands for each group's row count
_WORDS_PER_PROBLEM = 10  # int64: four pointers, four strides and three int32 sizes
_BLOCKS_PER_SM = 2


class PortableParams(ctypes.Structure):
    _fields_ = (("arguments", PortableArguments), ("beta", ctypes.c_float))


@functools.cache
def kernel(element: torch.dtype, output: torch.dtype, a_row_major: bool, b_row_major: bool, aligned: bool) -> Kernel:
    # cp.async cannot copy single elements. The two-stage loop that can holds them in registers, so its tile is smaller.
    # A transposed A needs more registers too.
    m, n, k, stages = (64, 64, 32, 2) if not aligned else (128, 128, 32, 5) if a_row_major else (128, 64, 32, 5)
    shared_bytes = stages * (m + n) * k * element.itemsize + 2048
    macros: dict[str, str | int] = {
        "ELEMENT": ELEMENTS[element],
        "OUTPUT": ELEMENTS[output],
        "LAYOUT_A": "RowMajor" if a_row_major else "ColumnMajor",
        "LAYOUT_B": "RowMajor" if b_row_major else "ColumnMajor",
        "ALIGNMENT": 8 if aligned else 1,
        "TILE_M": m,
        "TILE_N": n,
        "TILE_K": k,
        "STAGES": stages,
        "SHARED_BYTES": shared_bytes,
    }
    return Kernel("portable.cu", "portable_gemm", tuple(macros.items()), threads=128, shared_bytes=shared_bytes)


def _by_rows(matrix: torch.Tensor) -> PortableOperand:
    return PortableOperand(matrix.data_ptr(), matrix.stride(0) * matrix.element_size(), 0, matrix.stride(0))


def _by_group(matrices: torch.Tensor) -> PortableOperand:
    group_bytes = matrices.stride(0) * matrices.element_size()
    return PortableOperand(matrices.data_ptr(), 0, group_bytes, row_major_view(matrices).stride(1))


def request_arrays(
    groups: torch.Tensor, operands: tuple[PortableOperand, ...], size: tuple[int, int, int], zero_gaps: bool
) -> tuple[PortableRequest, torch.Tensor]:
    """Asks the setup kernel for the arrays of D = A B + C. Also returns their memory."""
    count = 2 * len(groups) + 1 if zero_gaps else len(groups)
    memory = groups.new_empty(_WORDS_PER_PROBLEM * count, dtype=torch.int64)
    return PortableRequest(PortableArguments(memory.data_ptr(), count), operands, *size, zero_gaps), memory


def _run(
    gemm: Kernel | None, groups: Groups, rows: int, request: PortableRequest, beta: bool, sms: int | None
) -> torch.Tensor:
    device = device_of(groups.values)
    plan, spans = new_plan(groups.values, len(groups.values), tile_rows=128)
    write_plan(device, groups, rows, plan, request)
    if gemm is None:  # a rank with no tokens should not wait for a compile
        return spans
    # Blocks spread over every SM, so only their number can keep some SMs free.
    blocks = sms if sms is not None and sms < device.sm_count else _BLOCKS_PER_SM * device.sm_count
    gemm.launch(device, blocks, PortableParams(request.arguments, beta))
    return spans


def forward(
    x: torch.Tensor,
    w: torch.Tensor,
    groups: Groups,
    bias: torch.Tensor | None,
    out: torch.Tensor,
    zero_gaps: bool,
    num_sms: int | None,
) -> torch.Tensor:
    aligned = all(map(is_aligned, (x, row_major_view(w), out)))
    c = PortableOperand()
    if bias is not None:
        if not is_aligned(bias):
            bias = bias.clone(memory_format=torch.contiguous_format)
        c = PortableOperand(bias.data_ptr(), 0, bias.stride(0) * bias.element_size(), 0)  # every row reads the same C
    size = (_GROUP_ROWS, w.shape[1], w.shape[2])
    request, _memory = request_arrays(groups.values, (_by_rows(x), _by_group(w), c, _by_rows(out)), size, zero_gaps)
    gemm = kernel(x.dtype, out.dtype, True, not is_row_major(w), aligned) if out.numel() else None
    return _run(gemm, groups, len(x), request, bias is not None, num_sms)


def wgrad(
    dy: torch.Tensor, x: torch.Tensor, groups: Groups, out: torch.Tensor, accumulate: bool, num_sms: int | None
) -> torch.Tensor:
    operands = (_by_rows(dy), _by_rows(x), _by_group(out), _by_group(out))
    request, _memory = request_arrays(groups.values, operands, (out.shape[1], out.shape[2], _GROUP_ROWS), False)
    gemm = (
        kernel(x.dtype, out.dtype, False, True, all(map(is_aligned, (dy, x, out))))
        if dy.numel() and x.numel()
        else None
    )
    if gemm is None and not accumulate:
        out.zero_()
    return _run(gemm, groups, len(x), request, accumulate, num_sms)
