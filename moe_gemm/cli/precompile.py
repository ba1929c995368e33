"""Compiles the kernels that a model needs at any token count into the cache. It needs no GPU."""

import argparse
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from moe_gemm import activation, workloads
from moe_gemm.backends.router import MAX_EXPERTS
from moe_gemm.cli import pretrained
from moe_gemm.cli.layer_sizes import MOST_EXPERTS, MOST_TOP_K, MOST_WIDTH, LayerSizes
from moe_gemm.cli.storage import Storage
from moe_gemm.formats.int4 import GROUP_SIZES, INT4, WHOLE_ROW
from moe_gemm.formats.table import WEIGHT_FORMATS
from moe_gemm.groups import MAX_EXTENT
from moe_gemm.nn import MoEExperts
from moe_gemm.ops.router import RoutingRule
from moe_gemm.runtime import cache
from moe_gemm.runtime.device import described, supported_capability

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
_H100 = ((9, 0), 132)
_MOST_SMS = _MOST_JOBS = 1024
_SIZES = {"experts": MOST_EXPERTS, "hidden_size": MOST_WIDTH, "intermediate_size": MOST_WIDTH}
_SWITCHES = {
    "bias": "the experts have biases",
    "interleaved": "gate and up rows alternate",
    "pair": "gate and up weights are separate tensors",
    "transposed": "the weights are stored as [E, in, out]",
    "zero_points": "the INT4 weights have zero points",
    "fast_accum": "row-wise FP8 without promotion",
    "main_grad": "weight gradients are added to FP32 buffers",
    "grouped": "for grouped_experts, whose rows arrive sorted",
}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _up_to(most: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if not text.isdecimal() or not 1 <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {most}")
        return int(text)

    return count


def _capability(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"sm_?(\d\d?)(\d)a?", text)
    if match is None or int(match[1]) < 8:
        raise argparse.ArgumentTypeError(f"{text!r} is not an architecture from sm_80 on, such as sm_90 or sm_120")
    return int(match[1]), int(match[2])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", nargs="?", type=Path, help="a transformers config.json, or its folder")
    parser.add_argument("--top-k", type=_up_to(MOST_TOP_K), help="experts per token (default: the configuration's)")
    parser.add_argument("--dtype", choices=_DTYPES, help="default: the configuration's if 16-bit, or else bfloat16")
    parser.add_argument("--quantization", choices=WEIGHT_FORMATS, help="for experts quantised after loading")
    sizes = (*GROUP_SIZES, WHOLE_ROW)
    parser.add_argument("--group-size", type=int, choices=sizes, help="of int4 (default: 128); -1 is a whole row")
    parser.add_argument(
        "--scale-dtype", choices=_DTYPES, help="of int4 (default: a checkpoint's usual one, or --dtype)"
    )
    parser.add_argument("--dequantize", action="store_true", help="a quantised checkpoint is expanded as it loads")
    parser.add_argument("--tp", type=_up_to(MOST_WIDTH), default=1, help="ranks that split the intermediate size")
    parser.add_argument("--ep", type=_up_to(MOST_EXPERTS), default=1, help="ranks that split the experts")
    parser.add_argument("--training", action="store_true", help="also compile the backward pass")
    parser.add_argument("--batch-invariant", action="store_true", help="for calls with batch_invariant=True")
    parser.add_argument("--max-tokens", type=_up_to(MAX_EXTENT), help="leave out kernels that only larger calls need")
    parser.add_argument("--arch", type=_capability, help="such as sm_90 (default: this machine's GPU, or else sm_90)")
    parser.add_argument("--sms", type=_up_to(_MOST_SMS), help="the GPU's SM count (default: this GPU's, or else 132)")
    parser.add_argument("--jobs", type=_up_to(_MOST_JOBS), help="kernels to compile at once (default: one per core)")
    parser.add_argument("--check", action="store_true", help="compile nothing, and fail if a kernel is missing")
    layer = parser.add_argument_group("a layer given by its sizes, in place of a config")
    for name, most in _SIZES.items():
        layer.add_argument(_flag(name), type=_up_to(most))
    layer.add_argument("--activation", choices=activation.NAMES, help="default: swiglu")
    for name, meaning in _SWITCHES.items():
        layer.add_argument(_flag(name), action="store_true", help=meaning)


def _workloads(options: argparse.Namespace) -> list[workloads.Workload]:
    dtype = _DTYPES.get(options.dtype)
    given = [name for name in (*_SIZES, "activation", *_SWITCHES) if getattr(options, name)]
    if options.config is not None and given:
        raise ValueError(f"{_flag(given[0])} describes a layer, and so does {options.config}; give one or the other")
    scale_dtype = _DTYPES.get(options.scale_dtype)
    for name in ("group_size", "zero_points", *([] if options.config else ["scale_dtype"])):
        if getattr(options, name) and options.quantization != INT4.name:
            raise ValueError(f"{_flag(name)} describes INT4 weights; pass --quantization int4, or leave it out")
    if options.config is not None:
        names = ("quantization", "group_size", "top_k", "tp", "ep", "dequantize", "training", "batch_invariant")
        return pretrained.workloads(
            options.config, dtype, scale_dtype, **{name: getattr(options, name) for name in names}
        )
    needed = tuple(_SIZES) if options.grouped else (*_SIZES, "top_k")
    if missing := [_flag(name) for name in needed if getattr(options, name) is None]:
        raise ValueError(f"give the path of a config.json, or the layer's sizes; missing are {', '.join(missing)}")
    if options.main_grad and options.quantization:
        raise ValueError("quantised weights have no gradients; leave out --main-grad")
    dtype = dtype or torch.bfloat16
    whole = (options.experts, options.hidden_size, options.intermediate_size)
    storage = options.quantization and Storage(
        options.quantization, options.group_size, scale_dtype or dtype, options.zero_points
    )
    sizes = LayerSizes(*whole, storage, options.tp, options.ep)
    traits = {name: getattr(options, name) for name in _SWITCHES if name != "zero_points"}
    print(sizes.describe(options.top_k, dtype, options.activation or "swiglu", **traits))
    settings = {name: getattr(options, name) for name in ("bias", "fast_accum", "interleaved", "batch_invariant")}
    shape = (sizes.local_experts, sizes.hidden_size, sizes.local_intermediate_size)
    experts = MoEExperts(*shape, activation=options.activation or "swiglu", device="meta", dtype=dtype, **settings)
    arguments = _laid_out(experts.arguments(), storage, options)
    # Under expert parallelism a rank runs its own tokens, or else all the ranks' tokens with few live slots.
    shares = {1} if options.grouped else {1, sizes.ep}
    return [workloads.Workload(arguments, dtype, None if options.grouped else options.top_k, share) for share in shares]


def _laid_out(arguments: dict[str, Any], storage: Storage | None, options: argparse.Namespace) -> dict[str, Any]:
    """The same layer, with its weights stored as the options say."""
    for name in ("w_in", "w_out"):
        w, paired = arguments[name], options.pair and name == "w_in"
        halves = w.chunk(1 + paired, 1)
        parts: list[Any] = [t.mT.contiguous().mT if options.transposed else t.contiguous() for t in halves]
        if storage is not None:  # Quantised weights are contiguous along K, whatever they were made from.
            parts = [storage.weights(half.shape) for half in halves]
        arguments[name] = tuple(parts) if paired else parts[0]
        if options.main_grad:
            arguments[f"{name}_main_grad"] = pytree.tree_map(torch.Tensor.float, arguments[name])
    return arguments


def _target(options: argparse.Namespace) -> tuple[tuple[int, int], int]:
    capability, sm_count = _H100
    if torch.cuda.is_available() and not (options.arch and options.sms):
        gpu = torch.cuda.get_device_properties()
        if (options.arch or supported_capability(torch.device("cuda"))) == (gpu.major, gpu.minor):
            capability, sm_count = (gpu.major, gpu.minor), gpu.multi_processor_count
    return options.arch or capability, options.sms or sm_count


def needed_variants(options: argparse.Namespace) -> set[cache.Variant]:
    layers = _workloads(options)
    if options.max_tokens and any(options.max_tokens * (layer.top_k or 1) > MAX_EXTENT for layer in layers):
        raise ValueError(
            f"--max-tokens is {options.max_tokens}, but a call has at most {MAX_EXTENT} slots; leave it out"
        )
    gpu = described(*_target(options))
    print(f"Finding the kernels for {gpu.arch} with {gpu.sm_count} SMs", flush=True)
    kernels = {kernel for layer in layers for kernel in layer.kernels(gpu, options.max_tokens, options.training)}
    if options.config is None and not options.grouped:
        # The router's compiled code depends only on the logits' dtype, which is FP32 with `fp32_logits`.
        dtypes = (_DTYPES.get(options.dtype, torch.bfloat16), torch.float32)
        kernels |= workloads.router_kernels(gpu, RoutingRule(1, 1), dtypes)
        if options.top_k <= options.experts <= MAX_EXPERTS:
            rule = RoutingRule(options.experts, options.top_k)
            for biased in (False, True):
                kernels |= layers[0].ranking_kernels(gpu, rule, dtypes, biased)
    return {kernel.variant(gpu) for kernel in kernels}


def run(options: argparse.Namespace) -> None:
    needed = needed_variants(options)
    missing = sorted((variant for variant in needed if not cache.holds(*variant)), key=repr)
    if missing and options.check:
        raise ValueError(f"{cache.location()} lacks {len(missing)} of {len(needed)} kernels; run again without --check")
    if missing:
        print(f"Compiling {len(missing)} of {len(needed)} kernels", flush=True)
        start = time.monotonic()
        for done, (source, _, _) in enumerate(cache.store_all(missing, options.jobs), 1):
            print(f"[{done}/{len(missing)}] {source} after {time.monotonic() - start:.0f} s", flush=True)
    print(f"All {len(needed)} kernels are in {cache.location()}")
