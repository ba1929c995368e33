"""Questions about how tensors lie in memory. The last two axes are the matrix."""

import contextlib
from collections.abc import Callable, Iterator

import torch


def is_row_major(tensor: torch.Tensor) -> bool:
    return tensor.stride(-1) == 1 or tensor.shape[-1] <= 1


def has_contiguous_axis(tensor: torch.Tensor) -> bool:
    return is_row_major(tensor) or tensor.stride(-2) == 1 or tensor.shape[-2] <= 1


def row_major_view(tensor: torch.Tensor) -> torch.Tensor:
    """The matrix or its transpose, whichever has contiguous rows."""
    return tensor if is_row_major(tensor) else tensor.mT


def has_aligned_strides(tensor: torch.Tensor) -> bool:
    """Whether each row is contiguous and a whole number of 16 bytes, with strides to match that are not zero."""
    item_bytes, shape, strides = tensor.element_size(), tensor.shape, tensor.stride()
    if strides[-1] != 1 or shape[-1] * item_bytes % 16:
        return False
    for size, stride in zip(shape[:-1], strides[:-1], strict=True):
        if size > 1 and (stride == 0 or stride * item_bytes % 16):
            return False
    return True


def is_aligned(tensor: torch.Tensor) -> bool:
    """Whether 16-byte loads and TMA can read the tensor's rows."""
    return tensor.data_ptr() % 16 == 0 and has_aligned_strides(tensor)


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor if it is aligned, or else a contiguous copy."""
    return tensor if is_aligned(tensor) else tensor.clone(memory_format=torch.contiguous_format)


@contextlib.contextmanager
def written_through(
    out: torch.Tensor, usable: Callable[[torch.Tensor], torch.Tensor] = aligned
) -> Iterator[torch.Tensor]:
    """Yields `usable(out)` for a kernel to write to, and copies it back if it is a copy."""
    target = usable(out)
    yield target
    if target is not out:
        out.copy_(target)
