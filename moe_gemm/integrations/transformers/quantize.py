"""Converts the experts of a loaded 16-bit model to FP8."""

from typing import Any

import torch

from moe_gemm.integrations.transformers import forward, guards
from moe_gemm.nn import MoEExperts
from moe_gemm.nn.quantization import block_of, is_fp8


def quantize_experts(model: Any, quantization: str) -> None:
    """Converts the routed experts to "fp8_row" or "fp8_block" in place, a layer at a time, and selects moe_gemm.

    Each experts module trades its weights for a `MoEExperts` named `quantized`, which no other back end can read.
    """
    block_of(quantization)
    modules: list[Any] = [module for module in model.modules() if guards.dispatches(module)]
    if any(hasattr(experts, "quantized") or is_fp8(experts.down_proj.dtype) for experts in modules):
        raise ValueError(f"the experts of {type(model).__name__} are already quantised; load its 16-bit weights")
    model.set_experts_implementation(guards.NAME)
    if not modules:
        raise ValueError(f"{type(model).__name__} has no routed experts to quantise")
    for experts in modules:
        _convert(experts, quantization)


def _convert(experts: Any, quantization: str) -> None:
    quantized = MoEExperts.from_weights(**forward.layer_of(experts)).quantize(quantization)
    # The biases must have the dtype in which the rows will arrive.
    experts.quantized = quantized if experts.down_proj.dtype == torch.float16 else quantized.bfloat16()
    for name in (forward.first_projection(experts), "down_proj"):
        delattr(experts, name)
        if experts.has_bias:
            delattr(experts, f"{name}_bias")
