"""Suites that time a whole SwiGLU expert layer beside transformers' back ends."""

import functools
from collections.abc import Callable, Iterator, Sequence

import torch

import moe_gemm
from benchmarks import peers, workloads
from benchmarks.cases import Case
from benchmarks.harness import Call
from benchmarks.workloads import Model, Selection

# transformers rounds to BF16 after every step. Leaving out one of a token's experts is far beyond this.
_TOLERANCE = 5e-2

# batched_mm copies an expert's weights for every slot. Past one token of a large model it is never the better peer,
# and soon it does not fit.
_MAX_GATHERED_BYTES = 768 * 2**20

_Experts = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
"""Takes `moe_experts`' five positional arguments."""


def layer(selection: Selection) -> Iterator[Case]:
    """moe_experts beside transformers' grouped_mm and batched_mm"""
    return _sweep(selection, workloads.TOKENS, _forward_case)


def _sweep(
    selection: Selection,
    default_tokens: Sequence[int],
    make_case: Callable[[Model, int, torch.Tensor, torch.Tensor], Case],
) -> Iterator[Case]:
    for model in selection.models:
        w_in, w_out = workloads.random_experts(model, selection.device)
        for tokens in selection.tokens or default_tokens:
            yield make_case(model, tokens, w_in, w_out)


def _forward_case(model: Model, tokens: int, w_in: torch.Tensor, w_out: torch.Tensor) -> Case:
    x = workloads.random_rows(tokens, model.hidden, w_in.device)
    routings = workloads.routed_ids(model, tokens, x.device)
    topk_weights = workloads.random_topk_weights(model, tokens, x.device)

    def forward(experts: _Experts) -> Call:
        return lambda i: experts(x, routings[i], topk_weights, w_in, w_out)

    rivals = {"grouped_mm": forward(_transformers("grouped_mm"))}
    if tokens * model.top_k * (w_in[0].nbytes + w_out[0].nbytes) <= _MAX_GATHERED_BYTES:
        rivals["batched_mm"] = forward(_transformers("batched_mm"))
    return Case(model.name, tokens, len(routings), forward(moe_gemm.moe_experts), rivals, _TOLERANCE)


def _transformers(implementation: str) -> _Experts:
    return functools.partial(peers.transformers_experts, implementation)
