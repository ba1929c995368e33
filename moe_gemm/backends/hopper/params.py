"""Mirrors of the Hopper kernel's parameters, and the tensor maps that go into them."""

import ctypes
from ctypes import c_int, c_int64, c_void_p

from moe_gemm.backends.hopper.scale_layout import is_by_step
from moe_gemm.backends.hopper.variant import LINE_BYTES, PANEL_ROWS
from moe_gemm.backends.segments import Segments
from moe_gemm.backends.structs import (
    ActivationParams,
    Bias,
    LowRankTerm,
    Matrix,
    PackedScales,
    Plan,
    TopkWeights,
    WeightScales,
)
from moe_gemm.runtime.builder import Ref
from moe_gemm.runtime.tensor_map import TensorMap, tensor_map


class RowScales(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("row_stride", c_int64), ("step_stride", c_int64), ("in_bulk", c_int))

    @classmethod
    def of(cls, scale: Ref) -> "RowScales":
        return cls(scale.address, *scale.strides, in_bulk=is_by_step(scale))


class GemmParams(ctypes.Structure):
    _fields_ = (
        ("a", TensorMap * 2),
        ("b", TensorMap * 2),
        ("out", TensorMap),
        ("saved", TensorMap * 2),
        ("plan", Plan),
        ("gathered", Matrix),
        ("gather_index", c_void_p),
        ("zeroed", Matrix),
        ("bias", Bias),
        *((name, TopkWeights) for name in ("input_topk_weights", "output_topk_weights")),
        ("activation", ActivationParams),
        ("x_scale", RowScales),
        ("w_scale", WeightScales * 2),
        *((name, Matrix) for name in ("quantized", "quantized_scales")),
        *((name, Matrix) for name in ("preactivation", "preactivation_grad", "weighted_activation")),
        ("topk_weight_grads", c_void_p),
        *((name, c_int) for name in ("rows", "cols", "depth", "col_tiles", "steps", "part_steps")),
        *((name, c_int) for name in ("accumulate", "saves_preactivation", "plan_is_old", "evicts_a")),
        ("packed", PackedScales * 2),
        ("low_rank", LowRankTerm),
        ("segments", Segments),
        ("_padding", ctypes.c_char * 56),  # TMA descriptors align the struct to 64 bytes.
    )


def _stride(tensor: Ref, axis: int) -> int:
    """An axis of size one may have any stride, but TMA wants an aligned one."""
    return tensor.strides[axis] if tensor.shape[axis] > 1 else tensor.shape[-1]


def _map(
    tensor: Ref, sizes: tuple[int, int], outer_stride: int, box_rows: int, shift: int = 0, box_bytes: int = LINE_BYTES
) -> TensorMap:
    shape, strides = (tensor.shape[-1], *sizes), (_stride(tensor, -2), outer_stride)
    base = tensor.address - shift * strides[0] * tensor.dtype.itemsize  # Coordinates count from `shift` rows before.
    return tensor_map(base, tensor.dtype.itemsize, shape, strides, (box_rows, box_bytes))


def stacked_map(matrices: Ref, box_rows: int = PANEL_ROWS, box_bytes: int = LINE_BYTES) -> TensorMap:
    """A row-major matrix per group."""
    return _map(matrices, (matrices.shape[1], matrices.shape[0]), _stride(matrices, 0), box_rows, box_bytes=box_bytes)


def rows_map(matrix: Ref, box_rows: int) -> TensorMap:
    """Rows that a tile may read past its group's end."""
    return _map(matrix, (matrix.shape[0], 1), _stride(matrix, 0), box_rows)


def reduced_rows_map(matrix: Ref) -> TensorMap:
    """Rows that wgrad sums over, addressed as (row within the group, the group's first row); see TmaLoad."""
    return _map(matrix, (matrix.shape[0], matrix.shape[0]), _stride(matrix, 0), PANEL_ROWS)


def ragged_store_map(matrix: Ref, box_rows: int) -> TensorMap:
    """Rows whose stores can stop at any row; see TileStore."""
    return _map(matrix, (box_rows, matrix.shape[0] + 1), _stride(matrix, 0), box_rows, shift=box_rows)
