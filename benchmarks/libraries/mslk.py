"""MSLK's CUTLASS grouped GEMMs. Sizes and scales are put into its layouts beforehand, outside the time."""

import importlib
from collections.abc import Callable, Sequence
from types import ModuleType

import torch

from benchmarks.cases import Rival
from moe_gemm.integrations.fbgemm.packed_rows import scale_positions

Tensor = torch.Tensor


def load() -> ModuleType:
    importlib.import_module("mslk.gemm")
    return importlib.import_module("mslk")


def gemm(x: Tensor, w: Tensor, sizes: Sequence[Tensor]) -> Rival:
    return _rival("bf16bf16bf16_grouped_stacked", sizes, lambda _: (x, w))


def dgrad(dy: Tensor, w: Tensor, sizes: Sequence[Tensor]) -> Rival:
    return _rival("bf16bf16bf16_grouped_grad", sizes, lambda _: (dy, w.mT))


def wgrad(dy: Tensor, x: Tensor, sizes: Sequence[Tensor]) -> Rival:
    return _rival("bf16bf16bf16_grouped_wgrad", sizes, lambda _: (dy, x))


def fp8_row(x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, sizes: Sequence[Tensor]) -> Rival:
    return _rival("f8f8bf16_rowwise_grouped_stacked", sizes, lambda _: (x, w, x_scale, w_scale))


def fp8_block(x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, sizes: Sequence[Tensor]) -> Rival:
    x_scales, grid = [_in_group_order(x_scale, m_sizes) for m_sizes in sizes], w_scale.mT.contiguous()
    return _rival("f8f8bf16_groupwise_grouped", sizes, lambda i: (x, w, x_scales[i], grid))


def _in_group_order(x_scale: Tensor, m_sizes: Tensor) -> Tensor:
    rows, blocks = x_scale.shape
    flat = x_scale.new_empty(rows * blocks)
    flat[scale_positions(m_sizes, rows, blocks)] = x_scale.T
    return flat.view(rows, blocks)


def _op(name: str) -> Callable[..., Tensor]:
    load()
    op: Callable[..., Tensor] = getattr(torch.ops.mslk, name)
    return op


def _rival(name: str, sizes: Sequence[Tensor], operands: Callable[[int], tuple[Tensor, ...]]) -> Rival:
    op, wide_sizes = _op(name), [m_sizes.long() for m_sizes in sizes]
    return Rival(lambda i: op(*operands(i), wide_sizes[i]))
