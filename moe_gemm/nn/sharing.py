"""Checks the tensors given to `MoEExperts.from_weights`, and wraps them without a copy."""

from typing import TYPE_CHECKING

import torch
from torch import nn

from moe_gemm.backends.fp8 import FP8
from moe_gemm.nn.gate_up import hold, parts_of
from moe_gemm.nn.quantization import frozen, is_fp8
from moe_gemm.ops.experts_arguments import TensorOrPair
from moe_gemm.ops.fp8_checks import check_fp8_weight

if TYPE_CHECKING:
    from moe_gemm.nn.experts import MoEExperts

Tensor = torch.Tensor


def share_weights(
    module: "MoEExperts",
    w_in: TensorOrPair,
    w_out: Tensor,
    w_in_bias: TensorOrPair | None,
    w_out_bias: Tensor | None,
    w_in_scale: TensorOrPair | None,
    w_out_scale: Tensor | None,
) -> None:
    """Puts the tensors in place of those of `module`, which has `w_out`'s sizes."""
    paired = isinstance(w_in, tuple | list)
    if paired and not module.gated:
        raise ValueError("w_in is a (gate, up) pair, but the activation has no gate; pass one tensor")
    if paired and module.interleaved:
        raise ValueError("interleaved is True, but w_in is a (gate, up) pair; it applies only to one tensor")
    if isinstance(w_in_bias, tuple | list) and not paired:
        raise ValueError("w_in_bias is a (gate, up) pair, but w_in is one tensor; join the biases in w_in's order")

    experts, hidden, intermediate = w_out.shape
    width = intermediate * (2 if module.gated else 1)
    hold(module, "w_out", *_shared("w_out", w_out, (experts, hidden, intermediate), w_out))
    hold(module, "w_in", *_shared("w_in", w_in, (experts, width, hidden), w_out))
    for name, bias, size in (("w_in_bias", w_in_bias, width), ("w_out_bias", w_out_bias, hidden)):
        if bias is not None:
            hold(module, name, *_shared(name, bias, (experts, size), w_out))
    if is_fp8(w_out.dtype) or w_in_scale is not None or w_out_scale is not None:
        hold(module, "w_out_scale", *_shared_scales("w_out", w_out_scale, (w_out,), False, None))
        halves, by_block = module.gated and not module.interleaved, module.quantization == "fp8_block"
        hold(module, "w_in_scale", *_shared_scales("w_in", w_in_scale, parts_of(module.w_in), halves, by_block))


def _shared(name: str, given: object, shape: tuple[int, ...], w_out: Tensor) -> tuple[nn.Parameter, ...]:
    """Parameters for a weight or bias of this shape. Those of the first GEMM may come as two halves."""
    if not isinstance(given, tuple | list) or not name.startswith("w_in"):
        return (_parameter(name, given, shape, w_out),)
    half = (shape[0], shape[1] // 2, *shape[2:])
    return tuple(_parameter(f"{name}[{i}]", part, half, w_out) for i, part in enumerate(_pair(name, given)))


def _shared_scales(
    name: str, given: object, weights: tuple[Tensor, ...], halves: bool, by_block: bool | None
) -> tuple[Tensor, ...]:
    """The scales of a weight, checked against it. One weight of two `halves` may have a pair."""
    if given is None:
        raise ValueError(f"{name}_scale is None; FP8 weights need both w_in_scale and w_out_scale")
    scales = _pair(f"{name}_scale", given) if isinstance(given, tuple | list) else (given,)
    if len(scales) == 2 and len(weights) == 1 and halves:
        weights = weights[0].chunk(2, dim=1)
    if len(scales) != len(weights):
        needed = "a (gate, up) pair, as its weight is" if len(weights) == 2 else "one tensor"
        raise ValueError(f"{name}_scale has {len(scales)} tensors; it must be {needed}")
    checked = []
    for weight, scale in zip(weights, scales, strict=True):
        if not isinstance(scale, Tensor):
            raise TypeError(f"{name}_scale is a {type(scale).__name__}; it must be a float32 tensor")
        by_block = check_fp8_weight(name, weight, scale, by_block)
        checked.append(scale.detach())
    return tuple(checked)


def _pair(name: str, given: tuple[object, ...] | list[object]) -> tuple[object, ...]:
    if len(given) != 2:
        raise ValueError(f"{name} has {len(given)} items; it must be one tensor or a (gate, up) pair")
    return tuple(given)


def _parameter(name: str, tensor: object, shape: tuple[int, ...], w_out: Tensor) -> nn.Parameter:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a tensor")
    if tensor.shape != shape:
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}; with this activation, w_out {list(w_out.shape)} needs "
            f"{list(shape)}. Pass weights that are stored the other way round as w.mT"
        )
    if tensor.device != w_out.device:
        raise ValueError(f"{name} is on {tensor.device} but w_out is on {w_out.device}; move one to the other")
    if not tensor.is_floating_point():
        raise TypeError(f"{name} is {tensor.dtype}; it must be floating point")
    if tensor.ndim == 3 and is_fp8(tensor.dtype) != is_fp8(w_out.dtype):
        raise TypeError(f"{name} is {tensor.dtype} but w_out is {w_out.dtype}; both must be {FP8}, or neither")
    if is_fp8(w_out.dtype) and tensor.requires_grad:
        return frozen(tensor)  # checkpoints' FP8 parameters often carry the flag, though they cannot train
    return tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor.detach(), tensor.requires_grad)
