"""The layer's forward pass for the few tokens of a decode step: two GEMMs, with no sort and no combine."""

from typing import Any

from moe_gemm.backends import few_tokens, rows
from moe_gemm.backends.base import Schedule, Slots
from moe_gemm.backends.choice import fusing
from moe_gemm.backends.router import Selection
from moe_gemm.layer.operands import Refs
from moe_gemm.runtime.builder import Builder, Ref
from moe_gemm.runtime.layout import aligned, span_bytes
from moe_gemm.weights import LayerWeights


def is_chosen(builder: Builder, layer: LayerWeights, refs: Refs, options: dict[str, Any]) -> bool:
    """The option "few_tokens", if it is there, overrides the estimate of which path is faster."""
    if builder.gpu is None or not few_tokens.can_run(layer, refs, options, builder.gpu):
        return False
    return bool(options.get("few_tokens", few_tokens.is_faster(layer, refs, builder.gpu.sm_count)))


def forward(
    builder: Builder, layer: LayerWeights, refs: Refs, options: dict[str, Any], out: Ref, rule: Selection | None = None
) -> None:
    """A call that saves for backward takes this path too, so that its result has the same bits. It must also sort.

    With a `rule`, the GEMMs choose the experts from "logits", and fill "topk_ids" and "topk_weights".
    """
    call = {**refs} | {name: builder.contiguous(refs[name]) for name in ("topk_ids", "topk_weights")}
    call["x"] = aligned(builder, refs["x"]) if span_bytes(refs["x"]) < 2**31 else builder.copy(refs["x"])
    if "indices" in refs:
        count = refs["preactivation"].shape[0]
        sizes = (layer.shape[0], count, count)
        backend = fusing(builder.gpu, layer, options)
        schedule = Schedule(builder, backend, layer, sizes, refs["indices"], options, out.dtype)
        rows.sort(schedule, Slots(call["topk_ids"], call["topk_weights"], out.dtype, None, refs.get("expert_map")))
        call["slot_rows"] = schedule.slot_rows
    with builder.writing(out, aligned(builder, out)) as target:
        few_tokens.emit(builder, layer, call, options["weights_on_input"], target, rule)
