"""The layer's backward pass: at most four GEMMs and a combine, on the forward pass's plan.

Each LoRA adds three thin GEMMs.
"""

import math
from typing import Any

import torch

from moe_gemm.backends import rows
from moe_gemm.backends.base import SUMMED_COLUMNS, ActivationGrad, Gemm, Linear, Rows, Schedule, Wgrad
from moe_gemm.backends.choice import fusing
from moe_gemm.checks import wide_dtype
from moe_gemm.formats.base import PLAIN, Operand, block_count
from moe_gemm.layer import low_rank
from moe_gemm.layer.operands import Refs, layer_weights
from moe_gemm.runtime.builder import Builder, Ref
from moe_gemm.runtime.layout import aligned, is_row_major

Tensor = torch.Tensor
_KEPT = ("kept.preactivation_grad", "kept.weighted_activation")
_VECTOR = 8  # A GEMM against a single column gets this many copies of it, which make an aligned row of 16 bytes.


def backward(builder: Builder, refs: Refs, options: dict[str, Any]) -> None:
    """Writes the gradient of each input that has a buffer called "out.<its name>".

    The gradients of the weights that `options["accumulated"]` names are added to their buffers. A pass for the inputs
    may be given "out.kept.*" for its first GEMM's results. A pass for the weights then gets them as "kept.*".
    The option "plans_again" says that the forward pass had weights of another format, and so other tiles.
    """
    grads = {name.removeprefix("out."): ref for name, ref in refs.items() if name.startswith("out.")}
    preactivation, routed, on_input = refs["preactivation"], options["routed"], options["weights_on_input"]
    count, dtype, accumulated = preactivation.shape[0], preactivation.dtype, options["accumulated"]
    if count == 0:
        for name in grads.keys() - accumulated:
            builder.call(Tensor.zero_, grads[name])
        return
    layer = layer_weights(builder, refs, options)
    experts, hidden_size, width = layer.shape
    sizes = (experts, count, math.prod(refs["topk_weights"].shape) if routed else 0)
    schedule = Schedule(builder, fusing(builder.gpu, layer, options), layer, sizes, refs["indices"], options, dtype)
    if options.get("plans_again"):
        schedule.plan_again()
    index, slot_rows = None, None
    if routed:
        shape = refs["topk_weights"].shape
        index, slot_rows = schedule.row_tokens, Ref(schedule.slot_rows.address, shape, (shape[1], 1), torch.int32)
    dy, x = (Rows(aligned(builder, builder.matrix(refs[name])), index) for name in ("dy", "x"))
    topk_weights = refs.get("topk_weights") and builder.contiguous(refs["topk_weights"])
    row_weights = None if on_input else schedule.row_weights if routed else topk_weights
    if row_weights is not None and len(row_weights.shape) == 2:
        row_weights = builder.flatten(row_weights)

    # One GEMM goes back through w_out and the activation, and recomputes the activation for w_out's gradient.
    needs_row_grads = "x" in grads or (on_input and "topk_weights" in grads)
    first = ActivationGrad(preactivation, layer.fused_activation, layer.interleaved, row_weights)
    first.preactivation_grad, first.weighted_activation = (refs.get(name) or grads.get(name) for name in _KEPT)
    is_kept = any(name in refs for name in _KEPT)
    if not first.preactivation_grad and (needs_row_grads or any(name.startswith("w_in") for name in grads)):
        first.preactivation_grad = builder.empty(preactivation.shape, dtype)
    if not first.weighted_activation and ("w_out" in grads or "w_out_lora.a" in grads):
        first.weighted_activation = builder.empty((count, width), dtype)
    if "topk_weights" in grads and not on_input:
        first.topk_weight_grads = builder.zeros((block_count(width, SUMMED_COLUMNS), count), wide_dtype(dtype))
    runs_first = not is_kept and (first.preactivation_grad or first.weighted_activation or first.topk_weight_grads)
    term = None
    if "w_out_lora" in layer.loras and (runs_first or "w_out_lora.a" in grads):
        term = low_rank.backward_term(schedule, dy, layer.loras["w_out_lora"])
    if runs_first:
        schedule.run(Gemm((dy,), (_transposed(layer.w_out),), first, low_rank=term))

    if "w_out" in grads:
        _wgrad(schedule, dy, Rows(first.weighted_activation), grads["w_out"], "w_out" in accumulated)
    if term is not None and "w_out_lora.a" in grads:
        low_rank.factor_grad(schedule, term.x, Rows(first.weighted_activation), grads["w_out_lora.a"])
    if "w_out_lora.b" in grads:
        reduced = _weighted(builder, refs["reduced.w_out_lora"], row_weights)
        low_rank.factor_grad(schedule, reduced, dy, grads["w_out_lora.b"].mT)
    if "w_out_bias" in grads:
        _bias_grad(schedule, dy, row_weights, {"": grads["w_out_bias"]})
    if first.topk_weight_grads is not None:
        bias_term = refs.get("w_out_bias") and _bias_term(schedule, dy, refs["w_out_bias"])
        builder.call(_sum_topk_weight_grads, first.topk_weight_grads, bias_term, slot_rows, grads["topk_weights"])
    if first.preactivation_grad is None:
        return

    parts = tuple(map(Rows, first.preactivation_grad.chunk(len(layer.w_in), 1)))
    if biases := {name.removeprefix("w_in_bias"): ref for name, ref in grads.items() if name.startswith("w_in_bias")}:
        _bias_grad(schedule, Rows(first.preactivation_grad), None, biases)
    term = None
    if "w_in_lora" in layer.loras and (needs_row_grads or "w_in_lora.a" in grads):
        term = low_rank.backward_term(schedule, Rows(first.preactivation_grad), layer.loras["w_in_lora"])
    if needs_row_grads:
        row_grads = builder.empty((count, hidden_size), dtype) if routed else builder.matrix(grads["x"])
        linear = Linear(row_grads, zero_gaps=not routed)
        schedule.run(Gemm(parts, tuple(map(_transposed, layer.w_in)), linear, low_rank=term))
        if routed and "x" in grads:
            rows.combine(schedule, row_grads, topk_weights if on_input else None, grads["x"])
        if on_input and "topk_weights" in grads:
            builder.call(_input_topk_weight_grads, row_grads, x, slot_rows, grads["topk_weights"])
    if on_input and "kept.preactivation_grad" not in grads:
        builder.call(lambda grad, weights: grad.mul_(weights[:, None]), first.preactivation_grad, schedule.row_weights)
    for name, part in zip(("w_in",) if len(parts) == 1 else ("w_in.gate", "w_in.up"), parts, strict=True):
        if name in grads:
            _wgrad(schedule, part, x, grads[name], name in accumulated)
    if term is not None and "w_in_lora.a" in grads:
        reduced_grad = _weighted(builder, term.x, schedule.row_weights if on_input else None)
        low_rank.factor_grad(schedule, reduced_grad, x, grads["w_in_lora.a"])
    if "w_in_lora.b" in grads:
        low_rank.factor_grad(
            schedule, refs["reduced.w_in_lora"], Rows(first.preactivation_grad), grads["w_in_lora.b"].mT
        )


def _weighted(builder: Builder, values: Ref, row_weights: Ref | None) -> Ref:
    if row_weights is None:
        return values
    result = builder.empty(values.shape, values.dtype)
    builder.call(lambda t, weights, out: torch.mul(t, weights[:, None], out=out), values, row_weights, result)
    return result


def _transposed(w: Operand) -> Operand:
    return Operand(w.format, w.values.mT)


def _wgrad(schedule: Schedule, left: Rows, right: Rows, out: Ref, accumulate: bool = False) -> None:
    if not is_row_major(out):
        left, right, out = right, left, out.mT
    with schedule.builder.writing(out, aligned(schedule.builder, out)) as target:
        schedule.run(Wgrad(left, right, target, accumulate))


def _bias_grad(schedule: Schedule, grad: Rows, row_weights: Ref | None, targets: dict[str, Ref]) -> None:
    """Sums each group's weighted rows, as a wgrad against one column. `targets` are by "", ".gate" or ".up"."""
    builder, dtype, columns = schedule.builder, grad.values.dtype, grad.values.shape[1]
    column = builder.empty((len(grad), _VECTOR), dtype)
    builder.call(lambda t, weights: t.fill_(1) if weights is None else t.copy_(weights[:, None]), column, row_weights)
    sums = builder.empty((schedule.groups, _VECTOR, columns), dtype)
    _wgrad(schedule, Rows(column), grad, sums)
    for part, target in targets.items():
        chosen = sums.narrow(2, columns // 2 if part == ".up" else 0, target.shape[1])
        builder.call(lambda out, copies: out.copy_(copies[:, 0]), target, chosen)


def _bias_term(schedule: Schedule, dy: Rows, bias: Ref) -> Ref:
    """For each row, dy . bias[its group], which is the bias's share of the top-k weight's gradient."""
    (count, columns), builder = bias.shape, schedule.builder
    copies = Ref(bias.address, (count, _VECTOR, columns), (bias.strides[0], 0, bias.strides[1]), bias.dtype)
    products = builder.zeros((len(dy), _VECTOR), bias.dtype)
    schedule.run(Gemm((dy,), (Operand(PLAIN.name, builder.copy(copies)),), Linear(products), is_thin=True))
    return products


def _sum_topk_weight_grads(parts: Tensor, bias_term: Tensor | None, slot_rows: Tensor | None, out: Tensor) -> None:
    """A skipped slot has row -1. With a row for every slot, the last row is then in no group, so its sum is zero."""
    by_row = parts.sum(0) if bias_term is None else parts.sum(0) + bias_term[:, 0]
    if len(by_row) < out.numel():
        by_row = torch.nn.functional.pad(by_row, (0, 1))
    out.copy_(by_row.view(out.shape) if slot_rows is None else by_row[slot_rows])


def _input_topk_weight_grads(row_grads: Tensor, x: Rows, slot_rows: Tensor, out: Tensor) -> None:
    # Rows past the last group have junk for a token and for a gradient, and nothing keeps their results.
    tokens, wide = x.values.index_select(0, x.index.clamp(0, len(x.values) - 1)), wide_dtype(row_grads.dtype)
    out.copy_(torch.linalg.vecdot(row_grads.to(wide), tokens.to(wide))[slot_rows].where(slot_rows >= 0, 0))
