"""DeepGEMM's contiguous layout. Its input is padded beforehand, outside the time, as its dispatchers deliver it."""

import importlib
from collections.abc import Callable, Sequence
from types import ModuleType

import torch

from benchmarks.cases import Rival

Tensor = torch.Tensor

# With fewer tokens nearly every row would be padding, and its users turn to a masked layout.
MIN_TOKENS = 128
_ALIGNMENT = 128


def load() -> ModuleType:
    return importlib.import_module("deep_gemm")


def gemm(x: Tensor, w: Tensor, sizes: Sequence[Tensor]) -> Rival:
    layout = _Layout(sizes)
    return layout.rival(load().m_grouped_bf16_gemm_nt_contiguous, layout.pad(x), w, w.shape[1])


def dgrad(dy: Tensor, w: Tensor, sizes: Sequence[Tensor]) -> Rival:
    layout = _Layout(sizes)
    return layout.rival(load().m_grouped_bf16_gemm_nn_contiguous, layout.pad(dy), w, w.shape[2])


def fp8_block(x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, sizes: Sequence[Tensor]) -> Rival:
    layout = _Layout(sizes)
    values = [rows.view(x.dtype) for rows in layout.pad(x.view(torch.uint8))]
    # Given row-major scales, it would launch a transpose in every call.
    scales = [scale.T.contiguous().T for scale in layout.pad(x_scale)]
    inputs = list(zip(values, scales, strict=True))
    return layout.rival(load().m_grouped_fp8_gemm_nt_contiguous, inputs, (w, w_scale), w.shape[1])


class _Layout:
    """Each routing's expert for every row, where groups start on a multiple of 128 and padding has -1."""

    def __init__(self, sizes: Sequence[Tensor]) -> None:
        self._experts = [_expert_of_row(m_sizes.cpu()).to(m_sizes.device) for m_sizes in sizes]
        self._last_rows = (self._experts[-1] >= 0).nonzero().flatten()

    def pad(self, rows: Tensor) -> list[Tensor]:
        """An input for each routing, right for the last one, whose result is checked.

        They share memory as the other contenders' inputs do, so L2 helps all alike.
        """
        buffer = rows.new_zeros(max(map(len, self._experts)), rows.shape[1])
        buffer[self._last_rows] = rows
        return [buffer[: len(experts)] for experts in self._experts]

    def rival(self, kernel: Callable[..., None], inputs: Sequence[object], w: object, columns: int) -> Rival:
        def call(i: int) -> Tensor:
            experts = self._experts[i]
            out = experts.new_empty(len(experts), columns, dtype=torch.bfloat16)
            kernel(inputs[i], w, out, experts)
            return out

        return Rival(call, self._last_rows)


def _expert_of_row(m_sizes: Tensor) -> Tensor:
    ids = torch.arange(len(m_sizes), dtype=torch.int32)
    runs = torch.stack([ids, torch.full_like(ids, -1)], dim=1)
    lengths = torch.stack([m_sizes, -m_sizes % _ALIGNMENT], dim=1)
    return runs.flatten().repeat_interleave(lengths.flatten().long())
