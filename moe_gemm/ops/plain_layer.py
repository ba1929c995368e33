"""The layer as grouped GEMMs and torch ops. It serves every back end and any activation, and never syncs."""

import torch

from moe_gemm.activation import Activation
from moe_gemm.backends.experts import Experts
from moe_gemm.groups import Groups
from moe_gemm.ops.checks import autocast, check_tensor, needs_grad
from moe_gemm.ops.gemm_ops import product
from moe_gemm.ops.rows import groups_of, live_rows

Tensor = torch.Tensor


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _run_experts(x: Tensor, groups: Groups, experts: Experts) -> tuple[Tensor, Tensor]:
    """Both GEMMs and the activation, and the groups as they were used."""
    count = len(experts.w_in)
    biases = (None,) * count if experts.w_in_bias is None else experts.w_in_bias.chunk(count, dim=1)
    parts = []
    for w, bias, main_grad in zip(experts.w_in, biases, experts.w_in_main_grad, strict=True):
        part, spans = product(x, w, groups, bias, experts.num_sms, main_grad)
        groups = groups_of(spans)  # so that bad sizes are reported once
        parts.append(part)
    preactivation = parts[0] if count == 1 else torch.cat(parts, dim=1)
    if isinstance(experts.activation, Activation):
        hidden = experts.activation.apply(preactivation, experts.interleaved)
    else:
        name = "the activation's result"
        hidden = autocast(name, experts.activation(preactivation))
        check_tensor(name, hidden, "[rows, I]", (x.shape[0], experts.w_out.shape[2]), x)
    return product(hidden, experts.w_out, groups, experts.w_out_bias, experts.num_sms, experts.w_out_main_grad)


def grouped(x: Tensor, groups: Groups, row_weights: Tensor | None, experts: Experts, out: Tensor | None) -> Tensor:
    y, spans = _run_experts(x, groups, experts)
    if row_weights is None and out is None:
        return y
    live = live_rows(spans, x.shape[0])
    if row_weights is not None:
        y = (_wide(y) * row_weights[:, None].where(live, 0)).to(x.dtype)
    return y if out is None else out.copy_(y.where(live, out))


def routed(x: Tensor, ids: Tensor, weights: Tensor, experts: Experts, out: Tensor | None) -> Tensor:
    (tokens, top_k), count, hidden = ids.shape, experts.w_out.shape[0], x.shape[1]
    live = (ids >= 0) & (ids < count)
    weights = weights.where(live, 0)[:, :, None]
    # Skipped slots sort past the last expert, into rows of no group, whose results are zero.
    sorted_ids, order = ids.where(live, count).flatten().int().sort(stable=True)
    ends = torch.searchsorted(sorted_ids, torch.arange(count, dtype=torch.int32, device=x.device), right=True)
    if experts.weights_on_input:
        rows = (_wide(x)[:, None] * weights).to(x.dtype).flatten(0, 1).index_select(0, order)
    elif needs_grad(x):
        # With one source per row, the gradient needs no atomics, whose order would change its bits.
        rows = x[:, None].expand(tokens, top_k, hidden).flatten(0, 1).index_select(0, order)
    else:
        rows = x.index_select(0, order // max(top_k, 1))
    y, _ = _run_experts(rows, Groups.from_offsets(ends), experts)
    slot_rows = torch.empty_like(order).scatter(0, order, torch.arange(order.shape[0], device=x.device))
    results = _wide(y.index_select(0, slot_rows)).view(tokens, top_k, hidden)
    total = (results if experts.weights_on_input else results * weights).sum(1).to(x.dtype)
    return total if out is None else out.copy_(total)
