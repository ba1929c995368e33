"""Other libraries' calls, each behind the argument order of ours."""

from types import SimpleNamespace

import torch


def group_ends(m_sizes: torch.Tensor) -> torch.Tensor:
    """The int32 cumulative ends that torch takes in place of sizes."""
    return m_sizes.cumsum(0, dtype=torch.int32)


def torch_gemm(x: torch.Tensor, w: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """[M, K], [G, N, K] -> [M, N]"""
    return torch._grouped_mm(x, w.mT, ends)


def torch_gemm_fp8(
    x: torch.Tensor, w: torch.Tensor, x_scale: torch.Tensor, w_scale: torch.Tensor, ends: torch.Tensor
) -> torch.Tensor:
    """e4m3 [M, K] and [G, N, K], with contiguous FP32 scales [M] and [G, N] -> BF16 [M, N], by fast accumulation"""
    return torch._scaled_grouped_mm(x, w.mT, x_scale, w_scale, offs=ends, out_dtype=torch.bfloat16, use_fast_accum=True)


def torch_dgrad(dy: torch.Tensor, w: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """[M, N], [G, N, K] -> [M, K]"""
    return torch._grouped_mm(dy, w, ends)


def torch_wgrad(dy: torch.Tensor, x: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """[M, N], [M, K] -> [G, N, K]"""
    return torch._grouped_mm(dy.T, x, ends)


def transformers_experts(
    implementation: str,
    x: torch.Tensor,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    w_in: torch.Tensor,
    w_out: torch.Tensor,
) -> torch.Tensor:
    """SwiGLU experts without biases, on one of transformers' back ends: "grouped_mm" or "batched_mm"."""
    # Imported here because it takes seconds, and the GEMM suites run without it.
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    # What the back ends read from a model's experts module. A real one would insist on owning Parameters.
    experts = SimpleNamespace(
        num_experts=len(w_in),
        gate_up_proj=w_in,
        down_proj=w_out,
        has_gate=True,
        has_bias=False,
        has_post_expert_norm=False,
        is_transposed=False,
        _is_expert_parallel=False,
        _apply_gate=_swiglu,
    )
    y: torch.Tensor = ALL_EXPERTS_FUNCTIONS[implementation](experts, x, topk_ids, topk_weights)
    return y


def _swiglu(gate_up: torch.Tensor) -> torch.Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up
