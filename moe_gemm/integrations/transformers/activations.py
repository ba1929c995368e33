"""Tells which activation a transformers experts module applies.

The module's code is the authority, never its config: gpt-oss says "silu" there and computes something else. Code is
matched by its exact name, so a subclass or a patch is not mistaken for what it replaces.
"""

from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from moe_gemm.activation import Activation


class Gate(NamedTuple):
    """What an `_apply_gate` method computes, in the terms of `Activation`."""

    uses_act_fn: bool = True  # otherwise SiLU is written into the method
    alpha: str | None = None  # the attributes that hold these two values
    limit: str | None = None
    up_offset: float = 0.0
    interleaved: bool = False
    clamps_after_act_fn: bool = False  # no kernel does, so the method is fused only when it has no limit


def _method(family: str, owner: str) -> str:
    return f"transformers.models.{family}.modeling_{family}.{owner}._apply_gate"


_DEFAULT_GATE = "transformers.integrations.moe._default_apply_gate"
_FP8_GATE = "transformers.integrations.finegrained_fp8.FP8Experts._apply_gate"
_GATES = {
    _DEFAULT_GATE: Gate(),
    _method("bailing_hybrid", "BailingHybridExperts"): Gate(limit="limit", clamps_after_act_fn=True),
    _method("beam", "BeamExperts"): Gate(),
    _method("deepseek_v4", "DeepseekV4Experts"): Gate(limit="limit"),
    _method("glm5_next", "Glm5NextTextExperts"): Gate(uses_act_fn=False, limit="swiglu_limit"),
    _method("gpt_oss", "GptOssExperts"): Gate(
        uses_act_fn=False, alpha="alpha", limit="limit", up_offset=1.0, interleaved=True
    ),
    _method("hy_v4", "HYV4Experts"): Gate(uses_act_fn=False, limit="swiglu_limit"),
    _method("hy_v4_vl", "HYV4VLExperts"): Gate(uses_act_fn=False, limit="swiglu_limit"),
    _method("minimax_m3_vl", "MiniMaxM3VLExperts"): Gate(
        uses_act_fn=False, alpha="swiglu_alpha", limit="swiglu_limit", up_offset=1.0
    ),
    _method("openai_privacy_filter", "OpenAIPrivacyFilterExperts"): Gate(
        uses_act_fn=False, alpha="alpha", limit="limit", up_offset=1.0
    ),
    _method("step3p7", "Step3p7Experts"): Gate(limit="limit", clamps_after_act_fn=True),
}

# The class of an `act_fn`: the activation that it makes when applied to the gate.
_GATED_ACT_FNS = {
    "torch.nn.modules.activation.SiLU": "swiglu",
    "transformers.activations.SiLUActivation": "swiglu",
    "transformers.activations.GELUTanh": "geglu",
    "transformers.activations.NewGELUActivation": "geglu",
}
_RELU2 = "transformers.activations.ReLUSquaredActivation"


def _act_fn_name(experts: Any) -> str:
    kind = type(experts.act_fn)
    return f"{kind.__module__}.{kind.__name__}"


def _gate_name(experts: Any) -> str | None:
    method = type(experts)._apply_gate
    if "_apply_gate" in experts.__dict__ or not isinstance(method, FunctionType):
        return None
    # Not __module__ and __qualname__: a decorator copies both to its wrapper, and torch.compile misreads the second.
    return f"{method.__globals__.get('__name__')}.{method.__code__.co_qualname}"


def _fp8_gate(experts: Any) -> Gate | None:
    """One class stands in for every model's FP8 experts, and its attributes choose the form."""
    if getattr(experts, "gate_softcap", None) is not None:
        return None
    if experts.swiglu_alpha is not None:
        return Gate(uses_act_fn=False, alpha="swiglu_alpha", limit="limit", up_offset=1.0)
    return Gate(limit="limit", clamps_after_act_fn=getattr(experts, "limit_after_act", False))


def _fused(experts: Any, gate: Gate) -> Activation | None:
    name: str | None = "swiglu"
    if gate.uses_act_fn and experts.act_fn is not functional.silu:
        name = _GATED_ACT_FNS.get(_act_fn_name(experts))
    alpha = 1.0 if gate.alpha is None else getattr(experts, gate.alpha, None)
    # If a release renames the attribute, its absence must not read as "no limit".
    limit = None if gate.limit is None else getattr(experts, gate.limit, 0)
    if name is None or not isinstance(alpha, int | float):
        return None
    if limit is not None and (gate.clamps_after_act_fn or not isinstance(limit, int | float) or limit <= 0):
        return None
    return Activation(name, alpha=float(alpha), limit=None if limit is None else float(limit), up_offset=gate.up_offset)


def activation_of(experts: Any) -> tuple[Activation | Callable[[torch.Tensor], torch.Tensor], bool]:
    """The `activation` and `interleaved` options for a module: a fused form if it is known, or else its own code."""
    if not experts.has_gate:
        return (Activation("relu2") if _act_fn_name(experts) == _RELU2 else experts.act_fn), False
    name = _gate_name(experts)
    if name == _DEFAULT_GATE and not experts.is_concatenated:
        raise ValueError(
            f"{type(experts).__name__} has interleaved gate and up weights but the default _apply_gate, which splits "
            "them in halves; give the class an _apply_gate of its own"
        )
    gate = _fp8_gate(experts) if name == _FP8_GATE else _GATES.get(name or "")
    if gate is not None and (fused := _fused(experts, gate)) is not None:
        return fused, gate.interleaved
    return experts._apply_gate, False
