"""The grouped GEMMs as `torch.library` ops, with their gradients. They trust `gemm.py` to have checked shapes.

A functional op also returns the groups as it used them, so that backward does not depend on the caller's sizes.
"""

from typing import Any

import torch

from moe_gemm.backends import dispatch
from moe_gemm.backends.layout import is_row_major
from moe_gemm.groups import Groups
from moe_gemm.ops.checks import check_no_overlap
from moe_gemm.ops.library import GROUPS_SCHEMA, define, mark_written
from moe_gemm.ops.rows import groups_of

Tensor = torch.Tensor


def product(
    x: Tensor, w: Tensor, groups: Groups, bias: Tensor | None, num_sms: int | None, main_grad: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The differentiable forward GEMM, and its groups."""
    result: tuple[Tensor, Tensor] = _PRODUCT(x, w, bias, main_grad, num_sms, *groups.flat())
    return result


def product_into(out: Tensor, x: Tensor, w: Tensor, groups: Groups, bias: Tensor | None, num_sms: int | None) -> None:
    _PRODUCT_OUT(out, x, w, bias, num_sms, *groups.flat())


def wgrad(dy: Tensor, x: Tensor, groups: Groups, num_sms: int | None) -> Tensor:
    """The differentiable weight gradient."""
    result: Tensor = _WGRAD(dy, x, num_sms, *groups.flat())[0]
    return result


def wgrad_into(out: Tensor, dy: Tensor, x: Tensor, groups: Groups, accumulate: bool, num_sms: int | None) -> None:
    _WGRAD_OUT(out, dy, x, accumulate, num_sms, *groups.flat())


def _run_product(
    x: Tensor, w: Tensor, bias: Tensor | None, main_grad: Tensor | None, num_sms: int | None, *groups: Any
) -> tuple[Tensor, Tensor]:
    y = x.new_empty(x.shape[0], w.shape[1])
    return y, dispatch.forward(x, w, Groups(*groups), bias, y, True, num_sms)


def _fake_product(x: Tensor, w: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape[0], w.shape[1]), x.new_empty(w.shape[0], 2, dtype=torch.int32)


def _run_product_out(out: Tensor, x: Tensor, w: Tensor, bias: Tensor | None, num_sms: int | None, *flat: Any) -> None:
    groups = Groups(*flat)
    check_no_overlap(out, x=x, w=w, bias=bias, m_sizes=groups.values, starts=groups.starts)
    dispatch.forward(x, w, groups, bias, out, False, num_sms)
    mark_written(out)


def _save_product(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    # main_grad changes between forward and backward by design, so it is not saved with a version.
    x, w, _, ctx.main_grad, ctx.num_sms, *_, ctx.expected_rows = inputs
    ctx.w_is_row_major = is_row_major(w)
    ctx.save_for_backward(x if w.requires_grad else None, w if x.requires_grad else None, output[1])


def _product_backward(ctx: Any, dy: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
    x, w, spans = ctx.saved_tensors
    groups, num_sms = groups_of(spans, ctx.expected_rows), ctx.num_sms
    dx = product(dy, w.mT, groups, None, num_sms)[0] if ctx.needs_input_grad[0] else None
    dw = dbias = None
    if ctx.needs_input_grad[1]:
        if ctx.main_grad is not None:
            wgrad_into(ctx.main_grad, dy, x, groups, True, num_sms)
        else:
            # In the weight's own orientation, which spares autograd a transposing copy.
            dw = wgrad(dy, x, groups, num_sms) if ctx.w_is_row_major else wgrad(x, dy, groups, num_sms).mT
    if ctx.needs_input_grad[2]:
        dbias = wgrad(dy.new_ones(dy.shape[0], 8), dy, groups, num_sms)[:, 0]  # eight columns make a 16-byte row
    return dx, dw, dbias, *[None] * 7


def _run_wgrad(dy: Tensor, x: Tensor, num_sms: int | None, *flat: Any) -> tuple[Tensor, Tensor]:
    groups = Groups(*flat)
    dw = x.new_empty(groups.values.shape[0], dy.shape[1], x.shape[1])
    return dw, dispatch.wgrad(dy, x, groups, dw, False, num_sms)


def _fake_wgrad(dy: Tensor, x: Tensor, num_sms: int | None, *flat: Any) -> tuple[Tensor, Tensor]:
    count = Groups(*flat).values.shape[0]
    return x.new_empty(count, dy.shape[1], x.shape[1]), x.new_empty(count, 2, dtype=torch.int32)


def _run_wgrad_out(out: Tensor, dy: Tensor, x: Tensor, accumulate: bool, num_sms: int | None, *flat: Any) -> None:
    groups = Groups(*flat)
    check_no_overlap(out, dy=dy, x=x, m_sizes=groups.values, starts=groups.starts)
    dispatch.wgrad(dy, x, groups, out, accumulate, num_sms)
    mark_written(out)


def _save_wgrad(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    dy, x, ctx.num_sms, *_, ctx.expected_rows = inputs
    ctx.save_for_backward(dy if x.requires_grad else None, x if dy.requires_grad else None, output[1])


def _wgrad_backward(ctx: Any, grad: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
    dy, x, spans = ctx.saved_tensors
    groups = groups_of(spans, ctx.expected_rows)
    for_dy = product(x, grad, groups, None, ctx.num_sms)[0] if ctx.needs_input_grad[0] else None
    for_x = product(dy, grad.mT, groups, None, ctx.num_sms)[0] if ctx.needs_input_grad[1] else None
    return for_dy, for_x, *[None] * 6


_TAIL = f"int? num_sms, {GROUPS_SCHEMA}"
_PRODUCT = define(
    f"grouped_gemm(Tensor x, Tensor w, Tensor? bias, Tensor? main_grad, {_TAIL}) -> (Tensor, Tensor)",
    _run_product,
    _fake_product,
    save=_save_product,
    backward=_product_backward,
)
_PRODUCT_OUT = define(
    f"grouped_gemm_out(Tensor(a!) out, Tensor x, Tensor w, Tensor? bias, {_TAIL}) -> ()", _run_product_out
)
_WGRAD = define(
    f"grouped_gemm_wgrad(Tensor dy, Tensor x, {_TAIL}) -> (Tensor, Tensor)",
    _run_wgrad,
    _fake_wgrad,
    save=_save_wgrad,
    backward=_wgrad_backward,
)
_WGRAD_OUT = define(
    f"grouped_gemm_wgrad_out(Tensor(a!) out, Tensor dy, Tensor x, bool accumulate, {_TAIL}) -> ()", _run_wgrad_out
)
