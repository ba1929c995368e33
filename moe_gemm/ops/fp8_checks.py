"""Checks of FP8 operands and their scales."""

import torch

from moe_gemm.backends.fp8 import FP8, block_count
from moe_gemm.backends.layout import is_row_major
from moe_gemm.ops.checks import check_is_tensor, check_tensor, needs_grad

Tensor = torch.Tensor
RESULT_DTYPES = (torch.bfloat16, torch.float16)
_RECIPES = (
    "The recipes are: row scales [] or [M] with weight scales [], [G] or [G, N]; and "
    "row scales [M, ceil(K/128)] with weight scales [G, ceil(N/128), ceil(K/128)]"
)


def _check_scale(name: str, scale: Tensor, shapes: list[tuple[int, ...]], like: Tensor) -> None:
    check_is_tensor(name, scale)
    check_tensor(name, scale, "", (None,) * scale.ndim, like, (torch.float32,))
    if not any(len(shape) == scale.ndim and shape == tuple(scale.shape) for shape in shapes):
        needed = " or ".join(str(list(shape)) for shape in shapes)
        raise ValueError(f"{name} has shape {list(scale.shape)}; here it must be {needed}. {_RECIPES}")


def check_fp8_weight(name: str, w: Tensor, scale: Tensor, by_block: bool | None = None) -> bool:
    """Checks a [G, N, K] weight, and its scale for one recipe or for either. Returns whether the scale is by block."""
    if w.dtype != FP8:
        raise TypeError(f"{name} is {w.dtype}; with a scale it must be {FP8}")
    if not is_row_major(w):
        raise ValueError(f"{name} has strides {w.stride()}; FP8 weights must be contiguous along K, their last axis")
    count, n, k = w.shape
    by_row: list[tuple[int, ...]] = [] if by_block else [(), (count,), (count, n)]
    grid: list[tuple[int, ...]] = [] if by_block is False else [(count, block_count(n), block_count(k))]
    _check_scale(f"{name}_scale", scale, by_row + grid, w)
    return scale.ndim == 3


def checked_x_scale(x: Tensor, scale: Tensor, by_block: bool) -> Tensor:
    """The scales of x, for x as a matrix."""
    rows = tuple(x.shape[:-1])
    _check_scale("x_scale", scale, [(*rows, block_count(x.shape[-1]))] if by_block else [(), rows], x)
    return scale.flatten(0, 1) if x.ndim == 3 and scale.ndim else scale


def check_no_grad(*tensors: Tensor | None) -> None:
    if needs_grad(*tensors):
        raise ValueError(
            "an input requires a gradient, but FP8 is for inference and has none; "
            "call it under torch.no_grad(), or train with 16-bit weights"
        )
