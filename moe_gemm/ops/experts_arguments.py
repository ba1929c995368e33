"""Checks the weights and options that `moe_experts` and `grouped_experts` share."""

from collections.abc import Callable, Sequence
from typing import TypedDict

import torch

from moe_gemm.activation import Activation
from moe_gemm.backends.experts import Experts
from moe_gemm.ops.checks import autocast, check_group_count, check_num_sms, check_tensor

Tensor = torch.Tensor
TensorOrPair = Tensor | tuple[Tensor, Tensor]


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
        w_in_main_grad: float32, shaped like `w_in`. Backward adds that weight's gradient to it, and not to `.grad`.
        w_out_main_grad: likewise for `w_out`.
    """

    activation: str | Activation | Callable[[Tensor], Tensor]
    interleaved: bool
    w_in_bias: TensorOrPair | None
    w_out_bias: Tensor | None
    out: Tensor | None
    num_sms: int | None
    w_in_main_grad: TensorOrPair | None
    w_out_main_grad: Tensor | None


_OPTION_NAMES = tuple(Options.__annotations__)


def _parts(name: str, value: TensorOrPair) -> tuple[Tensor, ...]:
    if not isinstance(value, tuple | list):
        return (value,)
    if len(value) != 2:
        raise ValueError(f"{name} has {len(value)} items; it must be one tensor or a (gate, up) pair")
    return tuple(value)


def _checked_w_in(
    w_in: TensorOrPair, activation: object, interleaved: bool, x: Tensor, w_out: Tensor
) -> tuple[Tensor, ...]:
    count, hidden, width = w_out.shape
    parts = tuple(autocast("w_in", part) for part in _parts("w_in", w_in))
    if isinstance(activation, Activation):
        gated = activation.gated
    else:
        gated = len(parts) == 2 or (parts[0].ndim == 3 and parts[0].shape[1] != width)
    if len(parts) == 2 and (interleaved or not gated):
        raise ValueError("w_in is a (gate, up) pair, which needs a gated activation and interleaved=False")
    if interleaved and not gated:
        raise ValueError("interleaved is True, but there is no gate to interleave; leave it False")
    joined = gated and len(parts) == 1
    for part in parts:
        check_tensor("w_in", part, "[E, 2I, H]" if joined else "[E, I, H]", (count, (1 + joined) * width, hidden), x)
    return parts


def _checked_w_in_bias(bias: TensorOrPair | None, w_in: Sequence[Tensor], x: Tensor) -> Tensor | None:
    if bias is None:
        return None
    parts = [autocast("w_in_bias", part) for part in _parts("w_in_bias", bias)]
    if len(parts) > len(w_in):
        raise ValueError("w_in_bias is a (gate, up) pair, but w_in is one tensor; join the biases in w_in's order")
    count, columns = w_in[0].shape[0], len(w_in) * w_in[0].shape[1] // len(parts)
    for part in parts:
        check_tensor("w_in_bias", part, "[E, the rows of w_in]", (count, columns), x)
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


def _checked_main_grads(name: str, given: TensorOrPair | None, weights: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
    if given is None:
        return (None,) * len(weights)
    parts = _parts(name, given)
    if len(parts) != len(weights):
        raise ValueError(f"{name} has {len(parts)} tensors; it needs one for each of the weight's {len(weights)}")
    for part, w in zip(parts, weights, strict=True):
        check_tensor(name, part, "shaped like its weight", w.shape, w, (torch.promote_types(w.dtype, torch.float32),))
    return parts


def checked_experts(x: Tensor, w_in: TensorOrPair, w_out: Tensor, weights_on_input: bool, options: Options) -> Experts:
    """The layer's arguments after autocast, checked against the rows `x`."""
    for name in options:
        if name not in _OPTION_NAMES:
            raise TypeError(f"{name} is not an option of the layer; the options are {', '.join(_OPTION_NAMES)}")
    activation = options.get("activation", "swiglu")
    if isinstance(activation, str):
        activation = Activation(activation)
    elif not isinstance(activation, Activation) and not callable(activation):
        raise TypeError(f"activation is {activation!r}; it must be a name, an Activation or a callable")
    interleaved, num_sms = bool(options.get("interleaved", False)), options.get("num_sms")
    check_num_sms(num_sms)
    w_out = autocast("w_out", w_out)
    check_tensor("w_out", w_out, "[E, H, I]", (None, x.shape[-1] if x.ndim else None, None), x)
    check_group_count("w_out", w_out.shape[0])
    parts = _checked_w_in(w_in, activation, interleaved, x, w_out)
    w_out_bias = options.get("w_out_bias")
    if w_out_bias is not None:
        w_out_bias = autocast("w_out_bias", w_out_bias)
        check_tensor("w_out_bias", w_out_bias, "[E, H]", w_out.shape[:2], x)
    return Experts(
        parts,
        w_out,
        _checked_w_in_bias(options.get("w_in_bias"), parts, x),
        w_out_bias,
        activation,
        interleaved,
        bool(weights_on_input),
        num_sms,
        _checked_main_grads("w_in_main_grad", options.get("w_in_main_grad"), parts),
        _checked_main_grads("w_out_main_grad", options.get("w_out_main_grad"), (w_out,))[0],
    )
