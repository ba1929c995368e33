"""The implementations of the grouped GEMM. They take arguments that `ops` has already checked."""
