"""A low-rank term that is added to a projection's weights without ever being formed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.nn import functional
from torch.utils import _pytree as pytree

from moe_gemm import checks

Tensor = torch.Tensor
_RANK_MULTIPLE = 8  # Rows of this many 16-bit values are aligned, which the fast kernels need.


@dataclass(frozen=True, eq=False)
class LoRA:
    """Expert e's weights act as `w[e] + scale * b[e] @ a[e]`.

    Args:
        a: [E, r, in], with any strides: float32, or the 16-bit type of either kind. The CPU also takes float64.
        b: [E, out, r], likewise. Its rows are in the order of the weight's.
        scale: a finite number, such as PEFT's `lora_alpha / r`.
    """

    a: Tensor
    b: Tensor
    scale: float = 1.0

    def factors(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Small aligned copies in the rows' dtype, with the scale in the first. Gradients flow through them."""
        padding = padded_rank(self.a.shape[1]) - self.a.shape[1]
        a = (self.a.to(checks.wide_dtype(dtype)) * self.scale).to(dtype)
        return functional.pad(a, (0, 0, 0, padding)).contiguous(), functional.pad(
            self.b.to(dtype), (0, padding)
        ).contiguous()


def padded_rank(rank: int) -> int:
    return rank + -rank % _RANK_MULTIPLE


def joined(parts: Sequence[LoRA], dtype: torch.dtype) -> LoRA:
    """The only LoRA, or the one of `dtype` that acts as a (gate, up) pair does: its `b` is block-diagonal."""
    if len(parts) == 1:
        return parts[0]
    (gate_a, gate_b), (up_a, up_b) = (part.factors(dtype) for part in parts)
    blocks = functional.pad(gate_b, (0, up_b.shape[2])), functional.pad(up_b, (gate_b.shape[2], 0))
    return LoRA(torch.cat([gate_a, up_a], dim=1), torch.cat(blocks, dim=1))


def check_lora(name: str, lora: LoRA, shape: tuple[int, int, int], like: Tensor) -> None:
    """`shape` is that of the weights that it is added to, [E, out, in]."""
    if not isinstance(lora, LoRA):
        raise TypeError(f"{name} is a {type(lora).__name__}; it must be a moe_gemm.LoRA")
    (count, rows, depth), dtypes = shape, (torch.float32, *checks.NARROW_DTYPES, *[torch.float64] * like.is_cpu)
    checks.check_tensor(f"{name}.a", lora.a, "[E, r, in]", (count, None, depth), like, dtypes)
    checks.check_tensor(f"{name}.b", lora.b, "[E, out, r]", (count, rows, lora.a.shape[1]), like, dtypes)
    if lora.a.shape[1] == 0:
        raise ValueError(f"{name} has rank 0; pass None for a projection without LoRA")
    if isinstance(lora.scale, bool) or not isinstance(lora.scale, int | float):
        raise TypeError(f"{name}.scale is a {type(lora.scale).__name__}; it must be a Python number")
    if not abs(lora.scale) < math.inf:
        raise ValueError(f"{name}.scale is {lora.scale}; it must be finite")


pytree.register_pytree_node(
    LoRA,
    lambda lora: ([lora.a, lora.b], lora.scale),
    lambda factors, scale: LoRA(*factors, scale=scale),  # type: ignore[misc]
    serialized_type_name="moe_gemm.LoRA",
    flatten_with_keys_fn=lambda lora: ([(pytree.GetAttrKey(name), getattr(lora, name)) for name in "ab"], lora.scale),
)
