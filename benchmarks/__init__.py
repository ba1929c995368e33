"""Time moe_gemm beside its peers: `python -m benchmarks --help`. docs/benchmarks.md gives the method."""
