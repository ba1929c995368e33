"""The layer's forward pass: a sort, a GEMM that gathers and activates, a second GEMM, and the combine.

For a few tokens, decode.py takes its place.
"""

import math
from typing import Any

import torch

from moe_gemm.backends import rows
from moe_gemm.backends.base import PADDED_COLUMNS, Activate, Gemm, Linear, Rows, Schedule, Slots, empty_by_step
from moe_gemm.backends.choice import fusing
from moe_gemm.backends.quantize import empty_rows, quantize
from moe_gemm.formats.table import FORMATS
from moe_gemm.groups import Groups
from moe_gemm.layer import decode, low_rank
from moe_gemm.layer.operands import (
    Refs,
    layer_weights,
    token_rows,
    widened_rows,
    with_addressable_map,
    with_readable_scales,
)
from moe_gemm.runtime.builder import Builder, Ref
from moe_gemm.runtime.layout import aligned
from moe_gemm.weights import parts_of


def forward(builder: Builder, refs: Refs, options: dict[str, Any]) -> None:
    """Runs the layer for "topk_ids", or for rows that are already grouped, into "out" or a fresh "y".

    If the call has a "preactivation" and "indices", it fills them for the backward pass. So it does any
    "copy.<input>" and "reduced.<LoRA>".
    """
    for name in [name for name in refs if name.startswith("copy.")]:
        builder.call(torch.Tensor.copy_, refs[name], refs[name.removeprefix("copy.")])
    refs = with_addressable_map(refs)
    out, routed = refs.get("out") or refs["y"], "topk_ids" in refs
    slots = math.prod(refs["topk_ids"].shape) if routed else 0
    count = min(slots, options.get("max_rows", slots)) if routed else math.prod(out.shape[:-1])
    if count == 0:
        builder.call(torch.Tensor.zero_, out)
        return
    # Every copy comes first, because the kernels read some inputs before the launch that precedes them has finished.
    refs = with_readable_scales(builder, refs, FORMATS[options["format"]])
    layer = layer_weights(builder, refs, options)
    if decode.is_chosen(builder, layer, refs, options):
        decode.forward(builder, layer, refs, options, out)
        return
    x, dtype, backend = token_rows(builder, refs), out.dtype, fusing(builder.gpu, layer, options)
    if backend.WIDENS_FP8:
        x = widened_rows(builder, x, layer.format)
    format = None if backend.WIDENS_FP8 else layer.format.rows  # What the GEMMs' rows are quantised to.
    x.values, (experts, hidden_size, width) = aligned(builder, x.values), layer.shape
    topk_weights = refs.get("topk_weights") and builder.contiguous(refs["topk_weights"])
    w_in_bias, on_input = _joined(builder, parts_of(refs, "w_in_bias")), options["weights_on_input"]
    preactivation, fast_accum = refs.get("preactivation"), options["fast_accum"]
    sizes = (experts, count, slots)
    schedule = Schedule(builder, backend, layer, sizes, refs.get("indices"), options, dtype)

    with builder.writing(out, aligned(builder, builder.matrix(out))) as target:
        grouping: Groups | Slots
        if routed:
            sorted_weights = topk_weights if on_input or preactivation is not None else None
            grouping = Slots(builder.contiguous(refs["topk_ids"]), sorted_weights, dtype, None, refs.get("expert_map"))
            if format is not None and x.scale is None:
                grouping.unquantized, x = x.values, empty_rows(builder, format, x.values.shape)
            x.index = schedule.row_tokens
        else:
            grouping = Groups.unflatten(refs, options)
            x = quantize(builder, x.values, format) if format is not None and x.scale is None else x
            if topk_weights is not None and len(topk_weights.shape) == 2:
                topk_weights = builder.flatten(topk_weights)

        is_private = layer.format.bits == 4 and preactivation is None and "w_out_lora" not in layer.loras
        padding = -width % PADDED_COLUMNS if is_private else 0
        hidden = Rows(builder.empty((count, width + padding), dtype).narrow(1, 0, width), is_private=is_private)
        # A tile holds whole blocks of a row, so it can quantise by block. A scale by row needs a launch of its own.
        if format is not None and format.block is not None:
            fields = format.fields((count, width))
            hidden = Rows(builder.empty(*fields["values"]), scale=empty_by_step(builder, *fields["scale"][0]))
        first = Activate(hidden.values, layer.fused_activation, layer.interleaved, dtype, w_in_bias, preactivation)
        first.topk_weights, first.out_scale = schedule.row_weights if on_input else None, hidden.scale
        first.is_private = is_private
        gemm = Gemm((x,), layer.w_in, first, grouping, fast_accum)
        if lora := layer.loras.get("w_in_lora"):
            gemm.low_rank = low_rank.forward_term(schedule, x, lora, refs.get("reduced.w_in_lora"), grouping)
            gemm.grouping = None  # The thin GEMM has written the plan.
        schedule.run(gemm)
        if format is not None and hidden.scale is None:
            hidden = quantize(builder, hidden.values, format)

        if routed:
            second = Linear(builder.empty((count, hidden_size), dtype), refs.get("w_out_bias"))
        else:
            second = Linear(target, refs.get("w_out_bias"), topk_weights, zero_gaps="y" in refs)
        gemm = Gemm((hidden,), (layer.w_out,), second, fast_accum=fast_accum, follows_gemm=True)
        if lora := layer.loras.get("w_out_lora"):
            gemm.low_rank = low_rank.forward_term(schedule, hidden, lora, refs.get("reduced.w_out_lora"))
        schedule.run(gemm)
        if routed:
            rows.combine(schedule, second.out, None if on_input else topk_weights, target)


def _joined(builder: Builder, biases: tuple[Ref, ...]) -> Ref | None:
    """The kernels take one bias, with the gate's half first."""
    if len(biases) < 2:
        return biases[0] if biases else None
    joined = builder.empty((biases[0].shape[0], 2 * biases[0].shape[1]), biases[0].dtype)
    builder.call(lambda gate, up, result: torch.cat([gate, up], dim=1, out=result), *biases, joined)
    return joined
