"""The FP8 GEMM and the quantiser as `torch.library` ops. They trust `fp8.py` to have checked shapes."""

from typing import Any

import torch

from moe_gemm.backends import dispatch
from moe_gemm.backends.fp8 import BLOCK, Block, Scales, empty_quantized
from moe_gemm.backends.quantize import quantize as run_quantize
from moe_gemm.groups import Groups
from moe_gemm.ops.checks import check_no_overlap
from moe_gemm.ops.library import GROUPS_SCHEMA, define, mark_written

Tensor = torch.Tensor


def quantize(t: Tensor, block: Block) -> tuple[Tensor, Tensor]:
    result: tuple[Tensor, Tensor] = _QUANTIZE(t, 0 if block is None else block[0])
    return result


def product(
    dtype: torch.dtype, x: Tensor, w: Tensor, scales: Scales, groups: Groups, bias: Tensor | None, num_sms: int | None
) -> tuple[Tensor, Tensor]:
    """The GEMM's result, and the groups as it used them."""
    result: tuple[Tensor, Tensor] = _PRODUCT(
        dtype, x, w, bias, scales.x, scales.w[0], scales.fast_accum, num_sms, *groups.flat()
    )
    return result


def product_into(
    out: Tensor, x: Tensor, w: Tensor, scales: Scales, groups: Groups, bias: Tensor | None, num_sms: int | None
) -> None:
    _PRODUCT_OUT(out, x, w, bias, scales.x, scales.w[0], scales.fast_accum, num_sms, *groups.flat())


def _block(rows: int) -> Block:
    return (rows, BLOCK) if rows else None


def _multiply(out: Tensor, fresh: bool, x: Tensor, w: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    x_scale, w_scale, fast_accum, num_sms, *flat = rest
    groups = Groups(*flat)
    if not fresh:
        check_no_overlap(
            out, x=x, w=w, bias=bias, x_scale=x_scale, w_scale=w_scale, m_sizes=groups.values, starts=groups.starts
        )
    return dispatch.forward_fp8(x, w, groups, bias, out, fresh, num_sms, Scales(x_scale, (w_scale,), fast_accum))


def _run_product(dtype: torch.dtype, x: Tensor, w: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    y = x.new_empty(x.shape[0], w.shape[1], dtype=dtype)
    return y, _multiply(y, True, x, w, *rest)


def _fake_product(dtype: torch.dtype, x: Tensor, w: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape[0], w.shape[1], dtype=dtype), x.new_empty(w.shape[0], 2, dtype=torch.int32)


def _run_product_out(out: Tensor, *arguments: Any) -> None:
    _multiply(out, False, *arguments)
    mark_written(out)


_QUANTIZE = define(
    "quantize_fp8(Tensor t, int block_rows) -> (Tensor, Tensor)",
    lambda t, rows: run_quantize(t, _block(rows)),
    lambda t, rows: empty_quantized(t, _block(rows)),
)
_OPERANDS = (
    f"Tensor x, Tensor w, Tensor? bias, Tensor x_scale, Tensor w_scale, bool fast_accum, int? num_sms, {GROUPS_SCHEMA}"
)
_PRODUCT = define(f"grouped_gemm_fp8(ScalarType dtype, {_OPERANDS}) -> (Tensor, Tensor)", _run_product, _fake_product)
_PRODUCT_OUT = define(f"grouped_gemm_fp8_out(Tensor(a!) out, {_OPERANDS}) -> ()", _run_product_out)
