"""`route`: the ids and weights of each token's top-k experts, from its logits."""

import math
from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch

from moe_gemm.backends import router
from moe_gemm.backends.router import LOGIT_TYPES, MAX_EXPERTS, Selection
from moe_gemm.checks import check_dtype, check_is_tensor, matches, wide_dtype
from moe_gemm.formats.base import Layout
from moe_gemm.ops.call import VALUE_TYPES, Call, Op, Run
from moe_gemm.ops.library import define
from moe_gemm.ops.public import public
from moe_gemm.runtime.builder import Builder, Ref
from moe_gemm.runtime.device import check_device

SCORES = ("softmax", "sigmoid")
GROUP_SCORES = ("max", "top2_sum")


@dataclass(frozen=True)
class RoutingRule:
    """How logits become experts and weights. `Router` describes the fields."""

    num_experts: int
    top_k: int
    _: KW_ONLY
    score: str = "softmax"
    score_after_topk: bool = False
    renormalize: bool = True
    scale: float = 1.0
    num_groups: int = 1
    top_groups: int = 1
    group_score: str = "max"

    def __post_init__(self) -> None:
        _check_count("num_experts", self.num_experts, MAX_EXPERTS, "the router's limit")
        _check_count("top_k", self.top_k, self.num_experts, "num_experts")
        _check_count("num_groups", self.num_groups, self.num_experts, "num_experts")
        _check_count("top_groups", self.top_groups, self.num_groups, "num_groups")
        if self.score not in SCORES:
            raise ValueError(f"score is {self.score!r}; it must be one of {SCORES}")
        if self.group_score not in GROUP_SCORES:
            raise ValueError(f"group_score is {self.group_score!r}; it must be one of {GROUP_SCORES}")
        if not 0 < self.scale < math.inf:
            raise ValueError(f"scale is {self.scale}; it must be positive and finite")
        group_size, remainder = divmod(self.num_experts, self.num_groups)
        if remainder:
            raise ValueError(f"num_groups is {self.num_groups}; it must divide num_experts, {self.num_experts}")
        _check_count("top_k", self.top_k, self.top_groups * group_size, "the number of experts in top_groups groups")
        if self.group_score == "top2_sum" and group_size < 2:
            raise ValueError(f"group_score is 'top2_sum', which needs 2 experts in a group, but each has {group_size}")

    def selection(self, biased: bool) -> Selection:
        limited = self.top_groups < self.num_groups
        sum_top_two = limited and self.group_score == "top2_sum"
        sigmoid = self.score == "sigmoid"
        return Selection(
            self.top_k,
            sigmoid,
            # Scores rise with logits but saturate into ties, so they decide only where something is added to them.
            not self.score_after_topk and (biased or sum_top_two),
            self.renormalize or (self.score_after_topk and not sigmoid),
            float(self.scale),
            self.num_groups if limited else 0,
            self.top_groups,
            sum_top_two,
        )


VALUE_TYPES.add(RoutingRule)


def _check_count(name: str, value: int, limit: int, limit_name: str) -> None:
    if not isinstance(value, int):
        raise TypeError(f"{name} is {value!r}; it must be an int")
    if not 1 <= value <= limit:
        raise ValueError(f"{name} is {value}; it must be from 1 to {limit} ({limit_name})")


def _check_companion(name: str, tensor: torch.Tensor, size: int, logits: torch.Tensor) -> None:
    check_is_tensor(name, tensor)
    if not matches(tensor.shape, (size,)):
        raise ValueError(f"{name} has shape {list(tensor.shape)}; logits {list(logits.shape)} need [{size}]")
    if tensor.device != logits.device:
        raise ValueError(f"{name} is on {tensor.device} but the logits are on {logits.device}; move it there")


@public(tuple[torch.Tensor, torch.Tensor])
def route(
    logits: torch.Tensor,
    rule: RoutingRule,
    *,
    selection_bias: torch.Tensor | None = None,
    token_mask: torch.Tensor | None = None,
) -> Call:
    """Chooses each token's experts, best first. Ties go to the lower id, and NaN ranks above every number.

    Args:
        logits: [T, E], BF16, FP16 or FP32; on the CPU also FP64.
        rule: how to score and choose.
        selection_bias: [E], floating point. It affects the choice but not the weights, and gets no gradient.
        token_mask: [T], bool. Tokens marked False get id -1 and weight 0.

    Returns:
        int64 ids [T, k], and FP32 weights [T, k] (FP64 for FP64 logits) that are differentiable in the logits.
    """
    return checked_route_call(logits, rule, selection_bias, token_mask)


def checked_route_call(
    logits: torch.Tensor, rule: RoutingRule, selection_bias: torch.Tensor | None, token_mask: torch.Tensor | None
) -> Call:
    check_is_tensor("logits", logits)
    if logits.ndim != 2 or logits.shape[1] != rule.num_experts:
        raise ValueError(f"logits has shape {list(logits.shape)}; it must be [tokens, {rule.num_experts}]")
    check_device(logits.device)
    if logits.dtype not in LOGIT_TYPES and (logits.dtype != torch.float64 or logits.is_cuda):
        raise TypeError(f"logits is {logits.dtype}; it must be bfloat16, float16, float32 or, on the CPU, float64")
    if selection_bias is not None:
        _check_companion("selection_bias", selection_bias, rule.num_experts, logits)
        if not selection_bias.is_floating_point():
            raise TypeError(f"selection_bias is {selection_bias.dtype}; it must be floating point")
    if token_mask is not None:
        _check_companion("token_mask", token_mask, logits.shape[0], logits)
        check_dtype("token_mask", token_mask, (torch.bool,))
    return route_call(logits, rule, selection_bias=selection_bias, token_mask=token_mask)


def route_call(logits: torch.Tensor, rule: RoutingRule, **optional: torch.Tensor | None) -> Call:
    tensors = {"logits": logits} | {name: tensor for name, tensor in optional.items() if tensor is not None}
    options = dict(zip(Selection._fields, rule.selection("selection_bias" in tensors), strict=True))
    return Call(_ROUTE, tensors, options)


def _selection(options: dict[str, Any]) -> Selection:
    return Selection(*[options[name] for name in Selection._fields])


def _results(call: Call) -> dict[str, Layout]:
    """The weights come first, as in `torch.topk`, because an op's first result is the one that has a gradient."""
    shape = (call.tensors["logits"].shape[0], call.options["top_k"])
    return {"topk_weights": (shape, wide_dtype(call.tensors["logits"].dtype)), "topk_ids": (shape, torch.int64)}


def _save(call: Call, needed: Collection[str]) -> Call:
    return Call(call.op, {name: call.tensors[name] for name in ("logits", "topk_weights", "topk_ids")}, call.options)


def _backward(call: Call, grad_weights: torch.Tensor, wanted: Collection[str], run: Run) -> dict[str, torch.Tensor]:
    rule, (given_logits, weights, ids) = _selection(call.options), call.tensors.values()
    logits = given_logits.to(weights.dtype)
    slots = ids.clamp(min=0)
    # A weight is scale * score / total. With g = weight * grad, log(score) gets g, and log(total) gets -sum(g).
    grad = grad_weights * weights
    grad_total = grad.sum(-1, keepdim=True)
    if rule.normalize_chosen:
        grad = grad - grad_total * weights / rule.scale
    if rule.sigmoid:
        grad = grad * torch.sigmoid(-logits.gather(1, slots))
    grad_logits = torch.zeros_like(logits).scatter(1, slots, grad)
    if not rule.sigmoid and not rule.normalize_chosen:
        grad_logits = grad_logits - grad_total * logits.softmax(-1)
    # A masked token's logits may hold NaN, which its zero weights would not cancel.
    grad_logits = grad_logits.masked_fill(ids[:, :1] < 0, 0)
    return {"logits": grad_logits.to(given_logits.dtype)}


def _plan(builder: Builder, refs: Mapping[str, Ref], options: dict[str, Any]) -> None:
    router.emit(builder, refs, _selection(options))


_ROUTE = define(Op("route", _plan, _results, _save, _backward, returns=lambda results: (results[1], results[0])))
