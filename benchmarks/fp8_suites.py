"""Suites that time the FP8 GEMM and the FP8 layer."""

from collections.abc import Iterator, Sequence

import torch

import moe_gemm
from benchmarks import libraries, peers, workloads
from benchmarks.cases import Case
from benchmarks.workloads import Model, Selection
from moe_gemm.backends.fp8 import ROW_BLOCK, WEIGHT_BLOCK, dequantize

# Both sides keep their sums in the tensor cores' narrow accumulators, whose error depends on the order.
_FAST_ACCUM_TOLERANCE = 3e-2
# The peer multiplies the same values, dequantised and rounded to BF16.
_DEQUANTIZED_TOLERANCE = 1e-2
# The weights are the same, but only our side rounds its input and its activations to e4m3. That moves a row by 5%,
# and the worst rows of a narrow layer by 9%.
_LAYER_TOLERANCE = 0.15

_Quantized = tuple[torch.Tensor, torch.Tensor]
"""Values and their scales."""


def row(selection: Selection) -> Iterator[Case]:
    """grouped_gemm_fp8 with row-wise scales beside torch's _scaled_grouped_mm, both with fast accumulation"""
    for model in selection.models:
        for projection, (n, k) in model.projections.items():
            w = moe_gemm.quantize_fp8(workloads.random_weights(model.experts, n, k, selection.device))
            for tokens in selection.tokens or workloads.TOKENS:
                yield _row_case(model, projection, tokens, w, selection.libraries)


def block(selection: Selection) -> Iterator[Case]:
    """grouped_gemm_fp8 with block scales beside torch's BF16 grouped_mm"""
    for model in selection.models:
        if not model.has_whole_blocks:
            continue
        for projection, (n, k) in model.projections.items():
            w, w_bf16 = _in_blocks(workloads.random_weights(model.experts, n, k, selection.device), WEIGHT_BLOCK)
            for tokens in selection.tokens or workloads.TOKENS:
                yield _block_case(model, projection, tokens, w, w_bf16, selection.libraries)


def layer(selection: Selection) -> Iterator[Case]:
    """moe_experts with block-scaled FP8 weights and BF16 input beside moe_experts in BF16"""
    for model in selection.models:
        (w_in, w_in_bf16), (w_out, w_out_bf16) = (
            _in_blocks(w, WEIGHT_BLOCK) for w in workloads.random_experts(model, selection.device)
        )
        for tokens in selection.tokens or workloads.TOKENS:
            yield _layer_case(model, tokens, w_in, w_out, (w_in_bf16, w_out_bf16))


def _in_blocks(tensor: torch.Tensor, shape: tuple[int, int]) -> tuple[_Quantized, torch.Tensor]:
    """`tensor` in FP8, and what that stands for in BF16."""
    values, scale = moe_gemm.quantize_fp8(tensor, block=shape)
    return (values, scale), dequantize(values, scale, shape, torch.bfloat16)


def _row_case(model: Model, projection: str, tokens: int, weights: _Quantized, rivals: Sequence[str]) -> Case:
    w, w_scale = weights
    x, x_scale = moe_gemm.quantize_fp8(workloads.random_rows(tokens * model.top_k, w.shape[2], w.device))
    sizes = workloads.routed_sizes(model, tokens, w.device)
    ends = [peers.group_ends(m_sizes) for m_sizes in sizes]
    return Case(
        f"{model.name} {projection}",
        tokens,
        count=len(sizes),
        ours=lambda i: moe_gemm.grouped_gemm_fp8(x, w, x_scale, w_scale, sizes[i], fast_accum=True),
        peers={"torch": lambda i: peers.torch_gemm_fp8(x, w, x_scale, w_scale, ends[i])},
        tolerance=_FAST_ACCUM_TOLERANCE,
        rivals=libraries.rivals(rivals, "fp8-row", tokens, (x, w, x_scale, w_scale), sizes),
    )


def _block_case(
    model: Model, projection: str, tokens: int, weights: _Quantized, w_bf16: torch.Tensor, rivals: Sequence[str]
) -> Case:
    w, w_scale = weights
    (x, x_scale), x_bf16 = _in_blocks(workloads.random_rows(tokens * model.top_k, w.shape[2], w.device), ROW_BLOCK)
    sizes = workloads.routed_sizes(model, tokens, w.device)
    ends = [peers.group_ends(m_sizes) for m_sizes in sizes]
    return Case(
        f"{model.name} {projection}",
        tokens,
        count=len(sizes),
        ours=lambda i: moe_gemm.grouped_gemm_fp8(x, w, x_scale, w_scale, sizes[i]),
        peers={"torch BF16": lambda i: peers.torch_gemm(x_bf16, w_bf16, ends[i])},
        tolerance=_DEQUANTIZED_TOLERANCE,
        rivals=libraries.rivals(rivals, "fp8-block", tokens, (x, w, x_scale, w_scale), sizes),
    )


def _layer_case(
    model: Model, tokens: int, w_in: _Quantized, w_out: _Quantized, bf16: tuple[torch.Tensor, torch.Tensor]
) -> Case:
    x = workloads.random_rows(tokens, model.hidden, w_in[0].device)
    routings = workloads.routed_ids(model, tokens, x.device)
    topk_weights = workloads.random_topk_weights(model, tokens, x.device)
    return Case(
        model.name,
        tokens,
        count=len(routings),
        ours=lambda i: moe_gemm.moe_experts(
            x, routings[i], topk_weights, w_in[0], w_out[0], w_in_scale=w_in[1], w_out_scale=w_out[1]
        ),
        peers={"moe_gemm BF16": lambda i: moe_gemm.moe_experts(x, routings[i], topk_weights, *bf16)},
        tolerance=_LAYER_TOLERANCE,
    )
