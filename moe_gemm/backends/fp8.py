"""The FP8 formats in plain torch: real = value * scale. kernels/fp8.cuh gives the same bits."""

from dataclasses import dataclass

import torch
from torch.nn import functional

Tensor = torch.Tensor
Block = tuple[int, int] | None

FP8 = torch.float8_e4m3fn
BLOCK = 128
ROW_BLOCK, WEIGHT_BLOCK = (1, BLOCK), (BLOCK, BLOCK)
_LARGEST = 448.0
_SMALLEST_MAGNITUDE = 2.0**-100  # keeps a scale and its reciprocal normal


@dataclass(frozen=True)
class Scales:
    """The scales of one GEMM, in the shapes of `grouped_gemm_fp8`. `w` has one for each weight."""

    x: Tensor
    w: tuple[Tensor, ...]
    fast_accum: bool

    @property
    def by_block(self) -> bool:
        return self.w[0].ndim == 3


def block_count(size: int, block: int = BLOCK) -> int:
    return (size + block - 1) // block


def empty_quantized(t: Tensor, block: Block) -> tuple[Tensor, Tensor]:
    """Unwritten values and scales for `t`."""
    shape = t.shape[:-1] if block is None else (*t.shape[:-2], *map(block_count, t.shape[-2:], block))
    return t.new_empty(t.shape, dtype=FP8), t.new_empty(shape, dtype=torch.float32)


def _spread(scale: Tensor, block: Block, shape: torch.Size) -> Tensor:
    """A scale for each element, or one that broadcasts to that."""
    if block is None:
        return scale[(..., *[None] * (len(shape) - scale.ndim))]
    rows, cols = block
    spread = scale[..., None, :, None].expand(*scale.shape[:-1], rows, scale.shape[-1], cols)
    return spread.flatten(-2).flatten(-3, -2)[..., : shape[-2], : shape[-1]]


def quantize_on_cpu(t: Tensor, block: Block) -> tuple[Tensor, Tensor]:
    values = t.float()
    values = values.where(values.isfinite(), torch.nan)  # e4m3 has no infinity
    magnitudes = values.abs().nan_to_num_(0)
    if block is None:
        largest = functional.pad(magnitudes, (0, t.shape[-1] == 0)).amax(-1)
    else:
        padded = functional.pad(magnitudes, (0, -t.shape[-1] % block[1], 0, -t.shape[-2] % block[0]))
        grid = (padded.shape[-2] // block[0], block[0], padded.shape[-1] // block[1], block[1])
        largest = padded.reshape(*t.shape[:-2], *grid).amax((-3, -1))
    scale = largest.clamp(min=_SMALLEST_MAGNITUDE) * (1 / _LARGEST)
    scaled = values * _spread(scale.reciprocal(), block, t.shape)
    return scaled.clamp(-_LARGEST, _LARGEST).to(FP8).contiguous(), scale.contiguous()


def dequantize(values: Tensor, scale: Tensor, block: Block, dtype: torch.dtype) -> Tensor:
    """Undoes `quantize_fp8`. Without a block, `scale` may stop at any leading axis of `values`."""
    return (values.to(torch.promote_types(dtype, torch.float32)) * _spread(scale, block, values.shape)).to(dtype)
