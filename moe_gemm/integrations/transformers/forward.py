"""The functions that transformers calls in place of an experts module's own forward.

They keep nothing between calls: under tensor parallelism a module's weights are different tensors each time.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from moe_gemm.integrations.transformers.activations import activation_of
from moe_gemm.ops.experts import moe_experts

Tensor = torch.Tensor

_KNOWN_OPTIONS = (
    "experts_class",
    "experts_interface",
    "has_bias",
    "has_gate",
    "has_post_expert_norm",
    "is_concatenated",
    "is_transposed",
)
_unknown_options: list[tuple[str, object]] = []


def note_unknown_options(decorator: Callable[..., Any]) -> None:
    """Finds the options, and their defaults, that a newer transformers lets an experts class declare.

    Each changes what the experts compute, so a module that sets one is refused.
    """
    parameters = inspect.signature(decorator).parameters.values()
    _unknown_options[:] = [(p.name, p.default) for p in parameters if p.name not in _KNOWN_OPTIONS]


def experts_forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Maps [T, H], with ids and weights [T, k], to [T, H]. A slot of another rank has an id past the last expert."""
    for option, default in _unknown_options:
        if getattr(experts, option, default) != default:
            raise NotImplementedError(
                f"{type(experts).__name__} sets {option}, which this version of moe_gemm does not know; "
                'use experts_implementation="grouped_mm" for this model'
            )
    run = _run_with_norm if getattr(experts, "has_post_expert_norm", False) else _run
    # Under autocast the result is 16-bit, while the caller may be adding it to an FP32 stream.
    return run(experts, hidden_states, top_k_index, top_k_weights).to(hidden_states.dtype)


def fp8_experts_forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    raise NotImplementedError(
        f"{type(experts).__name__} holds quantised weights, and moe_gemm needs bfloat16 or float16; load it with "
        'quantization_config=FineGrainedFP8Config(dequantize=True), or use experts_implementation="grouped_mm"'
    )


def _run(experts: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    first = "gate_up_proj" if experts.has_gate else "up_proj"
    w_in, w_out = getattr(experts, first), experts.down_proj
    if experts.is_transposed:
        w_in, w_out = w_in.mT, w_out.mT
    activation, interleaved = activation_of(experts)
    return moe_experts(
        x,
        ids,
        weights,
        w_in,
        w_out,
        activation=activation,
        interleaved=interleaved,
        w_in_bias=getattr(experts, f"{first}_bias") if experts.has_bias else None,
        w_out_bias=experts.down_proj_bias if experts.has_bias else None,
    )


def _run_with_norm(experts: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """The norm comes before the routing weight, so each slot runs as a token of its own, with weight 1."""
    (tokens, top_k), hidden = ids.shape, x.shape[1]
    rows = x[:, None].expand(tokens, top_k, hidden).flatten(0, 1)
    results = _run(experts, rows, ids.reshape(-1, 1), weights.new_ones(tokens * top_k, 1))
    live = (ids >= 0) & (ids < experts.down_proj.shape[0])
    # A norm may index its own weights by expert, and need not map a skipped slot's zeros to zero.
    results = experts._apply_post_expert_norm(results, ids.where(live, 0).flatten())
    results = results.reshape(tokens, top_k, hidden).where(live[:, :, None], 0)
    wide = torch.promote_types(x.dtype, torch.float32)
    total: Tensor = (results.to(wide) * weights.where(live, 0)[:, :, None]).sum(1)
    return total
