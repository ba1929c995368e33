"""The fused layer's forward pass: routing, a GEMM that gathers and activates, a second GEMM, and the combine."""

import dataclasses

import torch

from moe_gemm.backends.choice import warn_slow_path
from moe_gemm.backends.experts import Experts
from moe_gemm.backends.hopper import tiles
from moe_gemm.backends.hopper.launch import Launcher, Rows
from moe_gemm.backends.hopper.prefetch import prefetch_for
from moe_gemm.backends.hopper.routing import Indices, combine, sort_slots
from moe_gemm.backends.hopper.variant import Tile
from moe_gemm.backends.layout import aligned, has_aligned_strides, is_row_major, row_major_view
from moe_gemm.backends.plan import run_setup
from moe_gemm.groups import Groups
from moe_gemm.runtime.device import device_of
from moe_gemm.runtime.device_errors import raise_recorded

Tensor = torch.Tensor


def can_fuse(experts: Experts) -> bool:
    """Whether the weights' shapes and strides suit the fused kernels. `torch.compile` can trace this."""
    _, hidden, width = experts.w_out.shape
    if hidden % 8 or width % 8 or hidden == 0 or width == 0:
        return False
    same_orientation = is_row_major(experts.w_in[0]) == is_row_major(experts.w_in[-1])
    return same_orientation and all(has_aligned_strides(row_major_view(w)) for w in experts.weights)


def with_aligned_weights(experts: Experts) -> Experts:
    """Addresses are unknown while `torch.compile` traces, so a misaligned weight can still get this far."""
    if all(w.data_ptr() % 16 == 0 for w in experts.weights):
        return experts
    warn_slow_path("a weight's address is not 16-byte aligned, so every call of the compiled layer copies the weights")
    *w_in, w_out = (w.clone() for w in experts.weights)
    return dataclasses.replace(experts, w_in=tuple(w_in), w_out=w_out)


def prepare(experts: Experts, rows: int, index_memory: Tensor) -> tuple[Launcher, Indices, Tile, Tile]:
    """What both passes derive from the shapes. The first tile is for the GEMMs that gather rows."""
    device = device_of(index_memory)
    raise_recorded(device.index)
    sms = device.usable_sms(experts.num_sms)
    count, hidden, width = experts.w_out.shape
    first, second = tiles.for_layer(rows, count, hidden, width, sms)
    indices = Indices(index_memory, count, min(first.rows, second.rows))
    return Launcher(device, indices.plan, sms), indices, first, second


def forward(
    x: Tensor,
    routing: Tensor | Groups,
    weights: Tensor | None,
    experts: Experts,
    out: Tensor,
    zero_gaps: bool,
    preactivation: Tensor | None,
    index_memory: Tensor,
) -> None:
    """Runs the layer for top-k ids, or for rows that are already grouped. Backward needs the last two arguments."""
    # Copies come first: the launches below read some inputs before their predecessor has finished.
    x, target, experts = aligned(x), aligned(out), with_aligned_weights(experts)
    weights = None if weights is None else weights.contiguous()
    rows = x.shape[0] if isinstance(routing, Groups) else routing.numel()
    launcher, indices, first, second = prepare(experts, rows, index_memory)
    prefetch = prefetch_for(experts.w_in[0], rows, launcher.sms == launcher.device.sm_count)
    if isinstance(routing, Groups):
        run_setup(launcher.device, routing, rows, indices.plan, prefetch=prefetch)
        tokens = Rows(x)
    else:
        sorts_weights = experts.weights_on_input or preactivation is not None
        sort_slots(
            launcher.device, routing.contiguous(), weights if sorts_weights else None, x.dtype, indices, prefetch
        )
        tokens = Rows(x, indices.row_tokens)

    hidden = x.new_empty(rows, experts.w_out.shape[2])
    launcher.activate(
        first,
        tokens,
        experts.w_in,
        hidden,
        experts.fused_activation,
        interleaved=experts.interleaved,
        bias=experts.w_in_bias,
        row_scale=indices.row_weights if experts.weights_on_input else None,
        preactivation=preactivation,
    )
    grouped = tokens.index is None
    results = target if grouped else x.new_empty(rows, x.shape[1])
    launcher.linear(
        second,
        [Rows(hidden)],
        [experts.w_out],
        results,
        bias=experts.w_out_bias,
        row_scale=weights if grouped else None,
        zero_gaps=zero_gaps and grouped,
        follows_gemm=True,
    )
    if not grouped:
        combine(launcher.device, results, indices, None if experts.weights_on_input else weights, target)
    if target is not out:
        out.copy_(target)
