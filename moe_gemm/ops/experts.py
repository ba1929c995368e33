"""The expert layer, for routed tokens and for rows that are already grouped."""

import math
from typing import Any, TypedDict, Unpack

import torch

from moe_gemm import checks
from moe_gemm.activation import Activation
from moe_gemm.backends import choice
from moe_gemm.formats.base import PLAIN, Operand
from moe_gemm.formats.table import FORMATS
from moe_gemm.groups import Groups
from moe_gemm.lora import LoRA
from moe_gemm.ops import composite
from moe_gemm.ops.call import Call, Run, describe
from moe_gemm.ops.gemm import result_dtype
from moe_gemm.ops.layer_ops import fused
from moe_gemm.ops.library import execute
from moe_gemm.ops.modes import is_observed
from moe_gemm.ops.public import public
from moe_gemm.ops.routed import routed_call
from moe_gemm.ops.router import RoutingRule, checked_route_call, route
from moe_gemm.runtime.device import Device
from moe_gemm.weights import ActivationLike, LayerWeights, TensorOrPair, Weight, WeightOrPair, checked_weights, parts_of

Tensor = torch.Tensor
_AUTOCAST = ("x", "w_in", "w_out", "w_in_bias", "w_out_bias")


class Options(TypedDict, total=False):
    """The keyword arguments of a layer. Each may be left out.

    Attributes:
        activation: "swiglu" (the default), "geglu", "relu2", an `Activation`, or a callable from the first GEMM's
            result [rows, 2I or I] to [rows, I] that treats rows independently.
        interleaved: gate and up rows alternate in `w_in` and its bias, rather than forming two halves.
        w_in_bias: [E, 2I] or, if ungated, [E, I]; a pair of [E, I] may go with a pair of weights.
        w_out_bias: [E, H].
        out: the tensor to write the result to.
        num_sms: the most SMs that a GEMM may occupy.
        expected_rows: about how many rows or slots will be live, if most are not. It affects only speed.
        w_in_main_grad: float32, shaped like `w_in`. Backward adds that weight's gradient to it, and not to `.grad`.
        w_out_main_grad: likewise for `w_out`.
        w_in_scale: for FP8 weights that are bare tensors, in a shape that `grouped_gemm_fp8` takes.
            A (gate, up) pair has one for each part.
        w_out_scale: likewise, in the same recipe.
        x_scale: the scales of an x that is already FP8. The result is then bfloat16, or of `out`'s dtype.
        fast_accum: as in `grouped_gemm_fp8`.
        w_in_lora: a `LoRA` that is added to `w_in`, or a (gate, up) pair of them. Neither sum is ever formed.
        w_out_lora: likewise for `w_out`.
        batch_invariant: a token's result has the same bits whatever the other tokens, its place among them, their
            number, `num_sms` and `expected_rows` are. It can cost speed. A callable activation must see to its own.
    """

    activation: ActivationLike
    interleaved: bool
    w_in_bias: TensorOrPair | None
    w_out_bias: Tensor | None
    out: Tensor | None
    num_sms: int | None
    expected_rows: int | None
    w_in_main_grad: TensorOrPair | None
    w_out_main_grad: Tensor | None
    w_in_scale: TensorOrPair | None
    w_out_scale: Tensor | None
    x_scale: Tensor | None
    fast_accum: bool
    w_in_lora: LoRA | tuple[LoRA, LoRA] | None
    w_out_lora: LoRA | None
    batch_invariant: bool


_OPTION_NAMES = tuple(Options.__annotations__)


@public(Tensor, *_AUTOCAST)
def moe_experts(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    w_in: WeightOrPair,
    w_out: Weight,
    *,
    weights_on_input: bool = False,
    expert_map: Tensor | None = None,
    max_rows: int | None = None,
    **options: Unpack[Options],
) -> Call | Tensor:
    """Sends each token through its k experts and sums their weighted results, without a host sync.

    Args:
        x: [T, H], bfloat16 or float16; on the CPU also float32 or float64; or FP8, with `x_scale`.
        topk_ids: int32 or int64 [T, k]. An id outside [0, E) is skipped and adds exactly zero.
        topk_weights: [T, k], float32 or x's dtype.
        w_in: [E, 2I, H] with the gate rows first, a (gate, up) pair of [E, I, H], or [E, I, H] if ungated.
        w_out: [E, H, I]. Each weight may be contiguous along either of its last two axes, or be a `Quantized`.
        weights_on_input: the routing weight scales an expert's input rather than its output.
        expert_map: int32 or int64, 1-D. A slot with id i then goes to expert `expert_map[i]`. It is skipped if i is
            outside the map, or if that entry is outside [0, E), as -1 is.
        max_rows: the most slots that will be live. Scratch memory, and what is saved for backward, then have room
            for only that many. More raise `ValueError`, on a GPU from a later call or from `check_errors`.
        **options: see `Options`.

    Returns:
        [T, H].
    """
    layer, inputs, settings = _checked(x, w_in, w_out, options)
    checks.check_shape("x", x.shape, "[T, H]", (None, None))
    checks.check_tensor("topk_ids", topk_ids, "[T, k]", (x.shape[0], None), x, checks.INDEX_DTYPES)
    checks.check_extent("topk_ids", topk_ids.numel(), "slots")
    topk_weights = _checked_topk_weights("topk_weights", topk_weights, "[T, k]", topk_ids.shape, x, settings["dtype"])
    inputs |= {"topk_ids": topk_ids, "topk_weights": topk_weights}
    _add_slot_options(inputs, settings, weights_on_input, expert_map, max_rows)
    return layer_call(layer, inputs, settings, x.device, execute)


@public(tuple[Tensor, Tensor, Tensor], *_AUTOCAST)
def route_and_run(
    x: Tensor,
    logits: Tensor,
    rule: RoutingRule,
    selection_bias: Tensor | None,
    token_mask: Tensor | None,
    w_in: WeightOrPair,
    w_out: Weight,
    *,
    weights_on_input: bool = False,
    expert_map: Tensor | None = None,
    max_rows: int | None = None,
    **options: Unpack[Options],
) -> Call | tuple[Tensor, Tensor, Tensor]:
    """`route` and then `moe_experts`, for `MoELayer`. Returns the result, the ids and their weights.

    `x` is [1, H] and `logits` [1, E]. There must be no `out`.
    """
    routing = checked_route_call(logits, rule, selection_bias, token_mask)
    layer, inputs, settings = _checked(x, w_in, w_out, options)
    _add_slot_options(inputs, settings, weights_on_input, expert_map, max_rows)
    is_eager = not (torch.compiler.is_compiling() or is_observed())
    if is_eager and isinstance(layer.activation, Activation) and choice.choose(x.device, layer) is not None:
        call = routed_call(routing, fused(layer, inputs, settings))
        # Gradients, and tensors that no key can stand for, need a torch op.
        if not checks.needs_grad(*call.tensors.values()) and describe(call.tensors.values(), [], [], []):
            return call
    ids, weights = route(logits, rule, selection_bias=selection_bias, token_mask=token_mask)
    y = moe_experts(
        x,
        ids,
        weights,
        w_in,
        w_out,
        weights_on_input=weights_on_input,
        expert_map=expert_map,
        max_rows=max_rows,
        **options,
    )
    return y, ids, weights


@public(Tensor, *_AUTOCAST)
def grouped_experts(
    x: Tensor,
    w_in: WeightOrPair,
    w_out: Weight,
    m_sizes: Tensor | Groups,
    *,
    row_weights: Tensor | None = None,
    **options: Unpack[Options],
) -> Call | Tensor:
    """Sends the rows of group g through expert g. The weights and options are those of `moe_experts`.

    Args:
        x: [M, H], or [E, capacity, H] with `Groups.from_padded`.
        m_sizes: int32 or int64 [E] row counts on x's device, or a `Groups`.
        row_weights: [M], float32 or x's dtype. It scales each row's result, bias included.

    Returns:
        x's shape. Rows in no group are zero in a fresh result, and untouched in `out`.
    """
    if "expert_map" in options:
        raise TypeError("expert_map is given, but grouped rows have no ids to map; leave it out, or call moe_experts")
    if "max_rows" in options:
        raise TypeError("max_rows is given, but grouped rows need only the room that x has; leave it out, or shorten x")
    layer, inputs, settings = _checked(x, w_in, w_out, options)
    groups = checks.checked_groups(m_sizes, layer.shape[0], "x", x)
    if row_weights is not None:
        row_weights = _checked_topk_weights("row_weights", row_weights, "[M]", x.shape[:-1], x, settings["dtype"])
        inputs["topk_weights"] = row_weights
    sizes, layout = groups.flatten()
    settings |= {"weights_on_input": False}
    return layer_call(layer, inputs | sizes, settings | layout, x.device, execute)


def _checked(
    x: Tensor, w_in: WeightOrPair, w_out: Weight, options: Options
) -> tuple[LayerWeights, dict[str, Tensor], dict[str, Any]]:
    """What the functions share: the weights, the call's other tensors so far, and its settings."""
    for name in options:
        if name not in _OPTION_NAMES:
            raise TypeError(f"{name} is not an option of the layer; the options are {', '.join(_OPTION_NAMES)}")
    checks.check_is_tensor("x", x)
    x_scale, out = options.get("x_scale"), options.get("out")
    # This comes before the weights are compared with each other, since x shows which of them is the wrong way round.
    if isinstance(w_out, Tensor | Operand) and x.ndim:
        shape = w_out.shape if isinstance(w_out, Tensor) else FORMATS[w_out.format].shape(w_out)
        checks.check_shape("w_out", shape, "[E, H, I]", (None, x.shape[-1], None))
    layer = checked_weights(w_in, w_out, options)
    checks.check_same_device("w_out", layer.w_out.values, "x", x)
    dtype = result_dtype(x, x_scale, layer.format, out, layer.shape[1])
    for name, tensor in layer.tensors.items():
        if "_bias" in name or (layer.format is PLAIN and "main_grad" not in name):
            checks.check_dtype(name, tensor, (dtype,))
    inputs = {name: tensor for name, tensor in {"x": x, "x_scale": x_scale, "out": out}.items() if tensor is not None}
    hints = checks.checked_hints(options.get("num_sms"), options.get("expected_rows"))
    switches = {name: bool(options.get(name)) for name in ("fast_accum", "batch_invariant")}
    return layer, inputs, hints | {"dtype": dtype} | switches


def _add_slot_options(
    inputs: dict[str, Tensor], settings: dict[str, Any], on_input: bool, expert_map: Tensor | None, max_rows: int | None
) -> None:
    """Checks the options that only routed tokens have, and adds them to a call's tensors and settings."""
    if expert_map is not None:
        checks.check_expert_map(expert_map, inputs["x"])
        inputs["expert_map"] = expert_map
    if max_rows is not None:
        checks.check_count("max_rows", max_rows)
        settings["max_rows"] = max_rows
    settings["weights_on_input"] = bool(on_input)


def _checked_topk_weights(name: str, t: Tensor, axes: str, shape: torch.Size, x: Tensor, dtype: torch.dtype) -> Tensor:
    checks.check_tensor(name, t, axes, shape, x, (torch.float32, *checks.NARROW_DTYPES, dtype))
    # Under autocast they can be of the other 16-bit type, which the kernels do not read.
    return t if t.dtype in (torch.float32, dtype) else t.float()


def layer_call(
    layer: LayerWeights, inputs: dict[str, Tensor], settings: dict[str, Any], place: torch.device | Device, run: Run
) -> Call | Tensor:
    """The fused call if a back end for `place` takes it. Otherwise the result, from separate GEMMs through `run`."""
    tensors = {**inputs, **layer.tensors, **layer.lora_factors}
    if layer.format is not PLAIN:
        checks.check_frozen(tensors)
    if "out" in inputs:
        checks.check_out_needs_no_grad(*tensors.values())
    if "x_scale" in inputs and parts_of(layer.loras, "w_in_lora"):
        raise ValueError("x is FP8, but w_in_lora needs 16-bit rows; pass x unquantised")
    rows = inputs["topk_ids"].numel() if "topk_ids" in inputs else math.prod(inputs["x"].shape[:-1])
    # The separate GEMMs report bad sizes even if there are no rows, and torch.func can see through them.
    special = (not checks.is_symbolic(rows) and rows == 0) or torch._C._are_functorch_transforms_active()
    if isinstance(layer.activation, Activation) and not special and choice.choose(place, layer) is not None:
        return fused(layer, inputs, settings)
    return composite.layer(layer, inputs, settings, run)
