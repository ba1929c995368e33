"""Runs the experts of Hugging Face transformers models on moe_gemm."""

import functools

from moe_gemm.integrations.transformers import forward, guards
from moe_gemm.integrations.transformers.quantize import quantize_experts

NAME = guards.NAME

__all__ = ["NAME", "quantize_experts", "register"]


@functools.cache
def register() -> None:
    """Makes `experts_implementation="moe_gemm"` valid in transformers. Call it before building a model with that name.

    From then on, asking for it on a model whose experts cannot use it raises `ValueError`. Calling again does nothing.
    """
    try:
        from transformers.integrations import finegrained_fp8, moe
    except ImportError as error:
        raise ImportError(
            f"moe_gemm's transformers integration needs transformers 5.17 or later ({error}); "
            "install it with pip install 'moe-gemm[transformers]'"
        ) from error

    forward.note_unknown_options(moe.use_experts_implementation)
    moe.ExpertsInterface.register(NAME, forward.experts_forward)
    finegrained_fp8.FP8ExpertsInterface.register(NAME, forward.fp8_experts_forward)
    guards.install()
