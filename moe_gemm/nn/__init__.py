"""The layer as torch modules."""

from moe_gemm.nn.experts import MoEExperts
from moe_gemm.nn.layer import MoELayer
from moe_gemm.nn.router import Router, Routing

__all__ = ["MoEExperts", "MoELayer", "Router", "Routing"]
