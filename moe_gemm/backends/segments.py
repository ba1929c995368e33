"""Decides from shapes where wgrad may cut a long group into segments, and adds them up; see kernels/segments.cuh."""

import ctypes
import functools
from ctypes import c_int, c_int64, c_void_p

import torch

from moe_gemm.backends import rows
from moe_gemm.backends.base import Schedule, Wgrad
from moe_gemm.backends.structs import ELEMENTS, Matrix, Plan
from moe_gemm.formats.base import block_count
from moe_gemm.runtime.kernel import Kernel

# Writing and reading a segment's sums costs about as much as multiplying a few hundred rows.
_LEAST_ROWS, _LEAST_LONG_ROWS = 512, 1536
_THREADS, _ELEMENTS_PER_THREAD = 256, 64


class Segments(ctypes.Structure):
    _fields_ = (("sums", c_void_p), *((name, c_int) for name in ("count", "rows", "long_rows")))


class AddSegmentsParams(ctypes.Structure):
    _fields_ = (
        ("plan", Plan),
        ("segments", Segments),
        ("out", Matrix),
        ("out_group_bytes", c_int64),
        *((name, c_int) for name in ("rows", "cols", "blocks_per_segment", "accumulate")),
    )


@functools.cache
def kernel(dtype: torch.dtype) -> Kernel:
    return Kernel("add_segments.cu", "add_segments", (("OUTPUT", ELEMENTS[dtype]),), _THREADS)


def cut(schedule: Schedule, work: Wgrad, sms_per_group: int) -> Segments:
    """Room for the segments of any group that would outlast an even share of the work. It may be for none.

    One group's tiles occupy `sms_per_group` SMs. The room is at most two tiles for each SM of the GPU, and it does not
    depend on `num_sms`, so neither do the bits.
    """
    assert schedule.builder.gpu is not None
    even_share = schedule.rows * sms_per_group // schedule.builder.gpu.sm_count
    long_rows = max(_LEAST_LONG_ROWS, 3 * even_share // 2)
    # A gathered operand has a row for each token, and few tokens choose an expert twice.
    if long_rows > min(work.left.values.shape[0], work.right.values.shape[0]):
        return Segments()
    segment_rows = max(_LEAST_ROWS, even_share // 2)
    sums = schedule.builder.empty((schedule.rows // segment_rows, *work.out.shape[1:]), torch.float32)
    return Segments(sums.address, sums.shape[0], segment_rows, long_rows)


def add(schedule: Schedule, work: Wgrad, segments: Segments) -> None:
    """Writes the results of the groups that the GEMM before it has cut."""
    if segments.count:
        out, (_, height, width) = work.out, work.out.shape
        group_bytes, row_bytes = (stride * out.dtype.itemsize for stride in out.strides[:2])
        blocks = block_count(height * width, _THREADS * _ELEMENTS_PER_THREAD)
        params = AddSegmentsParams(rows.plan_of(schedule), segments, Matrix(out.address, row_bytes), group_bytes)
        params.rows, params.cols, params.blocks_per_segment, params.accumulate = height, width, blocks, work.accumulate
        schedule.builder.launch(kernel(out.dtype), segments.count * blocks, params)
