"""Finds the kernels that calls would launch, by running the real host code on meta tensors."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from moe_gemm.runtime.device import StandIn, standing_in

# Any back end's key but Meta selects an op's one real implementation.
_REAL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_IS_CUDA = torch._C.TensorBase.__dict__["is_cuda"].__get__


class _AsIfOnGpu(TorchFunctionMode):
    """Makes meta tensors claim to be on a GPU, each storage at an aligned address of its own."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func == _IS_CUDA and args[0].is_meta:
            return True
        if func == torch.Tensor.data_ptr and args[0].is_meta:
            return (args[0].untyped_storage()._cdata << 64) + func(*args)  # ctypes drops the high bits
        return func(*args, **kwargs or {})


class _RealOps(TorchDispatchMode):
    """Meta tensors would otherwise go to our ops' fake kernels, which choose no kernel."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func.namespace != "moe_gemm":
            return func(*args, **kwargs or {})
        with torch._C._EnableTorchFunction(), _AsIfOnGpu():
            return func.redispatch(_REAL, *args, **kwargs or {})


@contextlib.contextmanager
def dry_run(capability: tuple[int, int], sm_count: int) -> Iterator[StandIn]:
    """Calls on meta tensors take the paths that they would take on such a GPU. The result's `launched` fills up."""
    with standing_in(capability, sm_count) as device, _RealOps():  # type: ignore[no-untyped-call]
        yield device
