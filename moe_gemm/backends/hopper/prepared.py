"""A forward GEMM whose launches are worked out once, for all tensors of the same shapes and strides."""

import ctypes
from collections.abc import Callable

import torch

from moe_gemm.backends.hopper import gemm
from moe_gemm.backends.hopper import params as maps
from moe_gemm.backends.hopper.variant import STORE_LINES
from moe_gemm.backends.layout import row_major_view
from moe_gemm.backends.plan import plan_words
from moe_gemm.backends.structs import Launch
from moe_gemm.groups import Groups
from moe_gemm.runtime.device import device_of
from moe_gemm.runtime.device_errors import raise_recorded
from moe_gemm.runtime.kernel import address
from moe_gemm.runtime.tensor_map import TensorMap

Tensor = torch.Tensor
_MOST_MAPS = 256


class _MapsByAddress(dict[int, TensorMap]):
    """The maps of tensors that differ only in their address."""

    def __init__(self, describe: Callable[[Tensor], TensorMap]) -> None:
        self._describe = describe

    def of(self, tensor: Tensor) -> TensorMap:
        if (found := self.get(tensor.data_ptr())) is None:
            if len(self) >= _MOST_MAPS:
                self.clear()
            found = self[tensor.data_ptr()] = self._describe(tensor)
        return found


class PreparedGemm:
    """`gemm.forward` of aligned matrices. A call only puts new addresses into copies of the parameters."""

    def __init__(
        self, x: Tensor, w: Tensor, groups: Groups, bias: Tensor | None, out: Tensor | None, num_sms: int | None
    ) -> None:
        self._device, self._shape = device_of(x), (x.shape[0], w.shape[1])
        self._plan_words = plan_words(w.shape[0])
        launches: list[Launch] = []
        y = x.new_empty(self._shape) if out is None else out
        tile, _ = gemm.launch_forward(launches.append, x, w, groups, bias, y, out is None, num_sms, None)
        self._setup, self._gemm = launches
        self._w_maps = _MapsByAddress(lambda w: maps.stacked_map(row_major_view(w)))
        self._x_maps = _MapsByAddress(lambda x: maps.rows_map(x, tile.box_rows))
        self._y_maps = _MapsByAddress(lambda y: maps.ragged_store_map(y, STORE_LINES))

    def __call__(self, x: Tensor, w: Tensor, groups: Groups, bias: Tensor | None, out: Tensor | None) -> Tensor:
        raise_recorded(self._device.index)
        y, plan = x.new_empty(self._shape) if out is None else out, x.new_empty(self._plan_words, dtype=torch.int32)
        setup, params = _copy(self._setup.params), _copy(self._gemm.params)
        setup.values.data, setup.starts.data, setup.prefetch.weights = (
            groups.values.data_ptr(),
            address(groups.starts),
            w.data_ptr(),
        )
        setup.plan.spans = params.plan.spans = plan.data_ptr()
        params.a[0], params.b[0], params.out = self._w_maps.of(w), self._x_maps.of(x), self._y_maps.of(y)
        params.zeroed.data, params.bias.data = y.data_ptr() if out is None else 0, address(bias)
        self._setup.kernel.launch(self._device, self._setup.blocks, setup)
        self._gemm.kernel.launch(self._device, self._gemm.blocks, params)
        return y


def _copy(params: ctypes.Structure) -> ctypes.Structure:
    """Another thread may be making the same call."""
    return type(params).from_buffer_copy(params)
