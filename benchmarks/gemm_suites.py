"""Suites that time one grouped GEMM beside torch's `grouped_mm`."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import torch

import moe_gemm
from benchmarks import libraries, peers, workloads
from benchmarks.cases import Case
from benchmarks.workloads import Selection

# Both sides sum in FP32 and round to BF16 once, so they differ by a unit in the last place at most.
_TOLERANCE = 1e-2

_Gemm = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
_Operands = Callable[[torch.Tensor, int], tuple[torch.Tensor, torch.Tensor]]
"""Makes a GEMM's two operands from a projection's weights and a number of rows."""


def gemm(selection: Selection) -> Iterator[Case]:
    """grouped_gemm beside torch's grouped_mm"""
    return _sweep("gemm", selection, workloads.TOKENS, _forward_operands, moe_gemm.grouped_gemm, peers.torch_gemm)


def portable(selection: Selection) -> Iterator[Case]:
    """grouped_gemm on the portable back end beside torch's grouped_mm"""
    return _sweep("portable", selection, workloads.TRAINING_TOKENS, _forward_operands, _portable_gemm, peers.torch_gemm)


def granite(selection: Selection) -> Iterator[Case]:
    """grouped_gemm on Granite's recorded routings beside torch's grouped_mm"""
    model, device = workloads.GRANITE, selection.device
    sizes = workloads.granite_sizes(device)
    rows = int(sizes[0].sum())
    for projection, (n, k) in model.projections.items():
        x = workloads.random_rows(rows, k, device)
        # Each layer has weights of its own, as in the model: one layer's could stay in L2.
        operands = [(x, workloads.random_weights(model.experts, n, k, device)) for _ in sizes]
        name = f"{model.name} {projection}"
        yield _case(name, rows // model.top_k, operands, sizes, moe_gemm.grouped_gemm, peers.torch_gemm)


def dgrad(selection: Selection) -> Iterator[Case]:
    """grouped_gemm_dgrad beside torch's grouped_mm"""
    return _sweep(
        "dgrad", selection, workloads.TRAINING_TOKENS, _dgrad_operands, moe_gemm.grouped_gemm_dgrad, peers.torch_dgrad
    )


def wgrad(selection: Selection) -> Iterator[Case]:
    """grouped_gemm_wgrad beside torch's grouped_mm"""
    return _sweep(
        "wgrad", selection, workloads.TRAINING_TOKENS, _wgrad_operands, moe_gemm.grouped_gemm_wgrad, peers.torch_wgrad
    )


def _sweep(
    suite: str, selection: Selection, default_tokens: Sequence[int], make_operands: _Operands, ours: _Gemm, peer: _Gemm
) -> Iterator[Case]:
    for model in selection.models:
        for projection, (n, k) in model.projections.items():
            w = workloads.random_weights(model.experts, n, k, selection.device)
            for tokens in selection.tokens or default_tokens:
                sizes = workloads.routed_sizes(model, tokens, selection.device)
                operands = [make_operands(w, tokens * model.top_k)] * len(sizes)
                yield dataclasses.replace(
                    _case(f"{model.name} {projection}", tokens, operands, sizes, ours, peer),
                    rivals=libraries.rivals(selection.libraries, suite, tokens, operands[0], sizes),
                )


def _case(
    name: str,
    tokens: int,
    operands: Sequence[tuple[torch.Tensor, torch.Tensor]],
    sizes: Sequence[torch.Tensor],
    ours: _Gemm,
    peer: _Gemm,
) -> Case:
    # Each side is handed the groups in the form that it takes, so torch does not pay for the cumulative sum.
    ends = [peers.group_ends(m_sizes) for m_sizes in sizes]
    return Case(
        name,
        tokens,
        count=len(sizes),
        ours=lambda i: ours(*operands[i], sizes[i]),
        peers={"torch": lambda i: peer(*operands[i], ends[i])},
        tolerance=_TOLERANCE,
    )


def _portable_gemm(x: torch.Tensor, w: torch.Tensor, m_sizes: torch.Tensor) -> torch.Tensor:
    with moe_gemm.use_backend("portable"):
        return moe_gemm.grouped_gemm(x, w, m_sizes)


def _forward_operands(w: torch.Tensor, rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    return workloads.random_rows(rows, w.shape[2], w.device), w


def _dgrad_operands(w: torch.Tensor, rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    return workloads.random_rows(rows, w.shape[1], w.device), w


def _wgrad_operands(w: torch.Tensor, rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    return workloads.random_rows(rows, w.shape[1], w.device), workloads.random_rows(rows, w.shape[2], w.device)
