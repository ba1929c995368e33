"""The arguments of an expert layer, as the fused and the plain layer both take them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from moe_gemm.activation import Activation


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
