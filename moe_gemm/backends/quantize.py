"""Launches the FP8 quantiser, alone or as a job for spare blocks of another kernel."""

import ctypes
import functools
import math
from ctypes import c_int, c_int64, c_void_p

import torch

from moe_gemm.backends.fp8 import ROW_BLOCK, Block, block_count, empty_quantized, quantize_on_cpu
from moe_gemm.backends.layout import is_aligned
from moe_gemm.backends.structs import ELEMENTS
from moe_gemm.runtime.device import device_of
from moe_gemm.runtime.device_errors import raise_recorded
from moe_gemm.runtime.kernel import Kernel

Tensor = torch.Tensor
_THREADS = 512


class QuantizeJob(ctypes.Structure):
    _fields_ = (
        ("source", c_void_p),
        ("batch_stride", c_int64),
        ("row_stride", c_int64),
        ("col_stride", c_int64),
        ("values", c_void_p),
        ("scales", c_void_p),
        ("scale_count", c_int64),
        ("rows", c_int),
        ("cols", c_int),
        ("block_rows", c_int),
        ("aligned", c_int),
        ("blocks", c_int),
    )


@functools.cache
def kernel(dtype: torch.dtype) -> Kernel:
    return Kernel("quantize.cu", "quantize", (("ELEMENT", ELEMENTS[dtype]),), _THREADS)


def quantize_job(matrices: Tensor, block: Block, values: Tensor, scales: Tensor) -> QuantizeJob:
    """The job that quantises [batch, rows, cols] into `empty_quantized`'s tensors."""
    _, rows, cols = matrices.shape
    job = QuantizeJob(matrices.data_ptr(), *matrices.stride(), values.data_ptr(), scales.data_ptr(), scales.numel())
    job.rows, job.cols, job.block_rows = rows, cols, 0 if block is None else block[0]
    job.aligned = cols % 16 == 0 and is_aligned(matrices)
    threads_per_scale = 32 if block is None else 8 if block == ROW_BLOCK else _THREADS
    job.blocks = block_count(scales.numel() * threads_per_scale, _THREADS)
    return job


def quantize(t: Tensor, block: Block) -> tuple[Tensor, Tensor]:
    """`quantize_fp8` for checked arguments, on any device."""
    if not t.is_cuda:
        return quantize_on_cpu(t, block)
    device = device_of(t)
    raise_recorded(device.index)
    values, scales = empty_quantized(t, block)
    if scales.numel():
        matrices = t.reshape(math.prod(t.shape[:-2]), *t.shape[-2:])
        job = quantize_job(matrices, block, values, scales)
        kernel(t.dtype).launch(device, job.blocks, job)
    return values, scales
