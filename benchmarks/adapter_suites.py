"""The suite that times the drop-in calls beside the native ones that they wrap."""

import functools
from collections.abc import Iterator

import torch

import moe_gemm
from benchmarks import peers, workloads
from benchmarks.cases import Case
from benchmarks.workloads import Model, Selection
from moe_gemm.integrations import fbgemm

# An extra launch would show most in the shortest calls, and an extra copy in those with many rows.
_TOKENS = (1, 1024)


def adapters(selection: Selection) -> Iterator[Case]:
    """grouped_mm and the FBGEMM adapters beside the native calls"""
    # An adapter's cost does not grow with the weights, so the smallest are the hardest test.
    model = min(selection.models, key=lambda model: model.experts * model.hidden * model.intermediate)
    w = workloads.random_weights(model.experts, *model.projections["down"], selection.device)
    for tokens in selection.tokens or _TOKENS:
        yield from _cases(model, tokens, w)


def _cases(model: Model, tokens: int, w: torch.Tensor) -> Iterator[Case]:
    dy, x = (workloads.random_rows(tokens * model.top_k, width, w.device) for width in w.shape[1:])
    sizes = workloads.routed_sizes(model, tokens, w.device)
    ends = [peers.group_ends(m_sizes) for m_sizes in sizes]
    groups = [moe_gemm.Groups.from_offsets(offs) for offs in ends]
    # Both sides run the same kernel, so they must give the same bits.
    case = functools.partial(Case, tokens=tokens, count=len(sizes), tolerance=0)
    yield case(
        "grouped_mm 2x3",
        ours=lambda i: moe_gemm.grouped_mm(x, w.mT, offs=ends[i]),
        peers={"native": lambda i: moe_gemm.grouped_gemm(x, w, groups[i])},
    )
    yield case(
        "grouped_mm 2x2",
        ours=lambda i: moe_gemm.grouped_mm(dy.T, x, offs=ends[i]),
        peers={"native": lambda i: moe_gemm.grouped_gemm_wgrad(dy, x, groups[i])},
    )
    yield case(
        "fbgemm stacked",
        ours=lambda i: fbgemm.bf16bf16bf16_grouped_stacked(x, w, sizes[i]),
        peers={"native": lambda i: moe_gemm.grouped_gemm(x, w, sizes[i])},
    )
    yield case(
        "fbgemm grad",
        ours=lambda i: fbgemm.bf16bf16bf16_grouped_grad(dy, w.mT, sizes[i]),
        peers={"native": lambda i: moe_gemm.grouped_gemm_dgrad(dy, w, sizes[i])},
    )
    yield case(
        "fbgemm wgrad",
        ours=lambda i: fbgemm.bf16bf16bf16_grouped_wgrad(dy, x, sizes[i]),
        peers={"native": lambda i: moe_gemm.grouped_gemm_wgrad(dy, x, sizes[i])},
    )
