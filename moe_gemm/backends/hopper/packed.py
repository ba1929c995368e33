"""Tokens in the order of k in which the Hopper kernel decodes 4-bit weights."""

import dataclasses

from moe_gemm.backends.base import PADDED_COLUMNS, Rows
from moe_gemm.backends.rows import PLAN_THREADS
from moe_gemm.backends.structs import Matrix, PermuteJob
from moe_gemm.formats.base import block_count
from moe_gemm.runtime.builder import Builder, Ref
from moe_gemm.runtime.kernel import Kernel

PERMUTE = Kernel("permute.cu", "permute", threads=PLAN_THREADS)


def with_padding(rows: Ref) -> Ref:
    """Rows that have room for padding, with it."""
    return rows.narrow(1, 0, block_count(rows.shape[1], PADDED_COLUMNS) * PADDED_COLUMNS)


def permuted(builder: Builder, x: Rows) -> tuple[Rows, PermuteJob]:
    """A copy of the tokens for a GEMM to read, and the job that writes it; see permute_job.cuh."""
    copy = builder.empty(with_padding(x.values).shape, x.values.dtype)
    blocks = block_count(copy.shape[0] * copy.shape[1] // 8, PLAN_THREADS)
    return dataclasses.replace(x, values=copy), PermuteJob(
        Matrix.of(x.values), Matrix.of(copy), *x.values.shape, blocks
    )
