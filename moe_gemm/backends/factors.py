"""Copies a LoRA's factors into the form that the GEMMs read, and their gradients back, in one pass each."""

import ctypes
import functools
import math
from ctypes import c_float, c_int, c_int64, c_void_p

import torch

from moe_gemm.backends.structs import ELEMENTS
from moe_gemm.checks import check_extent, wide_dtype
from moe_gemm.formats.base import block_count
from moe_gemm.lora import padded_rank
from moe_gemm.runtime.builder import Builder, Ref
from moe_gemm.runtime.kernel import Kernel
from moe_gemm.runtime.layout import is_aligned

_THREADS, _ITEMS = 256, 8


class CopyAxis(ctypes.Structure):
    _fields_ = (("stride", c_int64), ("packed_stride", c_int64), ("threads", c_int), ("length", c_int))


class CopyFactorParams(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("strided", "packed")),
        ("axes", CopyAxis * 3),
        ("item_stride", c_int64),
        *((name, c_int) for name in ("item_axis", "is_aligned")),
        ("scale", c_float),
    )


@functools.cache
def kernel(strided: torch.dtype, packed: torch.dtype, packs: bool) -> Kernel:
    macros = (("STRIDED", ELEMENTS[strided]), ("PACKED", ELEMENTS[packed]), ("PACKS", int(packs)))
    return Kernel("copy_factor.cu", "copy_factor", macros, _THREADS)


def pack(builder: Builder, factor: Ref, rank_axis: int, dtype: torch.dtype, scale: float = 1.0) -> Ref:
    """`factor * scale` as a contiguous tensor of `dtype`, with zeros up to the padded rank."""
    shape = tuple(padded_rank(size) if axis == rank_axis else size for axis, size in enumerate(factor.shape))
    if (
        (factor.shape, factor.dtype, scale) == (shape, dtype, 1)
        and builder.is_contiguous(factor)
        and is_aligned(factor)
    ):
        return factor
    packed = builder.empty(shape, dtype)
    if builder.gpu is None:
        builder.call(_pack_with_torch, factor, packed, scale)
    else:
        _launch(builder, factor, packed, True, scale)
    return packed


def unpack(builder: Builder, packed: Ref, grad: Ref) -> None:
    """Copies a contiguous gradient to one of the same shape, with any strides and dtype."""
    if builder.gpu is None:
        builder.call(torch.Tensor.copy_, grad, packed)
    else:
        _launch(builder, grad, packed, False, 1.0)


def _launch(builder: Builder, strided: Ref, packed: Ref, packs: bool, scale: float) -> None:
    axes = [
        CopyAxis(strided.strides[i] * step, packed.strides[i] * step, packed.shape[i] // step, strided.shape[i])
        for i, step in enumerate((1, 1, _ITEMS))
    ]
    # After the strided tensor's fastest axis comes the packed one's, so that its sectors are filled soon.
    fastest = min(range(3), key=lambda i: (strided.shape[i] == 1, strided.strides[i]))
    order = list(dict.fromkeys((fastest, 2, 1, 0)))
    params = CopyFactorParams(strided.address, packed.address, tuple(axes[i] for i in order), strided.strides[2])
    params.item_axis, params.is_aligned, params.scale = order.index(2), is_aligned(strided), scale
    check_extent("a LoRA's factor", threads := math.prod(packed.shape) // _ITEMS, f"runs of {_ITEMS} elements")
    builder.launch(kernel(strided.dtype, packed.dtype, packs), block_count(threads, _THREADS), params)


def _pack_with_torch(factor: torch.Tensor, packed: torch.Tensor, scale: float) -> None:
    packed.zero_()[:, : factor.shape[1], : factor.shape[2]] = factor.to(wide_dtype(packed.dtype)) * scale
