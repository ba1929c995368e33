"""Compiles the kernels that a model needs at any token count into the cache. It needs no GPU."""

import argparse
import multiprocessing
import os
import re
import time
from collections.abc import Collection
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

import torch

from moe_gemm import activation
from moe_gemm.cli import pretrained, workloads
from moe_gemm.cli.dry_run import dry_run
from moe_gemm.nn import MoEExperts
from moe_gemm.runtime import cache
from moe_gemm.runtime.compiler import Macros

Variant = tuple[str, Macros, str]  # source, macros and architecture: what one cache entry is made from
_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
_H100 = ((9, 0), 132)
_MOST_DEFAULT_JOBS = 8  # each process imports torch
_SIZES = ("experts", "hidden_size", "intermediate_size")
_SWITCHES = {
    "bias": "the experts have biases",
    "interleaved": "gate and up rows alternate",
    "pair": "gate and up weights are separate tensors",
    "transposed": "the weights are stored as [E, in, out]",
    "fast_accum": "row-wise FP8 without promotion",
    "main_grad": "weight gradients are added to FP32 buffers",
    "grouped": "for grouped_experts, whose rows arrive sorted",
}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _capability(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"sm_?(\d\d?)(\d)a?", text)
    if match is None or int(match[1]) < 8:
        raise argparse.ArgumentTypeError(f"{text!r} is not an architecture from sm_80 on, such as sm_90 or sm_120")
    return int(match[1]), int(match[2])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", nargs="?", type=Path, help="a transformers config.json, or its folder")
    parser.add_argument("--top-k", type=_count, help="experts per token (default: the configuration's)")
    parser.add_argument("--dtype", choices=_DTYPES, help="default: the configuration's if 16-bit, or else bfloat16")
    parser.add_argument("--quantization", choices=("fp8_row", "fp8_block"), help="for experts quantised after loading")
    parser.add_argument("--training", action="store_true", help="also compile the backward pass")
    parser.add_argument("--max-tokens", type=_count, help="leave out kernels that only larger calls need")
    parser.add_argument("--arch", type=_capability, help="such as sm_90 (default: this machine's GPU, or else sm_90)")
    parser.add_argument("--sms", type=_count, help="the GPU's SM count (default: this machine's GPU's, or else 132)")
    parser.add_argument("--jobs", type=_count, help=f"processes (default: one per core, up to {_MOST_DEFAULT_JOBS})")
    parser.add_argument("--check", action="store_true", help="compile nothing, and fail if a kernel is missing")
    layer = parser.add_argument_group("a layer given by its sizes, in place of a config")
    for name in _SIZES:
        layer.add_argument(_flag(name), type=_count)
    layer.add_argument("--activation", choices=activation.NAMES, help="default: swiglu")
    for name, meaning in _SWITCHES.items():
        layer.add_argument(_flag(name), action="store_true", help=meaning)


def _workloads(options: argparse.Namespace) -> list[workloads.Workload]:
    dtype = _DTYPES.get(options.dtype)
    if options.config is not None:
        if given := [name for name in (*_SIZES, "activation", *_SWITCHES) if getattr(options, name)]:
            raise ValueError(
                f"{_flag(given[0])} describes a layer, and so does {options.config}; give one or the other"
            )
        return pretrained.workloads(options.config, dtype, options.quantization, options.top_k)
    needed = _SIZES if options.grouped else (*_SIZES, "top_k")
    if missing := [_flag(name) for name in needed if getattr(options, name) is None]:
        raise ValueError(f"give the path of a config.json, or the layer's sizes; missing are {', '.join(missing)}")
    if options.main_grad and options.quantization:
        raise ValueError("FP8 experts are for inference and have no gradients; leave out --main-grad")
    dtype = dtype or torch.bfloat16
    experts = MoEExperts(
        options.experts,
        options.hidden_size,
        options.intermediate_size,
        activation=options.activation or "swiglu",
        bias=options.bias,
        quantization=options.quantization,
        fast_accum=options.fast_accum,
        interleaved=options.interleaved,
        device="meta",
        dtype=dtype,
    )
    layer = workloads.layer_of(experts, options.transposed, options.pair, options.main_grad)
    if options.grouped:
        return [workloads.grouped(layer, dtype)]
    return [workloads.routed(layer, options.top_k, dtype)]


def _target(options: argparse.Namespace) -> tuple[tuple[int, int], int]:
    capability, sm_count = _H100
    if torch.cuda.is_available() and not (options.arch and options.sms):
        gpu = torch.cuda.get_device_properties()
        if options.arch in (None, (gpu.major, gpu.minor)):
            capability, sm_count = (gpu.major, gpu.minor), gpu.multi_processor_count
    return options.arch or capability, options.sms or sm_count


def needed_variants(options: argparse.Namespace) -> set[Variant]:
    layers = _workloads(options)
    if options.training and any(layer.is_fp8 for layer in layers):
        raise ValueError("FP8 experts are for inference and have no backward pass; leave out --training")
    with dry_run(*_target(options)) as device:
        print(f"Finding the kernels for {device.arch} with {device.sm_count} SMs", flush=True)
        for layer in layers:
            layer.sweep(options.max_tokens, options.training)
    return {(kernel.source, kernel.macros, device.arch) for kernel in device.launched}


def _compile(variants: Collection[Variant], jobs: int) -> None:
    cache.check_writable()
    start = time.monotonic()
    # Not forked: this process may have threads, and a CUDA context.
    pool = ProcessPoolExecutor(min(jobs, len(variants)), multiprocessing.get_context("spawn"))
    try:
        sources = {pool.submit(cache.store, *variant): variant[0] for variant in variants}
        for done, future in enumerate(as_completed(sources), 1):
            future.result()
            print(f"[{done}/{len(variants)}] {sources[future]} after {time.monotonic() - start:.0f} s", flush=True)
    finally:
        pool.shutdown(cancel_futures=True)


def run(options: argparse.Namespace) -> None:
    needed = needed_variants(options)
    missing = sorted((variant for variant in needed if not cache.holds(*variant)), key=repr)
    if missing and options.check:
        raise ValueError(f"{cache.location()} lacks {len(missing)} of {len(needed)} kernels; run again without --check")
    if missing:
        print(f"Compiling {len(missing)} of {len(needed)} kernels", flush=True)
        _compile(missing, options.jobs or min(len(os.sched_getaffinity(0)), _MOST_DEFAULT_JOBS))
    print(f"All {len(needed)} kernels are in {cache.location()}")
