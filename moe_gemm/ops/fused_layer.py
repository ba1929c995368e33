"""The Hopper layer as `torch.library` ops. Backward gets the pre-activations and the index arrays, and nothing else."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from moe_gemm.activation import Activation
from moe_gemm.backends.experts import Experts, Quantization
from moe_gemm.backends.hopper import layer, layer_backward
from moe_gemm.backends.hopper.layer_backward import Gradients
from moe_gemm.backends.hopper.routing import Indices
from moe_gemm.backends.layout import is_row_major, written_through
from moe_gemm.groups import Groups
from moe_gemm.ops.checks import needs_grad
from moe_gemm.ops.library import GROUPS_SCHEMA, define, mark_written

Tensor = torch.Tensor
_ROUTED = -1  # as a form of groups: the values are top-k ids


class _Inputs(NamedTuple):
    """The differentiable arguments, in the order of `Gradients`."""

    x: Tensor
    weights: Tensor | None
    w_in: Tensor
    w_up: Tensor | None
    w_out: Tensor
    w_in_bias: Tensor | None
    w_out_bias: Tensor | None


class _Options(NamedTuple):
    activation: str
    alpha: float
    limit: float | None
    up_offset: float
    interleaved: bool
    weights_on_input: bool
    num_sms: int | None
    live_rows: int | None
    dtype: torch.dtype
    x_scale: Tensor | None
    w_in_scale: Tensor | None
    w_up_scale: Tensor | None
    w_out_scale: Tensor | None
    fast_accum: bool


_INPUTS = "Tensor x, Tensor? weights, Tensor w_in, Tensor? w_up, Tensor w_out, Tensor? w_in_bias, Tensor? w_out_bias"
_OPTIONS = (
    "str activation, float alpha, float? limit, float up_offset, bool interleaved, bool on_input, int? num_sms, "
    "SymInt? live_rows, ScalarType dtype, "
    "Tensor? x_scale, Tensor? w_in_scale, Tensor? w_up_scale, Tensor? w_out_scale, bool fast_accum"
)
_INPUT_COUNT, _OPTION_COUNT = len(_Inputs._fields), len(_Options._fields)


def run(x: Tensor, routing: Tensor | Groups, weights: Tensor | None, experts: Experts, out: Tensor | None) -> Tensor:
    """The layer for top-k ids or for grouped rows."""
    a, fp8 = experts.fused_activation, experts.fp8
    inputs = (x, weights, *_as_two(experts.w_in), experts.w_out, experts.w_in_bias, experts.w_out_bias)
    scales = (None, None, None, None, False) if fp8 is None else (fp8.x, *_as_two(fp8.w_in), fp8.w_out, fp8.fast_accum)
    flags = (experts.interleaved, experts.weights_on_input, experts.num_sms, experts.expected_rows, experts.dtype)
    options = (a.name, a.alpha, a.limit, a.up_offset, *flags, *scales)
    groups = routing.flat() if isinstance(routing, Groups) else (_ROUTED, routing, None, 0, None)
    if out is not None:
        _FORWARD_OUT(out, *inputs, *options, *groups)
        return out
    main_grads = (*_as_two(experts.w_in_main_grad), experts.w_out_main_grad)
    y: Tensor = _FORWARD(*inputs, *options, *groups, *main_grads, needs_grad(*inputs))[0]
    return y


def _as_two(parts: Sequence[Tensor | None]) -> tuple[Tensor | None, Tensor | None]:
    return parts[0], parts[1] if len(parts) == 2 else None


def _given(*parts: Tensor | None) -> tuple[Tensor, ...]:
    return tuple(part for part in parts if part is not None)


def _unpack(arguments: Sequence[Any]) -> tuple[_Inputs, Experts, Sequence[Any]]:
    """Splits off the inputs and options that lead every op's arguments."""
    inputs = _Inputs(*arguments[:_INPUT_COUNT])
    o = _Options(*arguments[_INPUT_COUNT : _INPUT_COUNT + _OPTION_COUNT])
    fp8 = None
    if o.w_out_scale is not None:
        fp8 = Quantization(o.x_scale, _given(o.w_in_scale, o.w_up_scale), o.w_out_scale, o.fast_accum)
    activation = Activation(o.activation, alpha=o.alpha, limit=o.limit, up_offset=o.up_offset)
    experts = Experts(
        _given(inputs.w_in, inputs.w_up),
        inputs.w_out,
        inputs.w_in_bias,
        inputs.w_out_bias,
        activation,
        o.interleaved,
        o.weights_on_input,
        o.num_sms,
        o.live_rows,
        o.dtype,
        fp8,
    )
    return inputs, experts, arguments[_INPUT_COUNT + _OPTION_COUNT :]


def _routing(rest: Sequence[Any]) -> Tensor | Groups:
    routing: Tensor | Groups = rest[1] if rest[0] == _ROUTED else Groups(*rest[:4])
    return routing


def _scratch(x: Tensor, experts: Experts, routing: Tensor | Groups, saves: bool) -> tuple[Tensor, Tensor]:
    """The pre-activations, with no rows unless they are saved, and the index memory."""
    slots = 0 if isinstance(routing, Groups) else routing.numel()
    rows = x.shape[0] if isinstance(routing, Groups) else slots
    preactivation = x.new_empty(rows if saves else 0, experts.preactivation_width, dtype=experts.dtype)
    return preactivation, x.new_empty(Indices.words(experts.w_out.shape[0], slots), dtype=torch.int32)


def _fake_forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    inputs, experts, rest = _unpack(arguments)
    return inputs.x.new_empty(inputs.x.shape, dtype=experts.dtype), *_scratch(
        inputs.x, experts, _routing(rest), saves=rest[-1]
    )


def _run_forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    inputs, experts, rest = _unpack(arguments)
    x, routing, saves = inputs.x, _routing(rest), rest[-1]
    y, (preactivation, memory) = x.new_empty(x.shape, dtype=experts.dtype), _scratch(x, experts, routing, saves)
    layer.forward(x, routing, inputs.weights, experts, y, True, preactivation if saves else None, memory)
    return y, preactivation, memory


def _run_forward_out(out: Tensor, *arguments: Any) -> None:
    inputs, experts, rest = _unpack(arguments)
    x, routing = inputs.x, _routing(rest)
    with written_through(out) as target:
        layer.forward(x, routing, inputs.weights, experts, target, False, None, _scratch(x, experts, routing, False)[1])
    mark_written(out)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    _, preactivation, index_memory = output
    ctx.options = inputs[_INPUT_COUNT : _INPUT_COUNT + _OPTION_COUNT]
    ctx.routed = inputs[_INPUT_COUNT + _OPTION_COUNT] == _ROUTED
    ctx.main_grads = inputs[-4:-1]  # they change before backward by design, so they are not saved with a version
    ctx.mark_non_differentiable(preactivation)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:_INPUT_COUNT], preactivation, index_memory)


@torch.autograd.function.once_differentiable
def _backward(ctx: Any, dy: Tensor | None, *_: Tensor | None) -> tuple[Tensor | None, ...]:
    grads: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    if dy is not None:
        *inputs, preactivation, index_memory = ctx.saved_tensors
        needed = list(ctx.needs_input_grad[:_INPUT_COUNT])
        results = _BACKWARD(*inputs, *ctx.options, dy, preactivation, index_memory, ctx.routed, needed, *ctx.main_grads)
        for i, is_returned in enumerate(_returned(needed, ctx.main_grads)):
            grads[i] = results[i] if is_returned else None
    return tuple(grads)


def _by_input(main_grads: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    return (None, None, *main_grads, None, None)


def _returned(needed: Sequence[bool], main_grads: Sequence[Tensor | None]) -> list[bool]:
    return [need and main_grad is None for need, main_grad in zip(needed, _by_input(main_grads), strict=True)]


def _new_grad(tensor: Tensor) -> Tensor:
    """A weight's gradient takes the weight's orientation, which spares autograd a transposing copy."""
    transposed = tensor.ndim == 3 and not is_row_major(tensor)
    return tensor.new_empty(tensor.mT.shape).mT if transposed else tensor.new_empty(tensor.shape)


def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    pairs = zip(arguments[:_INPUT_COUNT], _returned(arguments[-4], arguments[-3:]), strict=True)
    return tuple(_new_grad(tensor) if is_returned else arguments[0].new_empty(0) for tensor, is_returned in pairs)


def _run_backward(*arguments: Any) -> tuple[Tensor, ...]:
    inputs, experts, (dy, preactivation, index_memory, routed, needed, *main_grads) = _unpack(arguments)
    results = _fake_backward(*arguments)
    targets = [
        None if not need else result if main_grad is None else main_grad
        for need, result, main_grad in zip(needed, results, _by_input(main_grads), strict=True)
    ]
    layer_backward.backward(
        dy, inputs.x, inputs.weights, experts, preactivation, index_memory, routed, Gradients(*targets)
    )
    mark_written(*main_grads)
    return results


_FORWARD = define(
    f"fused_experts({_INPUTS}, {_OPTIONS}, {GROUPS_SCHEMA}, Tensor? w_in_main_grad, Tensor? w_up_main_grad, "
    "Tensor? w_out_main_grad, bool saves) -> (Tensor, Tensor, Tensor)",
    _run_forward,
    _fake_forward,
    save=_save,
    backward=_backward,
)
_FORWARD_OUT = define(
    f"fused_experts_out(Tensor(a!) out, {_INPUTS}, {_OPTIONS}, {GROUPS_SCHEMA}) -> ()", _run_forward_out
)
_BACKWARD = define(
    f"fused_experts_backward({_INPUTS}, {_OPTIONS}, Tensor dy, Tensor preactivation, Tensor index_memory, bool routed, "
    "bool[] needed, Tensor(a!)? w_in_main_grad, Tensor(b!)? w_up_main_grad, Tensor(c!)? w_out_main_grad) "
    f"-> ({', '.join(['Tensor'] * _INPUT_COUNT)})",
    _run_backward,
    _fake_backward,
)
