"""Mirrors of the C++ structs that several kernels share. A test holds each to its namesake's layout.

In every mirror, a field that points into a tensor is a `c_void_p`. Those are the fields that `Program` rewrites.
"""

import ctypes
import math
from collections.abc import Sequence
from ctypes import c_float, c_int, c_int64, c_void_p

import torch

from moe_gemm.activation import Activation
from moe_gemm.backends.base import LowRank
from moe_gemm.formats.base import PLAIN, Operand
from moe_gemm.formats.table import FORMATS
from moe_gemm.runtime.builder import Ref
from moe_gemm.runtime.layout import is_row_major, span_bytes

# The kernels' names for dtypes.
ELEMENTS = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32", torch.float8_e4m3fn: "e4m3"}
ELEMENTS |= {torch.uint8: "uint8_t", torch.float8_e8m0fnu: "uint8_t"}  # Both hold MXFP4's scales.


def address(ref: Ref | None) -> int:
    """The value for a pointer parameter. None becomes null."""
    return 0 if ref is None else ref.address


class Matrix(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("row_bytes", c_int64))

    @classmethod
    def of(cls, ref: Ref | None) -> "Matrix":
        return cls() if ref is None else cls(ref.address, ref.strides[0] * ref.dtype.itemsize)


class Integers(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("stride", c_int64), ("item_bytes", c_int64))

    @classmethod
    def of(cls, ref: Ref | None) -> "Integers":
        return cls() if ref is None else cls(ref.address, ref.strides[0], ref.dtype.itemsize)


class ExpertIds(ctypes.Structure):
    _fields_ = (("ids", Integers), ("map", Integers), ("map_size", c_int), ("experts", c_int))

    @classmethod
    def of(cls, ids: Ref, expert_map: Ref | None, experts: int) -> "ExpertIds":
        """`ids` is contiguous."""
        slots = Integers(ids.address, 1, ids.dtype.itemsize)
        return cls(slots, Integers.of(expert_map), 0 if expert_map is None else expert_map.shape[0], experts)


class TopkWeights(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("item_bytes", c_int64))

    @classmethod
    def of(cls, ref: Ref | None) -> "TopkWeights":
        return cls() if ref is None else cls(ref.address, ref.dtype.itemsize)


class Bias(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("group_stride", c_int64), ("part_stride", c_int64), ("stride", c_int64))

    @classmethod
    def of(cls, bias: Ref | None) -> "Bias":
        return cls() if bias is None else cls(bias.address, bias.strides[0], 0, bias.strides[1])


class ActivationParams(ctypes.Structure):
    _fields_ = (("alpha", c_float), ("limit", c_float), ("up_offset", c_float), ("interleaved", c_int))

    @classmethod
    def of(cls, a: Activation, interleaved: bool) -> "ActivationParams":
        return cls(a.alpha, a.limit or math.inf, a.up_offset, interleaved)


class WeightScales(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        *((name, c_int64) for name in ("group_stride", "row_stride", "step_stride")),
        *((name, c_int) for name in ("first_row", "row_step")),
    )

    @classmethod
    def of(cls, scale: Ref, first_row: int = 0, row_step: int = 1) -> "WeightScales":
        """An axis that the scale lacks, or has one element along, gets a stride of zero."""
        strides = [stride * (size > 1) for size, stride in zip(scale.shape, scale.strides, strict=True)]
        return cls(scale.address, *(*strides, 0, 0, 0)[:3], first_row, row_step)


class GroupField(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("end", c_void_p),
        ("group_stride", c_int64),
        ("row_stride", c_int64),
        ("row_bytes", c_int),
    )

    @classmethod
    def of(cls, field: Ref | None, first_row: int, row_step: int) -> "GroupField":
        if field is None:
            return cls()
        part = field.narrow(1, first_row, 1, row_step)
        sizes = (size * part.dtype.itemsize for size in (*part.strides[:2], part.shape[2]))
        return cls(part.address, field.address + span_bytes(field), *sizes)


class PackedScales(ctypes.Structure):
    _fields_ = (
        ("scales", GroupField),
        ("zeros", GroupField),
        ("global_scale", WeightScales),
        ("rows_per_global", c_int),
    )

    @classmethod
    def of(cls, w: Operand, first_row: int, row_step: int) -> "PackedScales":
        """The scales of the part of `w` that starts at `first_row` and takes every `row_step`-th row."""
        packed = cls(*(GroupField.of(field, first_row, row_step) for field in (w.scale, w.zero)))
        if (scale := w.global_scale) is not None:
            packed.global_scale = WeightScales.of(scale, first_row, row_step)
            packed.rows_per_global = w.values.shape[1] // (*scale.shape, 1, 1)[1]
        return packed


class WeightPart(ctypes.Structure):
    _fields_ = (
        ("values", c_void_p),
        *((name, c_int64) for name in ("group_bytes", "row_bytes")),
        ("scales", PackedScales),
        ("bias", Bias),
    )

    @classmethod
    def of(cls, w: Operand, bias: Ref | None, first_row: int = 0, row_step: int = 1) -> "WeightPart":
        """Every `row_step`-th row of `w` from `first_row` on, with a bias for just those rows."""
        format, values = FORMATS[w.format], w.values.narrow(1, first_row, 1, row_step)
        strides = values.strides[:2] if is_row_major(w.values) else values.strides[::2]
        part = cls(values.address, *(stride * values.dtype.itemsize for stride in strides))
        part.bias = Bias.of(bias)
        if format.bits == 4:
            part.scales = PackedScales.of(w, first_row, row_step)
        elif w.scale is not None:
            part.scales.global_scale = WeightScales.of(w.scale, first_row, row_step)
            part.scales.rows_per_global = format.block[0] if format.block else 1
        return part

    @classmethod
    def of_first_gemm(
        cls, w_in: Sequence[Operand], biases: Sequence[Ref], gated: bool, interleaved: bool
    ) -> list["WeightPart"]:
        """The gate's part and any up projection's. The weights and the biases may each be joined or a pair."""
        width, parts = len(w_in) * w_in[0].values.shape[1] // (1 + gated), []
        for i in range(1 + gated):
            rows = (i, 2) if interleaved else (i * width, 1)
            bias = biases[i] if len(biases) == 2 else biases[0].narrow(1, rows[0], width, rows[1]) if biases else None
            parts.append(cls.of(w_in[i], bias) if len(w_in) == 2 else cls.of(w_in[0], bias, *rows))
        return parts


class LowRankTerm(ctypes.Structure):
    _fields_ = (
        ("a", c_void_p),
        *((name, c_int64) for name in ("group_bytes", "row_bytes", "part_bytes")),
        ("b", Matrix),
        ("rank", c_int),
    )

    @classmethod
    def of(cls, term: LowRank, in_two_parts: bool, interleaved: bool) -> "LowRankTerm":
        """`in_two_parts` says that the kernel counts the gate's rows and the up projection's each from zero."""
        parts = WeightPart.of_first_gemm([Operand(PLAIN.name, term.w)], (), in_two_parts, in_two_parts and interleaved)
        first, part_bytes = parts[0], parts[-1].values - parts[0].values
        return cls(first.values, first.group_bytes, first.row_bytes, part_bytes, Matrix.of(term.x), term.x.shape[1])


class Plan(ctypes.Structure):
    _fields_ = (("spans", c_void_p), ("groups", c_int), ("tile_rows", c_int))


class WeightPrefetch(ctypes.Structure):
    _fields_ = (("weights", c_void_p), ("group_bytes", c_int64), ("blocks", c_int), ("chunk_bytes", c_int))


class ScaleTranspose(ctypes.Structure):
    _fields_ = (
        ("source", c_void_p),
        *((name, c_int64) for name in ("row_stride", "step_stride")),
        ("target", Matrix),
        *((name, c_int) for name in ("rows", "steps", "blocks")),
    )


class PermuteJob(ctypes.Structure):
    _fields_ = (("source", Matrix), ("target", Matrix), *((name, c_int) for name in ("rows", "cols", "blocks")))


class PortableArguments(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("count", c_int64))


class PortableOperand(ctypes.Structure):
    _fields_ = (("base", c_void_p), ("row_bytes", c_int64), ("group_bytes", c_int64), ("stride", c_int64))


class PortableRequest(ctypes.Structure):
    _fields_ = (
        ("arguments", PortableArguments),
        ("operands", PortableOperand * 4),
        *((name, c_int) for name in ("m", "n", "k", "zero_gaps")),
    )
