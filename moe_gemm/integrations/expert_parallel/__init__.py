"""Experts sharded over a `torch.distributed` process group."""

from moe_gemm.integrations.expert_parallel.layer import ExpertParallel

__all__ = ["ExpertParallel"]
