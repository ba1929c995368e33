"""Suites that time a SwiGLU layer on the few tokens of a decode step."""

import dataclasses
import itertools
import multiprocessing
import os
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor

import torch

import moe_gemm
from benchmarks import fp8_suites, layer_suites, peers, precompile, workloads
from benchmarks.cases import Case, describe
from benchmarks.floor import layer_floor
from benchmarks.workloads import Model, Selection, Weight
from moe_gemm.ops.router import RoutingRule
from moe_gemm.runtime import kernel
from moe_gemm.runtime.device import get_device
from moe_gemm.workloads import Workload, router_kernels

_TOKENS = (1, 4, 16, 64)
_ROUTED_CALLS = 8
_COMPILED_TOKENS = (1, 4)
_COMPILED_PEER = "compiled batched_mm"

# Each worker holds a layer on the GPU. This many take the default cases in one wave, and about 45 GB.
_MOST_WORKERS = 18


def decode(selection: Selection) -> Iterator[Case]:
    """moe_experts on whole experts beside the same call with batch_invariant=True"""
    return _sweep(selection, [model for model in selection.models if model.name not in workloads.SHARDS])


def shards(selection: Selection) -> Iterator[Case]:
    """moe_experts on tensor-parallel shards beside the same call with batch_invariant=True"""
    return _sweep(selection, [model for model in selection.models if model.name in workloads.SHARDS])


def compiled(selection: Selection) -> Iterator[Case]:
    """moe_experts beside transformers' batched_mm under torch.compile with coordinate descent tuning"""
    selection = dataclasses.replace(selection, tokens=selection.tokens or _COMPILED_TOKENS, formats=[workloads.BF16])
    precompile.load_kernels(selection)
    if selection.device.type == "cuda":
        _tune_ahead(selection)
    for model in selection.models:
        w_in, w_out = workloads.random_experts(model, selection.device)
        for tokens in selection.tokens:
            yield _compiled_case(model, tokens, w_in, w_out)


def routed(selection: Selection) -> Iterator[Case]:
    """MoELayer, which at one token has no launch for top-k, beside its router and its experts called in turn"""
    selection = dataclasses.replace(selection, tokens=selection.tokens or (1,))
    _load_routed_kernels(selection)
    for model, format in itertools.product(selection.models, selection.formats):
        router = moe_gemm.Router(
            model.experts, model.hidden, model.top_k, device=selection.device, dtype=torch.bfloat16
        )
        experts = moe_gemm.MoEExperts.from_weights(*workloads.stored_experts(model, format, selection.device))
        layer = moe_gemm.MoELayer(router, experts).requires_grad_(False)
        for tokens in selection.tokens:
            yield _routed_case(f"{model.name} {format}", layer, tokens, selection.device)


def _load_routed_kernels(selection: Selection) -> None:
    """Compiles both contenders' kernels in parallel, and loads them."""
    if selection.device.type != "cuda":
        return
    gpu, dtypes = get_device(selection.device.index), [torch.bfloat16]
    kernels = precompile.kernels(selection, gpu)
    for model, format in itertools.product(selection.models, selection.formats):
        w_in, w_out = workloads.stored_experts(model, format, torch.device("meta"))
        workload = Workload({"w_in": w_in, "w_out": w_out}, torch.bfloat16, model.top_k)
        rule = RoutingRule(model.experts, model.top_k)
        kernels |= router_kernels(gpu, rule, dtypes) | workload.ranking_kernels(gpu, rule, dtypes, biased=False)
    kernel.load(kernels, gpu)


def _routed_case(name: str, layer: moe_gemm.MoELayer, tokens: int, device: torch.device) -> Case:
    xs = [workloads.random_rows(tokens, layer.router.hidden_size, device) for _ in range(_ROUTED_CALLS)]
    return Case(
        name,
        tokens,
        count=len(xs),
        ours=lambda i: layer(xs[i]),
        peers={"router, experts": lambda i: layer.experts(xs[i], *layer.router(xs[i])[:2])},
        tolerance=0,
    )


def _tune_ahead(selection: Selection) -> None:
    """Fills Inductor's caches from many processes, since it compiles a kernel's candidates one after another.

    What fails here is tried again, and counted, in its case.
    """
    own, *others = itertools.product(selection.models, selection.tokens, [selection.device])
    workers = min(_MOST_WORKERS, 2 * len(os.sched_getaffinity(0)))
    # A forked process cannot use CUDA. Spawned ones start only as jobs are submitted.
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        futures = [pool.submit(_tune, *job) for job in others]
        _tune(*own)  # This process must import the compiler too, and does so while the workers do.
        for future in futures:
            if (error := future.exception()) is not None:
                print(f"A process that tunes {_COMPILED_PEER} was lost: {error!r}", file=sys.stderr)


def _tune(model: Model, tokens: int, device: torch.device) -> None:
    try:
        _compiled_case(model, tokens, *workloads.random_experts(model, device)).peers[_COMPILED_PEER](0)
    except Exception as error:
        print(f"{model.name} {tokens}: {_COMPILED_PEER} could not be tuned ahead: {describe(error)}", file=sys.stderr)


def _sweep(selection: Selection, models: Sequence[Model]) -> Iterator[Case]:
    selection = dataclasses.replace(selection, models=models, tokens=selection.tokens or _TOKENS)
    precompile.load_kernels(selection, [{}, {"batch_invariant": True}])
    for model, format in itertools.product(models, selection.formats):
        w_in, w_out = workloads.stored_experts(model, format, selection.device)
        for tokens in selection.tokens:
            yield _case(model, tokens, w_in, w_out, selection.device)


def _case(model: Model, tokens: int, w_in: Weight, w_out: Weight, device: torch.device) -> Case:
    x, routings, topk_weights = workloads.layer_inputs(model, tokens, device)
    floor = layer_floor(routings, (w_in, w_out))

    def invariant(i: int) -> torch.Tensor:
        return moe_gemm.moe_experts(x, routings[i], topk_weights, w_in, w_out, batch_invariant=True)

    return Case(
        f"{model.name} {floor.format}",
        tokens,
        count=len(routings),
        ours=lambda i: moe_gemm.moe_experts(x, routings[i], topk_weights, w_in, w_out),
        peers={"batch_invariant": invariant},
        # With FP8 weights and few tokens, only the peer rounds its input and its activations to FP8.
        tolerance=fp8_suites.LAYER_TOLERANCE if floor.format == workloads.FP8_BLOCK else layer_suites.TOLERANCE,
        floor=floor,
    )


def _compiled_case(model: Model, tokens: int, w_in: torch.Tensor, w_out: torch.Tensor) -> Case:
    x, routings, topk_weights = workloads.layer_inputs(model, tokens, w_in.device)
    return Case(
        model.name,
        tokens,
        count=len(routings),
        ours=lambda i: moe_gemm.moe_experts(x, routings[i], topk_weights, w_in, w_out),
        peers={_COMPILED_PEER: lambda i: peers.compiled_batched_mm(x, routings[i], topk_weights, w_in, w_out)},
        tolerance=layer_suites.TOLERANCE,
    )
