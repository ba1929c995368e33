"""A layer's weights, whichever way they were given, and the one function that checks them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch

from moe_gemm import checks
from moe_gemm.activation import Activation
from moe_gemm.formats.base import FIELDS, PLAIN, Format, Operand
from moe_gemm.formats.fp8 import FP8, FP8_BLOCK, FP8_ROW
from moe_gemm.formats.quantized import check_weight
from moe_gemm.formats.table import FORMATS
from moe_gemm.lora import LoRA, check_lora, joined
from moe_gemm.runtime.layout import Array

Tensor = torch.Tensor
TensorOrPair = Tensor | tuple[Tensor, Tensor]
Weight = Tensor | Operand
WeightOrPair = Weight | tuple[Weight, Weight]
ActivationLike = str | Activation | Callable[[Tensor], Tensor]

_LORAS = ("w_in_lora", "w_out_lora")
_TRANSPOSED = ". Pass weights that are stored the other way round as w.mT"


def named(name: str, value: Any) -> dict[str, Any]:
    """An argument under the keys that a `state_dict` would give it: `name`, or `name.gate` and `name.up` for a pair."""
    if not isinstance(value, tuple | list):
        return {} if value is None else {name: value}
    if len(value) != 2 or not name.startswith("w_in"):
        needed = "one tensor or a (gate, up) pair" if name.startswith("w_in") else "one tensor"
        raise ValueError(f"{name} has {len(value)} items; it must be {needed}")
    return {f"{name}.gate": value[0], f"{name}.up": value[1]}


def parts_of(tensors: Mapping[str, Array], name: str) -> tuple[Array, ...]:
    """Undoes `named`: no tensor, one, or the gate's and the up projection's."""
    if name in tensors:
        return (tensors[name],)
    return (tensors[f"{name}.gate"], tensors[f"{name}.up"]) if f"{name}.gate" in tensors else ()


def flatten_weight(name: str, w: Any, scale: Any = None) -> tuple[str | None, dict[str, Tensor]]:
    """A weight argument's format, if it names one, and its tensors by key."""
    parts = list((given := named(name, w) or {name: w}).values())
    formats = {part.format if isinstance(part, Operand) else None for part in parts}
    if formats == {None}:
        return None, given | named(f"{name}_scale", scale)
    if len(formats) > 1 or scale is not None:
        raise TypeError(
            f"{name} is Quantized, so both its halves must be, in one format, and {name}_scale must be None"
        )
    tensors: dict[str, Tensor] = {}
    for key, suffix in FIELDS.items():
        values = [getattr(part, key) for part in parts]
        if any(value is not None for value in values):
            tensors |= named(name + suffix, values if len(parts) == 2 else values[0])
    return parts[0].format, tensors


def operands_of(tensors: Mapping[str, Array], name: str, format: str) -> tuple[Operand, ...]:
    """Undoes `flatten_weight`. Joined values are split in two if their scales come as a pair."""
    if format == PLAIN.name:
        return tuple([Operand(format, part) for part in parts_of(tensors, name)])
    fields = {key: parts_of(tensors, name + suffix) for key, suffix in FIELDS.items()}
    if len(fields["values"]) < len(fields["scale"]):
        fields["values"] = fields["values"][0].chunk(2, 1)
    count = len(fields["values"])
    return tuple([Operand(format, **{key: part[i] for key, part in fields.items() if part}) for i in range(count)])


def format_of_scales(tensors: Mapping[str, Tensor], names: Sequence[str]) -> str:
    """The format of weights that came as bare tensors. No other code infers a format from shapes."""
    if tensors[names[-1]].dtype != FP8 and not any("_scale" in name for name in tensors):
        return PLAIN.name
    for name in names:
        if not parts_of(tensors, f"{name}_scale"):
            needed = " and ".join(f"{each}_scale" for each in names)
            raise TypeError(f"{name}_scale is None; FP8 needs {FP8} weights with {needed}, or Quantized weights")
    weights = [w for name in names for w in operands_of(tensors, name, FP8_BLOCK.name)]
    if all(w.scale.ndim == 3 and w.scale.shape == FP8_BLOCK.fields(w.values.shape)["scale"][0] for w in weights):
        return FP8_BLOCK.name
    # Checkpoints store scales by row as [G, N, 1], and by matrix as [G, 1, 1]. Any other 3-D shape means blocks.
    last = weights[-1]
    by_row = last.scale.ndim != 3 or last.scale.shape[1:] in ((*last.values.shape[1:2], 1), (1, 1))
    return FP8_ROW.name if by_row else FP8_BLOCK.name


@dataclass
class LayerWeights:
    """The tensors and settings of a layer's experts.

    Attributes:
        tensors: by their keys in a `state_dict`, such as "w_out_bias" or "w_in_scale.gate", and any "*_main_grad".
        w_in: one operand, or the gate's and the up projection's.
        loras: by keys such as "w_out_lora" or "w_in_lora.gate".
    """

    tensors: Mapping[str, Array]
    format: Format
    activation: Activation | Callable[[Tensor], Tensor]
    interleaved: bool
    w_in: tuple[Operand, ...]
    w_out: Operand
    loras: Mapping[str, LoRA] = field(default_factory=dict)

    @classmethod
    def of(cls, tensors: Mapping[str, Array], format: str, activation: Any, interleaved: bool) -> "LayerWeights":
        w_in, (w_out,) = operands_of(tensors, "w_in", format), operands_of(tensors, "w_out", format)
        return cls(tensors, FORMATS[format], activation, interleaved, w_in, w_out)

    def flatten(self, dtype: torch.dtype) -> tuple[Mapping[str, Array], dict[str, Any]]:
        """The tensors, and the rest as constants that an op can take. A pair of LoRAs becomes one of `dtype`."""
        a = self.fused_activation
        limit = None if a.limit is None or a.limit == float("inf") else float(a.limit)
        options = {"activation": a.name, "alpha": float(a.alpha), "limit": limit, "up_offset": float(a.up_offset)}
        tensors = dict(self.tensors)
        for name in _LORAS:
            if parts := parts_of(self.loras, name):
                lora = joined(parts, dtype)
                tensors |= {f"{name}.a": lora.a, f"{name}.b": lora.b}
                options[f"{name}.scale"] = float(lora.scale)
        return tensors, {"format": self.format.name, "interleaved": self.interleaved} | options

    @classmethod
    def unflatten(cls, tensors: Mapping[str, Array], o: Mapping[str, Any]) -> "LayerWeights":
        """Undoes `flatten`, and ignores a call's other tensors and options."""
        activation = Activation(o["activation"], alpha=o["alpha"], limit=o["limit"], up_offset=o["up_offset"])
        own = {name: tensor for name, tensor in tensors.items() if name.startswith("w_")}
        layer = cls.of(own, o["format"], activation, o["interleaved"])
        given = [name for name in _LORAS if f"{name}.a" in own]
        layer.loras = {name: LoRA(own[f"{name}.a"], own[f"{name}.b"], o[f"{name}.scale"]) for name in given}
        return layer

    @property
    def lora_factors(self) -> dict[str, Tensor]:
        return {f"{name}.{key}": t for name, lora in self.loras.items() for key, t in (("a", lora.a), ("b", lora.b))}

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of experts, the hidden size and the intermediate size."""
        return self.format.shape(self.w_out)

    @property
    def fused_activation(self) -> Activation:
        """The activation of a layer that is known to have no callable."""
        return cast(Activation, self.activation)

    @property
    def preactivation_width(self) -> int:
        return len(self.w_in) * self.format.shape(self.w_in[0])[1]


def checked_activation(activation: ActivationLike) -> Activation | Callable[[Tensor], Tensor]:
    if isinstance(activation, str):
        return Activation(activation)
    if not isinstance(activation, Activation) and not callable(activation):
        raise TypeError(f"activation is {activation!r}; it must be a name, an Activation or a callable")
    return activation


def checked_weights(
    w_in: WeightOrPair, w_out: Weight, options: Mapping[str, Any], gated: bool | None = None
) -> LayerWeights:
    """Checks that a layer's weights agree with each other. Whether they fit a call's rows is for that call to check.

    `options` are keywords of `moe_experts`. `gated` says what a callable activation takes; by default `w_in` shows it.
    """
    activation, interleaved = checked_activation(options.get("activation", "swiglu")), options.get("interleaved")
    format, tensors = flatten_weight("w_in", w_in, options.get("w_in_scale"))
    other_format, others = flatten_weight("w_out", w_out, options.get("w_out_scale"))
    if format != other_format:
        raise TypeError(f"w_in is {format or 'a tensor'} but w_out is {other_format or 'a tensor'}; use one format")
    tensors |= others
    for name in ("w_in_bias", "w_out_bias", "w_in_main_grad", "w_out_main_grad"):
        tensors |= named(name, options[name]) if name in options else {}
    for name, tensor in tensors.items():
        checks.check_is_tensor(name, tensor)
    for name, tensor in tensors.items():
        checks.check_same_device(name, tensor, "w_out", tensors["w_out"])
    _check_pairs(tensors, bool(interleaved))
    format = format or format_of_scales(tensors, ("w_in", "w_out"))
    layer = LayerWeights.of(tensors, format, activation, bool(interleaved))

    count, hidden, width = check_weight("w_out", layer.w_out, tensors_too=False)
    checks.check_group_count("w_out", count)
    shapes, paired = [check_weight("w_in", w, tensors_too=False) for w in layer.w_in], len(layer.w_in) == 2
    if isinstance(activation, Activation):
        gated = activation.gated
    elif gated is None:
        gated = paired or shapes[0][1] != width
    if paired and not gated:
        raise ValueError("w_in or its scale is a (gate, up) pair, but the activation has no gate; pass one tensor")
    if interleaved and not gated:
        raise ValueError("interleaved is True, but the activation has no gate to interleave; leave it False")
    if interleaved and (scale := layer.w_in[0].global_scale) is not None and scale.shape[1:] == (2,):
        raise ValueError(
            "w_in's global_scale is [E, 2], which covers two halves of its rows, but they are interleaved; "
            "give every row its own, with global_scale.repeat(1, I)"
        )
    checks.check_extent("w_in", layer.preactivation_width, "gate and up rows")
    for shape in shapes:
        axes, rows = ("[E, 2I, H]", 2 * width) if gated and not paired else ("[E, I, H]", width)
        checks.check_shape("w_in", shape, axes, (count, rows, hidden), _TRANSPOSED)
    for name, columns in (("w_in_bias", layer.preactivation_width), ("w_out_bias", hidden)):
        for bias in (biases := parts_of(tensors, name)):
            checks.check_shape(name, bias.shape, "[E, the weight's rows]", (count, columns // len(biases)))
            PLAIN.check(name, Operand(PLAIN.name, bias))
    for name in ("w_in", "w_out"):
        for total, w in zip(parts_of(tensors, f"{name}_main_grad"), parts_of(tensors, name), strict=False):
            check_main_grad(f"{name}_main_grad", total, w)
    layer.loras = named("w_in_lora", options.get("w_in_lora")) | named("w_out_lora", options.get("w_out_lora"))
    if "w_in_lora.gate" in layer.loras and (interleaved or not gated):
        raise ValueError("w_in_lora is a (gate, up) pair, but w_in does not have those two halves; pass one LoRA")
    for name, lora in layer.loras.items():
        rows = layer.preactivation_width if name == "w_in_lora" else width
        check_lora(
            name, lora, (count, hidden, width) if name == "w_out_lora" else (count, rows, hidden), tensors["w_out"]
        )
    return layer


def _check_pairs(tensors: Mapping[str, Tensor], interleaved: bool) -> None:
    paired = "w_in.gate" in tensors
    if interleaved and (paired or "w_in_scale.gate" in tensors):
        raise ValueError("w_in or its scale is a (gate, up) pair, which needs interleaved=False")
    if "w_in_bias.gate" in tensors and not paired:
        raise ValueError("w_in_bias is a (gate, up) pair, but w_in is one tensor; join the biases in w_in's order")
    for name in ("w_in_scale", "w_in_main_grad"):
        if (paired and name in tensors) or (not paired and name == "w_in_main_grad" and f"{name}.gate" in tensors):
            raise ValueError(f"{name} must be a (gate, up) pair if w_in is one, with a tensor for each of its parts")


def check_main_grad(name: str, main_grad: Tensor, w: Tensor) -> None:
    checks.check_tensor(name, main_grad, "shaped like its weight", w.shape, w, (checks.wide_dtype(w.dtype),))
    checks.check_own_elements(name, main_grad)
