"""The commands of `python -m moe_gemm`."""
