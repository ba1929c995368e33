"""Checks the weights and options that `moe_experts` and `grouped_experts` share."""

from collections.abc import Callable, Sequence
from typing import TypedDict

import torch

from moe_gemm.activation import Activation, split_gate
from moe_gemm.backends.experts import Experts, Quantization
from moe_gemm.backends.fp8 import FP8
from moe_gemm.ops.checks import (
    autocast,
    check_compute_dtype,
    check_group_count,
    check_hints,
    check_own_elements,
    check_tensor,
)
from moe_gemm.ops.fp8_checks import RESULT_DTYPES, check_fp8_weight, checked_x_scale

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
        expected_rows: about how many rows or slots will be live, if most are not. It affects only speed.
        w_in_main_grad: float32, shaped like `w_in`. Backward adds that weight's gradient to it, and not to `.grad`.
        w_out_main_grad: likewise for `w_out`.
        w_in_scale: for FP8 weights, in a shape that `grouped_gemm_fp8` takes. A (gate, up) pair has one for each part.
        w_out_scale: likewise, in the same recipe.
        x_scale: the scales of an x that is already FP8. The result is then bfloat16, or of `out`'s dtype.
        fast_accum: as in `grouped_gemm_fp8`.
    """

    activation: str | Activation | Callable[[Tensor], Tensor]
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


_OPTION_NAMES = tuple(Options.__annotations__)


def _parts(name: str, value: TensorOrPair) -> tuple[Tensor, ...]:
    if not isinstance(value, tuple | list):
        return (value,)
    if len(value) != 2:
        raise ValueError(f"{name} has {len(value)} items; it must be one tensor or a (gate, up) pair")
    return tuple(value)


def _checked_w_in(w_in: TensorOrPair, activation: object, interleaved: bool, w_out: Tensor) -> tuple[Tensor, ...]:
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
        check_tensor(
            "w_in", part, "[E, 2I, H]" if joined else "[E, I, H]", (count, (1 + joined) * width, hidden), w_out
        )
    return parts


def _checked_w_in_bias(bias: TensorOrPair | None, w_in: Sequence[Tensor], dtype: torch.dtype) -> Tensor | None:
    if bias is None:
        return None
    parts = [autocast("w_in_bias", part) for part in _parts("w_in_bias", bias)]
    if len(parts) > len(w_in):
        raise ValueError("w_in_bias is a (gate, up) pair, but w_in is one tensor; join the biases in w_in's order")
    count, columns = w_in[0].shape[0], len(w_in) * w_in[0].shape[1] // len(parts)
    for part in parts:
        check_tensor("w_in_bias", part, "[E, the rows of w_in]", (count, columns), w_in[0], (dtype,))
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


def _checked_main_grads(name: str, given: TensorOrPair | None, weights: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
    if given is None:
        return (None,) * len(weights)
    parts = _parts(name, given)
    if len(parts) != len(weights):
        raise ValueError(f"{name} has {len(parts)} tensors; it needs one for each of the weight's {len(weights)}")
    for part, w in zip(parts, weights, strict=True):
        check_tensor(name, part, "shaped like its weight", w.shape, w, (torch.promote_types(w.dtype, torch.float32),))
        check_own_elements(name, part)
    return parts


def _result_dtype(x: Tensor, options: Options) -> torch.dtype:
    if x.dtype != FP8:
        check_compute_dtype("x", x)
        return x.dtype
    out = options.get("out")
    return out.dtype if isinstance(out, Tensor) and out.dtype in RESULT_DTYPES else torch.bfloat16


def _checked_quantization(
    x: Tensor, w_in: tuple[Tensor, ...], w_out: Tensor, options: Options
) -> tuple[tuple[Tensor, ...], Quantization | None]:
    """The scales, and `w_in` split into a pair if its scales are one."""
    x_scale, in_scale, out_scale = options.get("x_scale"), options.get("w_in_scale"), options.get("w_out_scale")
    if (x_scale is not None) != (x.dtype == FP8):
        raise TypeError(f"x is {x.dtype}; x_scale must be given if and only if x is {FP8}")
    if w_out.dtype != FP8 and x_scale is None and in_scale is None and out_scale is None:
        return w_in, None
    if in_scale is None or out_scale is None:
        raise TypeError(f"w_out is {w_out.dtype}; an FP8 layer needs {FP8} weights, w_in_scale and w_out_scale")
    by_block = check_fp8_weight("w_out", w_out, out_scale)
    scales = _parts("w_in_scale", in_scale)
    if len(scales) > len(w_in) and not options.get("interleaved") and w_in[0].shape[1] == 2 * w_out.shape[2]:
        w_in = split_gate(w_in[0], 1, interleaved=False)
    if len(scales) != len(w_in):
        raise ValueError("w_in_scale must be a (gate, up) pair if w_in is one, and may be only if w_in has two halves")
    for part, scale in zip(w_in, scales, strict=True):
        check_fp8_weight("w_in", part, scale, by_block)
    x_scale = None if x_scale is None else checked_x_scale(x, x_scale, by_block)
    return w_in, Quantization(x_scale, scales, out_scale, bool(options.get("fast_accum", False)))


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
    check_hints(num_sms, options.get("expected_rows"))
    w_out, dtype = autocast("w_out", w_out), _result_dtype(x, options)
    check_tensor(
        "w_out",
        w_out,
        "[E, H, I]",
        (None, x.shape[-1] if x.ndim else None, None),
        x,
        (FP8,) if w_out.dtype == FP8 else (dtype,),
    )
    check_group_count("w_out", w_out.shape[0])
    parts, fp8 = _checked_quantization(x, _checked_w_in(w_in, activation, interleaved, w_out), w_out, options)
    w_out_bias = options.get("w_out_bias")
    if w_out_bias is not None:
        w_out_bias = autocast("w_out_bias", w_out_bias)
        check_tensor("w_out_bias", w_out_bias, "[E, H]", w_out.shape[:2], x, (dtype,))
    return Experts(
        parts,
        w_out,
        _checked_w_in_bias(options.get("w_in_bias"), parts, dtype),
        w_out_bias,
        activation,
        interleaved,
        bool(weights_on_input),
        num_sms,
        options.get("expected_rows"),
        dtype,
        fp8,
        _checked_main_grads("w_in_main_grad", options.get("w_in_main_grad"), parts),
        _checked_main_grads("w_out_main_grad", options.get("w_out_main_grad"), (w_out,))[0],
    )
