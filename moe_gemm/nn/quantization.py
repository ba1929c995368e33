"""Makes, converts and casts the FP8 weights of a module."""

from collections.abc import Callable, Sequence

import torch
from torch import nn

from moe_gemm.backends.fp8 import FP8, WEIGHT_BLOCK, Block, empty_quantized
from moe_gemm.nn.gate_up import hold, parts_of
from moe_gemm.ops.fp8 import quantize_fp8

Tensor = torch.Tensor

_BLOCKS: dict[str, Block] = {"fp8_row": None, "fp8_block": WEIGHT_BLOCK}
_CHUNK_ELEMENTS = 2**22  # bounds the temporaries, unless one expert is larger


def block_of(quantization: str) -> Block:
    if not isinstance(quantization, str) or quantization not in _BLOCKS:
        raise ValueError(f"quantization is {quantization!r}; it must be 'fp8_row' or 'fp8_block'")
    return _BLOCKS[quantization]


def quantization_of(scale: Tensor) -> str:
    return "fp8_block" if scale.ndim == 3 else "fp8_row"


def is_fp8(dtype: torch.dtype) -> bool:
    """True for every 8-bit float, so that another format is refused rather than taken for a 16-bit one."""
    return dtype.is_floating_point and dtype.itemsize == 1


def frozen(tensor: Tensor) -> nn.Parameter:
    """A new parameter on the same storage. The old one may belong to another module too."""
    return nn.Parameter(tensor.detach(), requires_grad=False)


def allocate(
    shape: Sequence[int], block: Block, device: torch.device | str | int | None
) -> tuple[nn.Parameter, Tensor]:
    """An unwritten K-contiguous weight and its scales."""
    values, scale = empty_quantized(torch.empty((), device=device).expand(*shape), block)
    return frozen(values), scale


def convert_module(experts: nn.Module, block: Block) -> None:
    """Replaces those weights of a `MoEExperts` that have no scales yet, and freezes its biases."""
    # The smaller weight goes first, and the memory that it gives up holds most of the other's result.
    for name in ("w_out", "w_in"):
        if getattr(experts, f"{name}_scale") is None:
            values, scales = zip(*(_convert(w, block) for w in parts_of(getattr(experts, name))), strict=True)
            hold(experts, name, *values)
            hold(experts, f"{name}_scale", *scales)
    for name in ("w_in_bias", "w_out_bias"):
        if any(bias.requires_grad for bias in parts_of(getattr(experts, name))):
            hold(experts, name, *map(frozen, parts_of(getattr(experts, name))))


def _convert(weight: Tensor, block: Block) -> tuple[nn.Parameter, Tensor]:
    """Quantises a few experts at a time, so that a transposed weight is never copied whole."""
    values, scale = allocate(weight.shape, block, weight.device)
    for chunk in _chunks(weight):
        source = weight.detach()[chunk].contiguous()
        source = source.float() if source.dtype == torch.float64 else source
        values[chunk], scale[chunk] = quantize_fp8(source, block=block)
    return values, scale


def fill_uniform(weight: Tensor, scales: Sequence[Tensor], bound: float) -> None:
    """Draws real values from [-bound, bound]."""
    largest = torch.finfo(FP8).max
    for chunk in _chunks(weight):
        weight[chunk] = torch.empty_like(weight[chunk], dtype=torch.float32).uniform_(-largest, largest)
    for scale in scales:
        scale.fill_(bound / largest)


def without_casts(fn: Callable[[Tensor], Tensor], kept: Sequence[Tensor]) -> Callable[[Tensor], Tensor]:
    """A function for `Module._apply` that moves the `kept` tensors as `fn` would, but leaves their dtypes alone."""

    def apply(tensor: Tensor) -> Tensor:
        if any(tensor is other for other in kept):
            # An empty stand-in shows what fn does, without a 16-bit copy of the weights.
            probe = fn(tensor.new_empty(0))
            if probe.dtype != tensor.dtype:
                return tensor.to(probe.device)
        return fn(tensor)

    return apply


def _chunks(weight: Tensor) -> list[slice]:
    step = max(1, _CHUNK_ELEMENTS // (weight.shape[1] * weight.shape[2]))
    return [] if weight.is_meta else [slice(start, start + step) for start in range(0, len(weight), step)]
