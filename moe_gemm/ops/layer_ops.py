"""The fused layer as ops. Besides its inputs, backward gets only the pre-activations and the index arrays.

A LoRA adds its rows at their rank. Backward widens quantised weights. With FP8 ones it gets only a copy of the
routing, and runs the layer again, because the pre-activations of quantised rows are a few percent off.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any

import torch

from moe_gemm.backends import choice
from moe_gemm.backends.base import index_shape
from moe_gemm.formats.base import FIELDS, PLAIN, Layout
from moe_gemm.formats.table import FORMATS
from moe_gemm.layer.backward import backward
from moe_gemm.layer.forward import forward
from moe_gemm.lora import padded_rank
from moe_gemm.ops import composite
from moe_gemm.ops.call import DTYPE_NAMES, DTYPES, Call, Op, Run
from moe_gemm.ops.gemm_ops import groups_used
from moe_gemm.ops.library import define
from moe_gemm.ops.quantize import dequantize_call
from moe_gemm.runtime.layout import is_row_major
from moe_gemm.weights import LayerWeights, named, parts_of

Tensor = torch.Tensor
_FIRST_FACTORS = ("w_in_lora.a", "w_out_lora.a")
_ROUTING = ("topk_ids", "expert_map", "m_sizes", "starts")


def fused(layer: LayerWeights, inputs: Mapping[str, Tensor], settings: dict[str, Any]) -> Call:
    tensors, options = layer.flatten(settings["dtype"])
    options |= settings | {"dtype": DTYPE_NAMES[settings["dtype"]], "routed": "topk_ids" in inputs}
    options["forced"] = choice.forced
    return Call(_FORWARD_OUT if "out" in inputs else _FORWARD, {**inputs, **tensors}, options)


def _slots(call: Call) -> int:
    """Backward has no ids, but their weights have their shape."""
    return math.prod(call.tensors["topk_weights"].shape) if call.options["routed"] else 0


def _rows(call: Call) -> int:
    rows = _slots(call) if call.options["routed"] else math.prod(call.tensors["x"].shape[:-1])
    return torch.sym_min(rows, call.options["max_rows"]) if "max_rows" in call.options else rows


def _ranks(call: Call) -> dict[str, int]:
    return {
        name.removesuffix(".a"): padded_rank(t.shape[1]) for name, t in call.tensors.items() if name in _FIRST_FACTORS
    }


def _results(call: Call) -> dict[str, Layout]:
    dtype = DTYPES[call.options["dtype"]]
    results = {"y": (tuple(call.tensors["x"].shape), dtype)}
    if call.options.get("saves") and FORMATS[call.options["format"]].rows is not None:
        results |= {f"copy.{name}": (tuple(t.shape), t.dtype) for name, t in call.tensors.items() if name in _ROUTING}
    elif call.options.get("saves"):
        rows, w_in = _rows(call), parts_of(call.tensors, "w_in")
        results["preactivation"] = ((rows, len(w_in) * w_in[0].shape[1]), dtype)
        results["indices"] = (index_shape(w_in[0].shape[0], _slots(call), dtype), torch.int32)
        results |= {f"reduced.{name}": ((rows, rank), dtype) for name, rank in _ranks(call).items()}
    return results


def _save(call: Call, needed: Collection[str]) -> Call:
    """The indices or the copies stand for the ids and their map, or for the sizes, which the caller may overwrite."""
    kept = {name.removeprefix("copy."): t for name, t in call.tensors.items() if name not in ("y", *_ROUTING)}
    return Call(call.op, kept, call.options)


def _widened(call: Call, run: Run) -> Call:
    """What the same call on plain copies of its quantised weights saves for backward."""
    layer, dtype = LayerWeights.unflatten(call.tensors, call.options), DTYPES[call.options["dtype"]]
    stored = [name + suffix for name in ("w_in", "w_out") for suffix in FIELDS.values()]
    tensors = {name: t for name, t in call.tensors.items() if name.partition(".")[0] not in stored}
    with torch.no_grad():
        *w_in, w_out = (run(dequantize_call(w, dtype))[0] for w in (*layer.w_in, layer.w_out))
        tensors |= named("w_in", w_in if len(w_in) == 2 else w_in[0]) | {"w_out": w_out}
        plain = Call(call.op, tensors, call.options | {"format": PLAIN.name, "fast_accum": False})
        if "preactivation" in tensors:
            return Call(plain.op, tensors, plain.options | {"plans_again": True})
        results = dict(zip(plain.results(), run(plain), strict=True))
    return _save(Call(plain.op, tensors | results, plain.options), ())


def _backward(call: Call, dy: Tensor, wanted: Collection[str], run: Run) -> Mapping[str, Tensor | None]:
    if call.options["format"] != PLAIN.name:
        call = _widened(call, run)
    if torch.is_grad_enabled() or torch._C._are_functorch_transforms_active():
        return _separate_backward(call, dy, wanted, run, create_graph=torch.is_grad_enabled())
    t = call.tensors
    # The main_grad of "w_in.gate" is "w_in_main_grad.gate".
    totals = {name.replace("_main_grad", ""): tensor for name, tensor in t.items() if "_main_grad" in name}
    grads = {name: _new_grad(name, t[name]) for name in wanted if name not in totals}
    targets = {f"out.{name}": grads[name] if name in grads else totals[name] for name in wanted}
    inputs = {name: tensor for name, tensor in t.items() if "_main_grad" not in name}
    if call.split is not None:
        kept, keeps = call.split.take(dy), _to_keep(call, wanted)
        inputs |= kept if all(name.startswith("w_") for name in wanted) else {}
        targets |= {f"out.{name}": tensor for name, tensor in keeps.items()}
    run(Call(_BACKWARD, inputs | {"dy": dy} | targets, call.options | {"accumulated": tuple(totals)}))
    if call.split is not None and keeps:
        call.split.keep(dy, keeps)
    return grads


def _to_keep(call: Call, wanted: Collection[str]) -> dict[str, Tensor]:
    """Room for the first GEMM's results in a pass for the inputs, so that a pass for the weights need not repeat it."""
    if call.split is None or any(name.startswith("w_") for name in wanted):
        return {}
    preactivation, keeps = call.tensors["preactivation"], {}
    if any(name.startswith("w_in") for name in call.split.later):
        keeps["kept.preactivation_grad"] = torch.empty_like(preactivation)
    if "w_out" in call.split.later or "w_out_lora.a" in call.split.later:
        keeps["kept.weighted_activation"] = preactivation.new_empty(len(preactivation), call.tensors["w_out"].shape[2])
    return keeps


def _new_grad(name: str, tensor: Tensor) -> Tensor:
    """A weight's gradient takes the weight's orientation, and a factor's its strides, which spares autograd a copy."""
    if "_lora" in name:
        return torch.empty_like(tensor)
    if name.startswith("w_") and tensor.ndim == 3 and not is_row_major(tensor):
        _, rows, cols = tensor.shape
        return tensor.new_empty_strided(tensor.shape, (rows * cols, 1, rows))
    return tensor.new_empty(tensor.shape)


@torch.enable_grad()
def _separate_backward(call: Call, dy: Tensor, wanted: Collection[str], run: Run, create_graph: bool) -> dict[str, Any]:
    """Runs the layer again as separate GEMMs, whose gradients can be batched and have gradients of their own."""
    # Through views, one input's gradient cannot include a path by way of another, as from x through a router.
    t = {name: tensor.view_as(tensor) if name in wanted else tensor for name, tensor in call.tensors.items()}
    layer, options = LayerWeights.unflatten(t, call.options), call.options | {"dtype": dy.dtype}
    count = layer.shape[0]
    sizes, layout = groups_used(t["indices"], count).flatten()
    if options["routed"]:
        slots, first = _slots(call), 2 * index_shape(count)[0]
        slot_rows = t["indices"].flatten()[first + slots : first + 2 * slots]
        ids = torch.searchsorted(sizes["starts"] + sizes["m_sizes"], slot_rows, right=True)
        sizes = {"topk_ids": ids.where(slot_rows >= 0, -1).view(t["topk_weights"].shape)}
    with torch.autocast(dy.device.type, enabled=False):
        y = composite.layer(layer, t | sizes, options | layout, run)
    grads = torch.autograd.grad(y, [t[name] for name in wanted], dy, create_graph=create_graph, allow_unused=True)
    return dict(zip(wanted, grads, strict=True))


def _flops(call: Call) -> int:
    layer = LayerWeights.unflatten(call.tensors, call.options)
    _, hidden, width = layer.shape
    first, second = (2 * _rows(call) * hidden * columns for columns in (layer.preactivation_width, width))
    factors = {name: 2 * _rows(call) * t.shape[1] * t.shape[2] for name, t in layer.lora_factors.items()}
    if "dy" not in call.tensors:
        return first + second + sum(factors.values())
    wanted = [name.removeprefix("out.") for name in call.tensors if name.startswith("out.")]
    row_grads = "x" in wanted or (call.options["weights_on_input"] and "topk_weights" in wanted)
    w_in_parts = sum(name.partition(".")[0] == "w_in" for name in wanted)
    is_kept = any(name.startswith("kept.") for name in call.tensors)
    through_w_out = (wanted != ["w_out_bias"] and not is_kept) + ("w_out" in wanted)
    low_rank = sum(flops * (1 + (name in wanted)) for name, flops in factors.items())
    return second * through_w_out + first * row_grads + first * w_in_parts // len(layer.w_in) + low_rank


_FORWARD = define(Op("fused_experts", forward, _results, _save, _backward, _flops))
_FORWARD_OUT = define(Op("fused_experts_out", forward, flops=_flops))
_BACKWARD = define(Op("fused_experts_backward", backward, flops=_flops))
