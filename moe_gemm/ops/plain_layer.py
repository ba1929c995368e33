"""The layer as grouped GEMMs and torch ops. It serves every back end and any activation, and never syncs."""

import torch

from moe_gemm.activation import Activation
from moe_gemm.backends.experts import Experts
from moe_gemm.backends.fp8 import FP8, Scales
from moe_gemm.groups import Groups
from moe_gemm.ops import fp8_ops
from moe_gemm.ops.checks import autocast, check_tensor, needs_grad
from moe_gemm.ops.gemm_ops import product
from moe_gemm.ops.rows import groups_of, live_rows

Tensor = torch.Tensor


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _quantized(x: Tensor, scale: Tensor | None, experts: Experts) -> tuple[Tensor, Tensor | None]:
    """The rows as the weights need them, with their scales if those are FP8."""
    return (x, scale) if experts.fp8 is None or scale is not None else fp8_ops.quantize(x, experts.fp8.row_block)


def _run_experts(x: Tensor, x_scale: Tensor | None, groups: Groups, experts: Experts) -> tuple[Tensor, Tensor]:
    """Both GEMMs and the activation, and the groups as they were used."""
    count, fp8 = len(experts.w_in), experts.fp8
    in_biases = (None,) * count if experts.w_in_bias is None else experts.w_in_bias.chunk(count, dim=1)

    def multiply(rows: Tensor, scale: Tensor | None, groups: Groups, i: int) -> tuple[Tensor, Tensor]:
        w, bias = experts.weights[i], (*in_biases, experts.w_out_bias)[i]
        if fp8 is None or scale is None:
            return product(
                rows, w, groups, bias, experts.num_sms, (*experts.w_in_main_grad, experts.w_out_main_grad)[i]
            )
        scales = Scales(scale, ((*fp8.w_in, fp8.w_out)[i],), fp8.fast_accum)
        return fp8_ops.product(experts.dtype, rows, w, scales, groups, bias, experts.num_sms)

    parts, groups = [], groups.expecting(experts.expected_rows)
    for i in range(count):
        part, spans = multiply(x, x_scale, groups, i)
        groups = groups_of(spans, experts.expected_rows)  # so that bad sizes are reported once
        parts.append(part)
    preactivation = parts[0] if count == 1 else torch.cat(parts, dim=1)
    if isinstance(experts.activation, Activation):
        hidden = experts.activation.apply(preactivation, experts.interleaved)
    else:
        name = "the activation's result"
        hidden = autocast(name, experts.activation(preactivation))
        check_tensor(name, hidden, "[rows, I]", (x.shape[0], experts.w_out.shape[2]), preactivation)
    return multiply(*_quantized(hidden, None, experts), groups, count)


def _rows_of_slots(x: Tensor, weights: Tensor, order: Tensor, experts: Experts) -> tuple[Tensor, Tensor | None]:
    """The input of each slot in `order`, and its scales if the weights are FP8."""
    (tokens, top_k, _), hidden = weights.shape, x.shape[1]
    token_of_row = order // max(top_k, 1)
    x, scale = _quantized(x, experts.fp8.x if experts.fp8 else None, experts)
    if scale is not None:
        scale = scale.expand(tokens, *scale.shape[1:]).index_select(0, token_of_row)
        if experts.weights_on_input:
            scale = scale * weights.flatten()[order].float()[(..., *[None] * (scale.ndim - 1))]
        return x.view(torch.uint8).index_select(0, token_of_row).view(FP8), scale
    if experts.weights_on_input:
        return (_wide(x)[:, None] * weights).to(x.dtype).flatten(0, 1).index_select(0, order), None
    if needs_grad(x):
        # With one source per row, the gradient needs no atomics, whose order would change its bits.
        return x[:, None].expand(tokens, top_k, hidden).flatten(0, 1).index_select(0, order), None
    return x.index_select(0, token_of_row), None


def grouped(x: Tensor, groups: Groups, row_weights: Tensor | None, experts: Experts, out: Tensor | None) -> Tensor:
    y, spans = _run_experts(*_quantized(x, experts.fp8.x if experts.fp8 else None, experts), groups, experts)
    if row_weights is None and out is None:
        return y
    live = live_rows(spans, x.shape[0])
    if row_weights is not None:
        y = (_wide(y) * row_weights[:, None].where(live, 0)).to(y.dtype)
    return y if out is None else out.copy_(y.where(live, out))


def routed(x: Tensor, ids: Tensor, weights: Tensor, experts: Experts, out: Tensor | None) -> Tensor:
    (tokens, top_k), count, hidden = ids.shape, experts.w_out.shape[0], x.shape[1]
    live = (ids >= 0) & (ids < count)
    weights = weights.where(live, 0)[:, :, None]
    # Skipped slots sort past the last expert, into rows of no group, whose results are zero.
    sorted_ids, order = ids.where(live, count).flatten().int().sort(stable=True)
    ends = torch.searchsorted(sorted_ids, torch.arange(count, dtype=torch.int32, device=x.device), right=True)
    y, _ = _run_experts(*_rows_of_slots(x, weights, order, experts), Groups.from_offsets(ends), experts)
    slot_rows = torch.empty_like(order).scatter(0, order, torch.arange(order.shape[0], device=x.device))
    results = _wide(y.index_select(0, slot_rows)).view(tokens, top_k, hidden)
    total = (results if experts.weights_on_input else results * weights).sum(1).to(y.dtype)
    return total if out is None else out.copy_(total)
