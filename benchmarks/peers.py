"""Other libraries' calls, each behind the argument order of ours."""

import torch


def group_ends(m_sizes: torch.Tensor) -> torch.Tensor:
    """The int32 cumulative ends that torch takes in place of sizes."""
    return m_sizes.cumsum(0, dtype=torch.int32)


def torch_gemm(x: torch.Tensor, w: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """[M, K], [G, N, K] -> [M, N]"""
    return torch._grouped_mm(x, w.mT, ends)
