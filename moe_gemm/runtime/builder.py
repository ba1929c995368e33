"""Writes down what a call allocates, launches and computes with torch, before any of its tensors is at hand."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from moe_gemm.runtime.device import Device
from moe_gemm.runtime.kernel import Kernel

# Each buffer of a call gets a made-up address, this many bits apart from the next. Kernel parameters are filled with
# those as if they were real, and `Program` can tell from the high bits which buffer each pointer belongs to.
_BUFFER_BITS = 48


def buffer_of(address: int) -> int:
    """The number of the buffer that a made-up address belongs to. A TMA descriptor's may lie a little before it."""
    return (address + (1 << _BUFFER_BITS - 1) >> _BUFFER_BITS) - 1


@dataclass(slots=True)
class Ref:
    """A view of one of a call's buffers. It has a tensor's layout, under a tensor's names, but no contents."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address

    def stride(self) -> tuple[int, ...]:
        return self.strides

    @property
    def mT(self) -> "Ref":
        (*sizes, rows, cols), (*strides, row_stride, col_stride) = self.shape, self.strides
        return Ref(self.address, (*sizes, cols, rows), (*strides, col_stride, row_stride), self.dtype)

    def narrow(self, axis: int, start: int, length: int, step: int = 1) -> "Ref":
        shape, strides = list(self.shape), list(self.strides)
        address = self.address + start * strides[axis] * self.dtype.itemsize
        shape[axis], strides[axis] = length, step * strides[axis]
        return Ref(address, tuple(shape), tuple(strides), self.dtype)

    def chunk(self, count: int, axis: int) -> tuple["Ref", ...]:
        length = self.shape[axis] // count
        return tuple(self.narrow(axis, i * length, length) for i in range(count))


def _dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * (shape[axis] or 1)
    return tuple(strides)


class Launch(NamedTuple):
    kernel: Kernel
    blocks: int
    params: ctypes.Structure
    indirect: Sequence[int]  # Addresses that the kernel uses, although its parameters do not hold them.


class TorchStep(NamedTuple):
    """A function of torch ops. Each `Ref` in its arguments, at any depth, becomes a tensor when it runs."""

    function: Callable[..., object]
    arguments: tuple[Any, ...]


class Builder:
    """Hands out `Ref`s, and notes the steps that use them. A call's inputs must be declared first.

    Attributes:
        gpu: the GPU to plan for, which need not be present. It is None for the CPU.
        buffers: each input, result and piece of scratch memory as a whole, in that order.
        inputs, kept: how many buffers are inputs, and how many are inputs or results.
    """

    def __init__(self, gpu: Device | None) -> None:
        self.gpu = gpu
        self.buffers: list[Ref] = []
        self.inputs = self.kept = 0
        self.steps: list[Launch | TorchStep] = []

    def input(self, tensor: torch.Tensor) -> Ref:
        """A `Ref` with the tensor's layout, and with its alignment, on which the choice of kernels depends."""
        address = (len(self.buffers) + 1 << _BUFFER_BITS) + tensor.data_ptr() % 16
        self.buffers.append(ref := Ref(address, tuple(tensor.shape), tensor.stride(), tensor.dtype))
        self.inputs = self.kept = len(self.buffers)
        return ref

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Ref:
        """Contiguous memory, which is held from the first step that uses it to the last."""
        ref = Ref(len(self.buffers) + 1 << _BUFFER_BITS, tuple(shape), _dense_strides(shape), dtype)
        self.buffers.append(ref)
        return ref

    def launch(self, kernel: Kernel, blocks: int, params: ctypes.Structure, indirect: Sequence[int] = ()) -> None:
        self.steps.append(Launch(kernel, blocks, params, indirect))

    def call(self, function: Callable[..., object], *arguments: Any) -> None:
        self.steps.append(TorchStep(function, arguments))

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Ref:
        self.call(torch.Tensor.zero_, ref := self.empty(shape, dtype))
        return ref

    def copy(self, source: Ref, dtype: torch.dtype | None = None) -> Ref:
        """A contiguous copy."""
        self.call(torch.Tensor.copy_, ref := self.empty(source.shape, dtype or source.dtype), source)
        return ref

    @staticmethod
    def is_contiguous(ref: Ref) -> bool:
        dense = _dense_strides(ref.shape)
        return ref.strides == dense or all(
            n == 1 or a == b for n, a, b in zip(ref.shape, ref.strides, dense, strict=True)
        )

    def contiguous(self, ref: Ref) -> Ref:
        return ref if self.is_contiguous(ref) else self.copy(ref)

    def flatten(self, ref: Ref) -> Ref:
        """Joins the first two axes, in a copy if their strides do not allow a view."""
        (outer, inner, *rest), (outer_stride, inner_stride, *strides) = ref.shape, ref.strides
        if outer > 1 and inner > 1 and outer_stride != inner * inner_stride:
            return self.flatten(self.copy(ref))
        stride = inner_stride if inner > 1 else outer_stride
        return Ref(ref.address, (outer * inner, *rest), (stride, *strides), ref.dtype)

    def matrix(self, rows: Ref) -> Ref:
        """[G, capacity, columns] as [G * capacity, columns], and a matrix as it is."""
        return self.flatten(rows) if len(rows.shape) == 3 else rows

    @contextlib.contextmanager
    def writing(self, out: Ref, target: Ref) -> Iterator[Ref]:
        """Yields `target`, which is a view or a contiguous copy of `out`. A copy is written back afterwards."""
        yield target
        if buffer_of(target.address) != buffer_of(out.address) and 0 not in out.shape:
            self.call(torch.Tensor.copy_, out, Ref(target.address, out.shape, _dense_strides(out.shape), out.dtype))
