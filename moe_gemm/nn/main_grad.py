"""Megatron's protocol for weights whose gradients are summed in an FP32 `.main_grad`."""

from typing import Any

import torch

from moe_gemm.ops.experts_arguments import TensorOrPair

Tensor = torch.Tensor


class _Placeholder(torch.autograd.Function):
    """Gives a weight zeros where the layer gives it no gradient.

    Megatron's DDP hook refuses a `.grad` of None when it overlaps the reduction. Zeros, rather than unset memory,
    stay right for a caller that adds `.grad` to `.main_grad` all the same.
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, zeros: Tensor) -> Tensor:
        return zeros  # autograd fills in an absent gradient


def with_main_grad(name: str, weight: Tensor) -> tuple[Tensor, Tensor | None]:
    """The tensor to pass for a weight, and its `.main_grad` if a gradient is wanted."""
    if not (torch.is_grad_enabled() and weight.requires_grad):
        return weight, None
    main_grad = _main_grad(name, weight)
    return _flagged(weight), main_grad


def with_main_grads(name: str, weights: TensorOrPair) -> tuple[TensorOrPair, TensorOrPair | None]:
    """The same for a weight that may be a (gate, up) pair."""
    if not isinstance(weights, tuple):
        return with_main_grad(name, weights)
    gate, up = weights
    if not torch.is_grad_enabled() or not (gate.requires_grad or up.requires_grad):
        return weights, None
    if gate.requires_grad != up.requires_grad:
        raise ValueError(f"only half of {name} requires a gradient; accumulate_main_grad needs both halves or neither")
    main_grads = _main_grad(name, gate), _main_grad(name, up)
    return (_flagged(gate), _flagged(up)), main_grads


def _main_grad(name: str, weight: Tensor) -> Tensor:
    main_grad: Tensor | None = getattr(weight, "main_grad", None)
    if main_grad is None:
        raise ValueError(
            f"accumulate_main_grad is True, but {name} has no main_grad; set it before the forward pass, as in "
            "parameter.main_grad = torch.zeros_like(parameter, dtype=torch.float32)"
        )
    return main_grad


def _flagged(weight: Any) -> Tensor:
    if hasattr(weight, "grad_added_to_main_grad"):
        # Megatron clears the flag before the forward pass and reads it in backward, where torch.compile cannot set it.
        weight.grad_added_to_main_grad = True
        weight = _Placeholder.apply(weight)
    result: Tensor = weight
    return result
