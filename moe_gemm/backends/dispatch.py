"""The one interface to the back ends. It copies tensors that no kernel can read, and picks a kernel for the rest.

Each back end has `forward` and `wgrad`, which return the groups as they used them: int32 [G, 2], start and rows.
"""

from typing import Protocol

import torch

from moe_gemm.backends import portable, reference
from moe_gemm.backends.choice import preferred_backend, warn_slow_path
from moe_gemm.backends.fp8 import ROW_BLOCK, WEIGHT_BLOCK, Scales, dequantize
from moe_gemm.backends.hopper import gemm as hopper
from moe_gemm.backends.layout import (
    aligned,
    has_contiguous_axis,
    is_aligned,
    is_row_major,
    row_major_view,
    written_through,
)
from moe_gemm.groups import Groups
from moe_gemm.runtime.device_errors import raise_recorded

Tensor = torch.Tensor


class Backend(Protocol):
    def forward(
        self,
        x: Tensor,
        w: Tensor,
        groups: Groups,
        bias: Tensor | None,
        out: Tensor,
        zero_gaps: bool,
        num_sms: int | None,
    ) -> Tensor: ...

    def wgrad(
        self, dy: Tensor, x: Tensor, groups: Groups, out: Tensor, accumulate: bool, num_sms: int | None
    ) -> Tensor: ...


def _with_own_rows(matrix: Tensor) -> Tensor:
    """Expanded gradients are routine, and one copy of the rows costs little beside a GEMM."""
    return matrix if is_row_major(matrix) and matrix.stride(-2) else matrix.clone(memory_format=torch.contiguous_format)


def _gpu_backend(name: str, tensors: dict[str, Tensor]) -> Backend:
    if any(tensor.numel() == 0 for tensor in tensors.values()):
        return portable  # TMA cannot describe an empty tensor, and there is nothing to multiply
    for label, tensor in tensors.items():
        if not is_aligned(tensor):
            warn_slow_path(
                f"the rows of {label} are not 16-byte aligned, so the portable kernel reads single elements; "
                "make N, K, the strides and the storage offset multiples of 8"
            )
            return portable
    return hopper if name == "hopper" else portable


def forward(
    x: Tensor, w: Tensor, groups: Groups, bias: Tensor | None, out: Tensor, zero_gaps: bool, num_sms: int | None
) -> Tensor:
    """out[rows of g] = x[rows of g] @ w[g].T + bias[g]. With `zero_gaps`, rows in no group become zero."""
    name = preferred_backend(x.device)
    if name == "reference":
        return reference.forward(x, w, groups, bias, out, zero_gaps, num_sms)
    raise_recorded(x.get_device())
    if not has_contiguous_axis(w):
        warn_slow_path("neither of w's last two axes is contiguous, so every call copies it")
        w = w.contiguous()
    x = _with_own_rows(x)
    with written_through(out, _with_own_rows) as target:
        backend = _gpu_backend(name, {"x": x, "w": row_major_view(w), "the result": target})
        return backend.forward(x, w, groups, bias, target, zero_gaps, num_sms)


def forward_fp8(
    x: Tensor,
    w: Tensor,
    groups: Groups,
    bias: Tensor | None,
    out: Tensor,
    zero_gaps: bool,
    num_sms: int | None,
    scales: Scales,
) -> Tensor:
    """`forward` for FP8 operands. Only Hopper multiplies them as they are; the others dequantise."""
    name = preferred_backend(x.device)
    if name == "hopper" and x.numel() and w.numel() and is_aligned(w) and w.shape[1] % 8 == 0:
        raise_recorded(x.get_device())
        with written_through(out) as target:
            return hopper.forward(aligned(x), w, groups, bias, target, zero_gaps, num_sms, scales)
    if x.is_cuda and x.numel() and w.numel():
        warn_slow_path(
            "every call dequantises all FP8 weights; the FP8 kernel needs a Hopper GPU, N a multiple of 8, "
            "and K and w's strides and storage offset multiples of 16"
        )
    dtype = torch.bfloat16 if x.is_cuda else torch.float32
    x = dequantize(x, scales.x, ROW_BLOCK if scales.by_block else None, dtype)
    w = dequantize(w, scales.w[0], WEIGHT_BLOCK if scales.by_block else None, dtype)
    return forward(x, w, groups, bias, out, zero_gaps, num_sms)


def wgrad(dy: Tensor, x: Tensor, groups: Groups, out: Tensor, accumulate: bool, num_sms: int | None) -> Tensor:
    """out[g] = dy[rows of g].T @ x[rows of g], or += with `accumulate`."""
    name = preferred_backend(x.device)
    if name == "reference":
        return reference.wgrad(dy, x, groups, out, accumulate, num_sms)
    raise_recorded(x.get_device())
    if not is_row_major(out) and is_row_major(out.mT):
        dy, x, out = x, dy, out.mT
    dy, x = _with_own_rows(dy), _with_own_rows(x)
    with written_through(out, _with_own_rows) as target:
        return _gpu_backend(name, {"dy": dy, "x": x, "the result": target}).wgrad(
            dy, x, groups, target, accumulate, num_sms
        )
