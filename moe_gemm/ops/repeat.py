"""Watches a call, and repeats it for tensors at other addresses if it only allocated, took views and launched."""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils import _python_dispatch

from moe_gemm.ops.library import IMPLEMENTATIONS, mark_written
from moe_gemm.runtime.device_errors import raise_recorded
from moe_gemm.runtime.recording import Recording, recorded
from moe_gemm.runtime.replay import Region, Replay, UnrepeatableError

Tensor = torch.Tensor
_HARMLESS_OPS = (torch.ops.aten.promote_types.default, torch.ops.aten.resize_.default)  # a plan is shrunk
_SCRATCH_ALIGNMENT = 512  # as torch's allocator has
_MOST_POOLED_BYTES = 16 << 20  # larger scratch keeps its own allocation, whose block torch has already cached


class _Watcher(_python_dispatch.TorchDispatchMode):
    """Sees every torch op of a call, those inside this library's ops included."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.allocations: list[range] = []
        self.is_repeatable = True
        self._small: list[Tensor] = []  # held, so that no address is used twice
        self._large: list[weakref.ref[torch.UntypedStorage]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import it, and that takes seconds

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Unlike `with self`, this sets no flags that other threads share."""
        _python_dispatch._push_mode(self)
        try:
            yield
        finally:
            _python_dispatch._pop_mode()

    def __torch_dispatch__(self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if op in IMPLEMENTATIONS:
            with self.watching():
                return IMPLEMENTATIONS[op](*args)
        result = op(*args, **(kwargs or {}))
        if op is torch.ops.aten.new_empty.default:
            self._note_allocation(result)
        elif op not in _HARMLESS_OPS and not (op.is_view and _shares_memory(result, args[0])):
            self.is_repeatable = False
        return result

    def _note_allocation(self, tensor: Tensor) -> None:
        # A repeat holds all its memory at once, so it would need more than a call that frees some on the way.
        if any(storage() is None for storage in self._large):
            self.is_repeatable = False
        self.allocations.append(_addresses(tensor))
        if tensor.nbytes > _MOST_POOLED_BYTES:
            self._large.append(weakref.ref(tensor.untyped_storage()))
        else:
            self._small.append(tensor)


def _shares_memory(view: object, base: Tensor) -> bool:
    """Ops such as `contiguous` and `to` count as views, but may copy."""
    return not isinstance(view, Tensor) or view.untyped_storage().data_ptr() == base.untyped_storage().data_ptr()


def _addresses(tensor: Tensor) -> range:
    """From the first element to the end of the last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1 if tensor.numel() else 0) * tensor.element_size())


def _overlap(first: range, second: range) -> bool:
    return first.start < second.stop and second.start < first.stop


class Repeat:
    """A watched call. Its bases are the addresses of its tensor arguments, and then of what it allocates."""

    def __init__(
        self, recording: Recording, allocations: Sequence[range], inputs: Sequence[Tensor], out: int | None, result: Any
    ) -> None:
        """`out` is the index of the input that the call writes and returns."""
        spans = [_addresses(tensor) for tensor in inputs]
        regions = [Region(span, base) for base, span in enumerate(spans)]
        self._out, self._lengths = out, [len(span) for span in spans]
        # An address within two inputs could have come from either, so they must move together.
        pairs = itertools.combinations(range(len(spans)), 2)
        self._ties = [(i, j, spans[j].start - spans[i].start) for i, j in pairs if _overlap(spans[i], spans[j])]

        self._returns_tuple = isinstance(result, tuple)
        results = () if out is not None else result if self._returns_tuple else (result,)
        scratch = [span for span in allocations if span]
        self._layouts: list[tuple[Sequence[int], Sequence[int], torch.dtype]] = []
        for tensor in results:
            if _addresses(tensor) not in scratch:
                raise UnrepeatableError
            scratch.remove(span := _addresses(tensor))
            regions.append(Region(span, len(inputs) + len(self._layouts)))
            self._layouts.append((tuple(tensor.shape), tensor.stride(), tensor.dtype))
        self._result_count = len(results)
        pooled = [span for span in scratch if len(span) <= _MOST_POOLED_BYTES]
        for pool in filter(None, (pooled, *([span] for span in scratch if span not in pooled))):
            size = 0
            for span in pool:
                regions.append(Region(span, len(inputs) + len(self._layouts), size))
                size += len(span) + -len(span) % _SCRATCH_ALIGNMENT
            self._layouts.append(((size,), (1,), torch.uint8))
        self._replay, self._device, self._lock = Replay(recording, regions), inputs[0].device, threading.Lock()

    def suits(self, bases: Sequence[int]) -> bool:
        """Whether inputs at these addresses overlap as the watched ones did, with none reaching into `out`."""
        for i, j, distance in self._ties:
            if bases[j] - bases[i] != distance:
                return False
        if self._out is None:
            return True
        start = bases[self._out]
        end, overlaps = start + self._lengths[self._out], 0
        for base, length in zip(bases, self._lengths, strict=True):
            overlaps += base < end and start < base + length
        return overlaps == 1

    def __call__(self, inputs: Sequence[Tensor], bases: list[int]) -> Any:
        """The call's result, or None if another thread is repeating it."""
        raise_recorded(self._replay.device.index)
        made = []
        for shape, strides, dtype in self._layouts:
            made.append(tensor := torch.empty_strided(shape, strides, dtype=dtype, device=self._device))
            bases.append(tensor.data_ptr())
        if not self._lock.acquire(False):
            return None
        try:
            self._replay.run(bases)
        finally:
            self._lock.release()
        if self._out is not None:
            mark_written(inputs[self._out])
            return inputs[self._out]
        return tuple(made[: self._result_count]) if self._returns_tuple else made[0]


def watch(call: Callable[[], Any], inputs: Sequence[Tensor], out: Tensor | None) -> tuple[Any, Repeat | None]:
    """Makes the call, and returns its result and a way to repeat it. `inputs` are all its tensors, `out` included."""
    watcher = _Watcher()
    with recorded() as recording, watcher.watching():
        result = call()
    if not watcher.is_repeatable or (out is not None and result is not out) or not all(map(torch.numel, inputs)):
        return result, None
    index = next((i for i, tensor in enumerate(inputs) if tensor is out), None)
    try:
        return result, Repeat(recording, watcher.allocations, inputs, index, result)
    except UnrepeatableError:
        return result, None
