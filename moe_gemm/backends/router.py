"""Top-k routing from logits: one kernel on any GPU, and the same rules in plain torch on the CPU."""

import ctypes
import functools
from collections.abc import Mapping
from typing import NamedTuple

import torch

from moe_gemm.backends.structs import address
from moe_gemm.runtime.builder import Builder, Ref
from moe_gemm.runtime.kernel import Kernel

Tensor = torch.Tensor

LOGIT_TYPES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}
MAX_EXPERTS = 4096
# The shared memory that a block gets on every GPU. One warp's keys for MAX_EXPERTS always fit.
_SHARED_WORDS = 48 * 1024 // 4
_MAX_WARPS = 4


class Selection(NamedTuple):
    """A routing rule, reduced to what the arithmetic needs."""

    top_k: int
    sigmoid: bool  # otherwise softmax
    rank_by_score: bool  # otherwise by logit; the selection bias is added to either
    normalize_chosen: bool  # the chosen experts' weights sum to `scale`
    scale: float
    groups: int  # 0 if there is no group limit
    top_groups: int
    sum_top_two: bool  # a group ranks by its two best experts, not its best alone


class RouterParams(ctypes.Structure):
    """Mirrors `RouterParams` in router_scores.cuh."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("logits", "selection_bias", "token_mask", "ids", "topk_weights")),
        *((name, ctypes.c_int64) for name in ("tokens", "logits_stride")),
        *((name, ctypes.c_int) for name in ("experts", "top_k", "groups", "top_groups", "warp_words")),
        ("scale", ctypes.c_float),
        *((name, ctypes.c_bool) for name in ("sigmoid", "rank_by_score", "sum_top_two", "normalize_chosen")),
    )


@functools.cache
def router_kernel(dtype: torch.dtype, warp_words: int) -> Kernel:
    """Only `dtype` changes the compiled code."""
    warps = min(_MAX_WARPS, _SHARED_WORDS // warp_words)
    return Kernel("router.cu", "route_tokens", (("LOGIT", LOGIT_TYPES[dtype]),), 32 * warps, 4 * warp_words * warps)


def kernel_params(builder: Builder, refs: Mapping[str, Ref], rule: Selection) -> RouterParams:
    """Also adds the copies that bring the inputs into the forms that the kernels read."""
    logits, selection_bias, (tokens, experts) = refs["logits"], refs.get("selection_bias"), refs["logits"].shape
    logits = logits if logits.strides[1] == 1 else builder.copy(logits)
    if selection_bias is not None and selection_bias.dtype != torch.float32:
        selection_bias = builder.copy(selection_bias, torch.float32)
    vectors = [address(ref and builder.contiguous(ref)) for ref in (selection_bias, refs.get("token_mask"))]
    results = refs["topk_ids"].address, refs["topk_weights"].address
    params = RouterParams(logits.address, *vectors, *results, **rule._asdict())
    params.tokens, params.logits_stride, params.experts = tokens, logits.strides[0], experts
    params.warp_words = experts + rule.groups + rule.top_k
    return params


def emit(builder: Builder, refs: Mapping[str, Ref], rule: Selection) -> None:
    """Fills `refs["topk_ids"]` and `refs["topk_weights"]` from the logits."""
    if builder.gpu is None:
        inputs = (refs.get(name) for name in ("logits", "selection_bias", "token_mask"))
        builder.call(_route_with_torch, *inputs, rule, refs["topk_ids"], refs["topk_weights"])
    elif tokens := refs["logits"].shape[0]:
        params = kernel_params(builder, refs, rule)
        kernel = router_kernel(refs["logits"].dtype, params.warp_words)
        builder.launch(kernel, -(-tokens // (kernel.threads // 32)), params)


def _descending(values: torch.Tensor) -> torch.Tensor:
    # torch.topk leaves the order of equal values open.
    return values.argsort(dim=-1, descending=True, stable=True)


def _candidates(keys: torch.Tensor, rule: Selection) -> torch.Tensor:
    """The ids of the experts in each token's best groups, ascending."""
    size = keys.shape[1] // rule.groups
    group_keys = keys.unflatten(1, (rule.groups, size)).topk(2 if rule.sum_top_two else 1).values.sum(-1)
    best = _descending(group_keys)[:, : rule.top_groups].sort().values
    return (best[:, :, None] * size + torch.arange(size, device=keys.device)).flatten(1)


def _route_with_torch(
    logits: Tensor, selection_bias: Tensor | None, token_mask: Tensor | None, rule: Selection, *results: Tensor
) -> None:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    scores = logits.sigmoid() if rule.sigmoid else logits.softmax(-1)
    keys = scores if rule.rank_by_score else logits
    if selection_bias is not None:
        keys = keys + selection_bias.to(keys.dtype)
    if rule.groups:
        candidates = _candidates(keys, rule)
        ids = candidates.gather(1, _descending(keys.gather(1, candidates))[:, : rule.top_k])
    else:
        ids = _descending(keys)[:, : rule.top_k]

    weights = scores.gather(1, ids)
    if rule.normalize_chosen and rule.sigmoid:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    elif rule.normalize_chosen:
        weights = logits.gather(1, ids).softmax(-1)
    weights = weights * rule.scale
    if token_mask is not None:
        ids, weights = ids.where(token_mask[:, None], -1), weights.where(token_mask[:, None], 0)
    results[0].copy_(ids)
    results[1].copy_(weights)
