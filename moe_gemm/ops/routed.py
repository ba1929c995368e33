"""Top-k and the experts as one call, so that for one token the few-token kernels can do both.

It is for eager calls without gradients, and so has no op in `torch.ops.moe_gemm`.
"""

from typing import Any

import torch

from moe_gemm.backends import few_tokens, router
from moe_gemm.checks import wide_dtype
from moe_gemm.formats.base import Layout
from moe_gemm.formats.table import FORMATS
from moe_gemm.layer import decode
from moe_gemm.layer.forward import forward
from moe_gemm.layer.operands import Refs, with_addressable_map, with_readable_scales
from moe_gemm.ops.call import DTYPES, Call, Op
from moe_gemm.runtime.builder import Builder
from moe_gemm.weights import LayerWeights


def routed_call(routing: Call, experts: Call) -> Call:
    """Joins a call of `route` and one of the fused layer that lacks its ids and weights."""
    options = experts.options | {"routed": True, "selection": router.Selection(**routing.options)}
    return Call(_ROUTED, {**experts.tensors, **routing.tensors}, options)


def _results(call: Call) -> dict[str, Layout]:
    x, logits = call.tensors["x"], call.tensors["logits"]
    slots = (x.shape[0], call.options["selection"].top_k)
    return {
        "y": (tuple(x.shape), DTYPES[call.options["dtype"]]),
        "topk_ids": (slots, torch.int64),
        "topk_weights": (slots, wide_dtype(logits.dtype)),
    }


def _plan(builder: Builder, refs: Refs, options: dict[str, Any]) -> None:
    refs = with_readable_scales(builder, refs, FORMATS[options["format"]])
    layer, rule = LayerWeights.unflatten(refs, options), options["selection"]
    if few_tokens.can_rank(refs["logits"], rule) and decode.is_chosen(builder, layer, refs, options):
        decode.forward(builder, layer, with_addressable_map(refs), options, refs["y"], rule)
    else:
        router.emit(builder, refs, rule)
        forward(builder, refs, options)


_ROUTED = Op("routed_experts", _plan, _results, returns=tuple)
