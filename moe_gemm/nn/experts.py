"""The module that holds a layer's expert weights."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import nn

from moe_gemm.activation import Activation
from moe_gemm.nn.gate_up import GateUp, as_argument, as_option, parts_of
from moe_gemm.nn.main_grad import with_main_grads
from moe_gemm.ops.experts import moe_experts

Pair = tuple[torch.Tensor, torch.Tensor]
ActivationLike = str | Activation | Callable[[torch.Tensor], torch.Tensor]


class MoEExperts(nn.Module):
    """`moe_experts` with its weights: `w_in` [E, 2I, H] (or [E, I, H] if ungated) and `w_out` [E, H, I].

    Args:
        activation: a name, an `Activation`, or a callable from the first GEMM's result [rows, 2I or I] to [rows, I].
        gated: whether a callable activation takes 2I values or I. Named activations already say.
        bias: add `w_in_bias` [E, 2I or I] and `w_out_bias` [E, H].
        interleaved: gate and up rows alternate in `w_in`, rather than forming two halves.
        weights_on_input: the routing weight scales an expert's input rather than its output.
        num_sms: the most SMs that a GEMM may use.
        accumulate_main_grad: backward adds each weight's gradient to its FP32 `.main_grad`, as Megatron expects.
    """

    w_in: nn.Parameter | GateUp
    w_in_bias: nn.Parameter | GateUp | None
    w_out_bias: nn.Parameter | None

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        *,
        activation: ActivationLike = "swiglu",
        gated: bool | None = None,
        bias: bool = False,
        interleaved: bool = False,
        weights_on_input: bool = False,
        num_sms: int | None = None,
        accumulate_main_grad: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        sizes = {"num_experts": num_experts, "hidden_size": hidden_size, "intermediate_size": intermediate_size}
        for name, size in sizes.items():
            if not isinstance(size, int):
                raise TypeError(f"{name} is {size!r}; it must be an int")
            if size < 1:
                raise ValueError(f"{name} is {size}; it must be positive")
        self.num_experts = num_experts
        self.hidden_size = hidden_size
        self.intermediate_size = intermediate_size
        self.activation = Activation(activation) if isinstance(activation, str) else activation
        self.gated = _is_gated(self.activation, gated)
        if interleaved and not self.gated:
            raise ValueError("interleaved is True, but the activation has no gate to interleave; leave it False")
        self.interleaved = interleaved
        self.weights_on_input = weights_on_input
        self.num_sms = num_sms
        self.accumulate_main_grad = accumulate_main_grad

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(num_experts, *shape, device=device, dtype=dtype))

        width = intermediate_size * (2 if self.gated else 1)
        self.w_in = parameter(width, hidden_size)
        self.w_out = parameter(hidden_size, intermediate_size)
        self.register_parameter("w_in_bias", parameter(width) if bias else None)
        self.register_parameter("w_out_bias", parameter(hidden_size) if bias else None)
        self.reset_parameters()

    @classmethod
    def from_weights(
        cls,
        w_in: torch.Tensor | Pair,
        w_out: torch.Tensor,
        *,
        activation: ActivationLike = "swiglu",
        gated: bool | None = None,
        w_in_bias: torch.Tensor | Pair | None = None,
        w_out_bias: torch.Tensor | None = None,
        interleaved: bool = False,
        weights_on_input: bool = False,
        num_sms: int | None = None,
        accumulate_main_grad: bool = False,
    ) -> Self:
        """Wraps existing weights without a copy. The shapes are those of `moe_experts`; pass `w.mT` for the other way.

        An `nn.Parameter` is shared as it is, gradient included. Any other tensor, a view of a parameter too, becomes a
        new parameter on the same storage, with the same `requires_grad` and a gradient of its own.
        """
        if not isinstance(w_out, torch.Tensor):
            raise TypeError(f"w_out is a {type(w_out).__name__}; it must be a tensor")
        if w_out.ndim != 3:
            raise ValueError(f"w_out has shape {list(w_out.shape)}; it must be [experts, hidden, intermediate]")
        experts, hidden, intermediate = w_out.shape
        paired = isinstance(w_in, tuple | list)
        if gated is None and not isinstance(activation, str | Activation):
            gated = not (isinstance(w_in, torch.Tensor) and w_in.shape[1:2] == (intermediate,))
        module = cls(
            experts,
            hidden,
            intermediate,
            activation=activation,
            gated=gated,
            interleaved=interleaved,
            weights_on_input=weights_on_input,
            num_sms=num_sms,
            accumulate_main_grad=accumulate_main_grad,
            device="meta",
        )
        if paired and not module.gated:
            raise ValueError("w_in is a (gate, up) pair, but the activation has no gate; pass one tensor")
        if paired and interleaved:
            raise ValueError("interleaved is True, but w_in is a (gate, up) pair; it applies only to one tensor")
        if isinstance(w_in_bias, tuple | list) and not paired:
            raise ValueError("w_in_bias is a (gate, up) pair, but w_in is one tensor; join the biases in w_in's order")

        width = intermediate * (2 if module.gated else 1)
        module.w_out = _shared("w_out", w_out, (experts, hidden, intermediate), w_out)
        # A name cannot turn from a parameter into a submodule without being deleted first.
        del module.w_in
        module.w_in = _shared_or_pair("w_in", w_in, (experts, width, hidden), w_out)
        if w_in_bias is not None:
            del module.w_in_bias
            module.w_in_bias = _shared_or_pair("w_in_bias", w_in_bias, (experts, width), w_out)
        if w_out_bias is not None:
            module.w_out_bias = _shared("w_out_bias", w_out_bias, (experts, hidden), w_out)
        return module

    def reset_parameters(self) -> None:
        """Draws each expert's weights and biases as `nn.Linear` does."""
        for held, fan_in in (
            (self.w_in, self.hidden_size),
            (self.w_in_bias, self.hidden_size),
            (self.w_out, self.intermediate_size),
            (self.w_out_bias, self.intermediate_size),
        ):
            for tensor in parts_of(held):
                nn.init.uniform_(tensor, -(fan_in**-0.5), fan_in**-0.5)

    def forward(self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor) -> torch.Tensor:
        """Maps x [T, H], with ids and weights [T, k], to [T, H]. Ids outside [0, E) are skipped."""
        w_in, w_out = parts_of(self.w_in), parts_of(self.w_out)
        w_in_main_grad = w_out_main_grad = parts_of(None)
        if self.accumulate_main_grad:
            w_in, w_in_main_grad = with_main_grads("w_in", w_in)
            w_out, w_out_main_grad = with_main_grads("w_out", w_out)
        return moe_experts(
            x,
            topk_ids,
            topk_weights,
            as_argument(w_in),
            w_out[0],
            activation=self.activation,
            interleaved=self.interleaved,
            w_in_bias=as_option(parts_of(self.w_in_bias)),
            w_out_bias=self.w_out_bias,
            weights_on_input=self.weights_on_input,
            num_sms=self.num_sms,
            w_in_main_grad=as_option(w_in_main_grad),
            w_out_main_grad=w_out_main_grad[0] if w_out_main_grad else None,
        )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        # The constructor always makes one tensor, and must be able to load what a module of pairs has saved.
        for name in ("w_in", "w_in_bias"):
            keys = [f"{prefix}{name}.gate", f"{prefix}{name}.up"]
            if isinstance(getattr(self, name), torch.Tensor) and all(key in state_dict for key in keys):
                joined = torch.stack([state_dict.pop(key) for key in keys], dim=2 if self.interleaved else 1)
                state_dict[prefix + name] = joined.flatten(1, 2)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        shown = ["num_experts", "hidden_size", "intermediate_size"]
        shown += [] if isinstance(self.activation, nn.Module) else ["activation"]
        options = ("interleaved", "weights_on_input", "num_sms", "accumulate_main_grad")
        shown += [name for name in options if getattr(self, name)]
        biased = self.w_in_bias is not None or self.w_out_bias is not None
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in shown) + (", bias=True" if biased else "")


def _is_gated(activation: object, gated: bool | None) -> bool:
    if isinstance(activation, Activation):
        if gated is not None and gated != activation.gated:
            raise ValueError(f"gated is {gated}, which {activation.name} contradicts; it is needed only for a callable")
        return activation.gated
    if not callable(activation):
        raise TypeError(f"activation is {activation!r}; it must be a name, an Activation or a callable")
    if gated is None:
        raise ValueError(
            "activation is a callable but gated is None; pass gated=True if it maps [rows, 2I] to [rows, I], "
            "or gated=False if it keeps the shape"
        )
    return gated


def _shared(name: str, tensor: object, shape: tuple[int, ...], w_out: torch.Tensor) -> nn.Parameter:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a tensor")
    if tensor.shape != shape:
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}; with this activation, w_out {list(w_out.shape)} needs "
            f"{list(shape)}. Pass weights that are stored the other way round as w.mT"
        )
    if tensor.device != w_out.device:
        raise ValueError(f"{name} is on {tensor.device} but w_out is on {w_out.device}; move one to the other")
    if not tensor.is_floating_point():
        raise TypeError(f"{name} is {tensor.dtype}; it must be floating point")
    return tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor.detach(), tensor.requires_grad)


def _shared_or_pair(name: str, given: object, shape: tuple[int, ...], w_out: torch.Tensor) -> nn.Parameter | GateUp:
    if not isinstance(given, tuple | list):
        return _shared(name, given, shape, w_out)
    if len(given) != 2:
        raise ValueError(f"{name} has {len(given)} items; it must be one tensor or a (gate, up) pair")
    half = (shape[0], shape[1] // 2, *shape[2:])
    return GateUp(_shared(f"{name}[0]", given[0], half, w_out), _shared(f"{name}[1]", given[1], half, w_out))
