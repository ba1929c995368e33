"""The arguments of an expert layer, as the fused and the plain layer both take them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from moe_gemm.activation import Activation
from moe_gemm.backends.fp8 import ROW_BLOCK, Block


@dataclass(frozen=True)
class Quantization:
    """The scales of a layer with FP8 weights. Without `x`, the layer quantises its input itself."""

    x: torch.Tensor | None
    w_in: tuple[torch.Tensor, ...]
    w_out: torch.Tensor
    fast_accum: bool

    @property
    def row_block(self) -> Block:
        """How rows are quantised to suit the weights' recipe."""
        return ROW_BLOCK if self.w_out.ndim == 3 else None


@dataclass(frozen=True)
class Experts:
    """A layer's parameters and options. `w_in` is one tensor, or the gate's and the up projection's."""

    w_in: tuple[torch.Tensor, ...]
    w_out: torch.Tensor
    w_in_bias: torch.Tensor | None
    w_out_bias: torch.Tensor | None
    activation: Activation | Callable[[torch.Tensor], torch.Tensor]
    interleaved: bool
    weights_on_input: bool
    num_sms: int | None
    expected_rows: int | None
    dtype: torch.dtype  # of the biases, the activations and the result
    fp8: Quantization | None
    w_in_main_grad: tuple[torch.Tensor | None, ...] = ()  # one for each of `w_in`
    w_out_main_grad: torch.Tensor | None = None

    @property
    def weights(self) -> tuple[torch.Tensor, ...]:
        return (*self.w_in, self.w_out)

    @property
    def preactivation_width(self) -> int:
        return len(self.w_in) * self.w_in[0].shape[1]

    @property
    def fused_activation(self) -> Activation:
        if not isinstance(self.activation, Activation):
            raise TypeError(f"activation is {self.activation!r}, but only an Activation can be fused")
        return self.activation
