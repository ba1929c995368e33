"""Adapters for other libraries. Each imports its library only when it is used."""

from moe_gemm.integrations import transformers

__all__ = ["transformers"]
