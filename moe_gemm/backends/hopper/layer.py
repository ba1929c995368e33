"""The fused layer's forward pass: routing, a GEMM that gathers and activates, a second GEMM, and the combine."""

import dataclasses

import torch

from moe_gemm.backends.choice import warn_slow_path
from moe_gemm.backends.experts import Experts
from moe_gemm.backends.fp8 import FP8, Scales, block_count, empty_quantized
from moe_gemm.backends.hopper import tiles
from moe_gemm.backends.hopper.launch import Launcher, Rows
from moe_gemm.backends.hopper.prefetch import prefetch_for
from moe_gemm.backends.hopper.routing import Indices, combine, sort_slots
from moe_gemm.backends.hopper.scale_layout import empty_by_step, scales_for
from moe_gemm.backends.hopper.variant import Tile
from moe_gemm.backends.layout import aligned, has_aligned_strides, is_row_major, row_major_view
from moe_gemm.backends.plan import write_plan
from moe_gemm.backends.quantize import quantize, quantize_job
from moe_gemm.groups import Groups
from moe_gemm.runtime.device import device_of
from moe_gemm.runtime.device_errors import raise_recorded

Tensor = torch.Tensor


def can_fuse(experts: Experts) -> bool:
    """Whether the weights' shapes and strides suit the fused kernels. `torch.compile` can trace this."""
    _, hidden, width = experts.w_out.shape
    vector = 16 // experts.w_out.element_size()
    if hidden % vector or width % vector or hidden == 0 or width == 0:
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
    sms, live_rows = device.usable_sms(experts.num_sms), min(rows, experts.expected_rows or rows)
    first, second = tiles.for_layer(live_rows, experts, sms)
    indices = Indices(index_memory, experts.w_out.shape[0], min(first.rows, second.rows))
    return Launcher(device, indices.plan, sms, live_rows), indices, first, second


def _route(
    launcher: Launcher,
    indices: Indices,
    tile: Tile,
    x: Tensor,
    routing: Tensor | Groups,
    weights: Tensor | None,
    experts: Experts,
) -> tuple[Rows, Tensor | None]:
    """Writes the plan, and `weights` in row order if given. Returns the first GEMM's rows, and their FP8 scales."""
    device, fp8 = launcher.device, experts.fp8
    rows = x.shape[0] if isinstance(routing, Groups) else routing.numel()
    prefetch = prefetch_for(experts.w_in[0], rows, launcher.sms == device.sm_count)
    values, scale, job = x, fp8.x if fp8 else None, None
    if isinstance(routing, Groups):
        if fp8 is not None and scale is None:
            values, scale = quantize(x, fp8.row_block)
        usable, transpose = None, None
        if scale is not None:
            usable, transpose = scales_for(
                tile, scale, launcher.live_rows, indices.plan.groups, experts.preactivation_width
            )
        write_plan(device, routing, rows, indices.plan, prefetch=prefetch, transpose=transpose)
        return Rows(values), usable
    if fp8 is not None and scale is None:
        values, scale = empty_quantized(x, fp8.row_block)
        job = quantize_job(x[None], fp8.row_block, values, scale)
    sort_slots(device, routing.contiguous(), weights, experts.dtype, indices, prefetch, job)
    return Rows(values, indices.row_tokens), scale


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
    """Runs the layer for top-k ids, or for rows that are already grouped. Backward needs the last two arguments.

    `out` must be aligned.
    """
    # Copies come first: the launches below read some inputs before their predecessor has finished.
    x, experts = aligned(x), with_aligned_weights(experts)
    weights = None if weights is None else weights.contiguous()
    rows = x.shape[0] if isinstance(routing, Groups) else routing.numel()
    launcher, indices, first, second = prepare(experts, rows, index_memory)
    sorts_weights = experts.weights_on_input or preactivation is not None
    tokens, x_scale = _route(launcher, indices, first, x, routing, weights if sorts_weights else None, experts)

    fp8, width = experts.fp8, experts.w_out.shape[2]
    by_block = fp8 is not None and fp8.row_block is not None
    hidden = x.new_empty(rows, width, dtype=FP8 if by_block else experts.dtype)
    hidden_scale = empty_by_step(x, rows, block_count(width)) if by_block else None
    launcher.activate(
        first,
        tokens,
        experts,
        hidden,
        out_scale=hidden_scale,
        scales=None if fp8 is None or x_scale is None else Scales(x_scale, fp8.w_in, fp8.fast_accum),
        row_scale=indices.row_weights if experts.weights_on_input else None,
        preactivation=preactivation,
    )
    if fp8 is not None and not by_block:
        hidden, hidden_scale = quantize(hidden, None)  # a row's scale needs the whole row, which no tile has
    grouped = tokens.index is None
    results = out if grouped else out.new_empty(rows, x.shape[1])
    launcher.linear(
        second,
        [Rows(hidden)],
        [experts.w_out],
        results,
        bias=experts.w_out_bias,
        row_scale=weights if grouped else None,
        scales=None if fp8 is None or hidden_scale is None else Scales(hidden_scale, (fp8.w_out,), fp8.fast_accum),
        zero_gaps=zero_gaps and grouped,
        follows_gemm=True,
    )
    if not grouped:
        combine(launcher.device, results, indices, None if experts.weights_on_input else weights, out)
