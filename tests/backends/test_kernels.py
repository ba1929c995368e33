"""Compiles a covering set of kernels, which needs no GPU, and reads what ptxas has to say about them."""

import ctypes
import importlib
import itertools
import pkgutil
import re

import pytest
import torch
from mma_jobs import JOBS, kernel_for

from moe_gemm import backends, runtime
from moe_gemm.backends import factors, few_tokens, portable, quantize, router, rows, segments, widen
from moe_gemm.backends.decoding import Decoding
from moe_gemm.backends.hopper import packed, variant
from moe_gemm.backends.hopper import tile_choice as tiles
from moe_gemm.backends.hopper.variant import Job
from moe_gemm.formats.fp8 import FP8
from moe_gemm.runtime import compiler

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
SMS = 132


def faults(report):
    """The lines of ptxas' report that show a spill or WGMMAs that wait for each other."""
    assert "bytes spill stores" in report, f"ptxas' report has changed its form:\n{report}"
    fault = re.compile(r"\b[1-9]\d* bytes spill|\bC75\d\d\b|wgmma.*serializ")
    return [line for line in report.splitlines() if fault.search(line)]


def gemm_tile(size=-1, sums="None"):
    return tiles.GEMM_TILES[sums][size]


def gathering_tile(size=-1, sums="None", whole_panels=True):
    return tiles.layer_tiles(sums, True, whole_panels)[size][0]


def gathering(element, output, epilogue, **options):
    return Job(element, output, epilogue, **{"gathered": "B", "gate": "Split", "activation": "swiglu"} | options)


def wgrad(element, output, gathered, rows=1024):
    return Job(element, output, "PlainEpilogue", "Depth", "MN", gathered), tiles.for_wgrad(gathered, rows, SMS)


SCALED_LINEAR = Job(FP8, BF16, "LinearEpilogue", promotion="Scaled")
QUANTIZING = gathering(FP8, BF16, "QuantizingEpilogue", promotion="Scaled")
MXFP4, NVFP4 = Decoding("Mxfp4", torch.uint8, 32), Decoding("Nvfp4", FP8, 16, straddles=True)
INT4 = Decoding("Int4", FP16, 32, has_zeros=True, straddles=True, ends_mid_vector=True)
FOUR_BIT = gathering(BF16, BF16, "ActivationEpilogue", decoding=MXFP4)
HOPPER = {
    "linear": (Job(BF16, BF16, "LinearEpilogue"), gemm_tile()),
    "linear-fp16-transposed": (Job(FP16, FP16, "LinearEpilogue", major_a="MN"), gemm_tile()),
    "swiglu": (gathering(BF16, BF16, "ActivationEpilogue"), gathering_tile()),
    "geglu-fp16-interleaved": (
        gathering(FP16, FP16, "ActivationEpilogue", major_a="MN", gate="Interleaved", activation="geglu"),
        gathering_tile(),
    ),
    "relu2-one-warpgroup": (
        gathering(BF16, BF16, "ActivationEpilogue", gate="None", activation="relu2"),
        gathering_tile(0),
    ),
    "backward": (gathering(BF16, BF16, "BackwardEpilogue", major_a="MN", gate="None"), gathering_tile()),
    "wgrad-gathered-a": wgrad(BF16, BF16, "A"),
    "wgrad-gathered-b-fp32": wgrad(BF16, FP32, "B"),
    "wgrad-thin": wgrad(BF16, FP32, "A", rows=16),
    "thin": (Job(BF16, BF16, "LinearEpilogue", gathered="B"), tiles.for_thin_gemm(256)),
    "linear-lora": (Job(BF16, BF16, "LinearEpilogue", adds_low_rank=True), gemm_tile()),
    "backward-lora": (
        gathering(BF16, BF16, "BackwardEpilogue", major_a="MN", gate="None", adds_low_rank=True),
        gathering_tile(),
    ),
    "fp8-fast": (Job(FP8, FP16, "LinearEpilogue"), gemm_tile()),
    "fp8-promoted-swiglu": (
        gathering(FP8, BF16, "ActivationEpilogue", promotion="Plain"),
        gathering_tile(sums="Plain"),
    ),
    "fp8-block": (SCALED_LINEAR, gemm_tile(1, "Scaled")),
    "fp8-block-many-rows": (SCALED_LINEAR, gemm_tile(-1, "Scaled")),
    "fp8-quantizing": (QUANTIZING, gathering_tile(sums="Scaled", whole_panels=False)),
    "fp8-quantizing-many-rows": (QUANTIZING, gathering_tile(sums="Scaled")),
    "mxfp4-swiglu": (FOUR_BIT._replace(permutes=True), gathering_tile(sums="Decoded")),
    "mxfp4-swiglu-lora": (FOUR_BIT._replace(adds_low_rank=True), gathering_tile(sums="Decoded")),
    "nvfp4-split-k": (Job(BF16, BF16, "LinearEpilogue", decoding=NVFP4), gemm_tile(0, "Decoded")),
    "int4-fp16": (
        gathering(FP16, FP16, "ActivationEpilogue", decoding=INT4, permutes=True),
        gathering_tile(sums="Decoded"),
    ),
}
PORTABLE = portable.kernel(BF16, BF16, a_row_major=True, b_row_major=False, aligned=True)
FOR_EVERY_GPU = {
    "setup": rows.SETUP,
    "quantize": quantize.kernel(BF16),
    "widen-fp8": widen.kernel(FP16, 8, Decoding()),
    "widen-int4": widen.kernel(BF16, 4, INT4),
    "add-segments": segments.kernel(BF16),
    "pack-factor": factors.kernel(FP32, BF16, packs=True),
    "unpack-gradient": factors.kernel(FP16, FP32, packs=False),
    "router": router.router_kernel(BF16, warp_words=64),
}
FEW_TOKENS = {
    "bf16-relu2": (BF16, 16, Decoding(), "relu2"),
    "fp8": (BF16, 8, Decoding(), "swiglu"),
    "fp8-fp16-second": (FP16, 8, Decoding(), None),
    "mxfp4": (BF16, 4, MXFP4, "swiglu"),
    "nvfp4-second": (BF16, 4, NVFP4, None),
    "int4-fp16-second": (FP16, 4, INT4, None),
}
# These 16-bit blocks come closest to their limits of registers.
LARGE_BLOCKS = {
    "whole-lines": ("swiglu", few_tokens.Block(16, 1, 2, whole_lines=True)),
    "prefetching": (None, few_tokens.Block(16, 1, 2, whole_lines=True, prefetches=True)),
    "32-warps": (None, few_tokens.Block(32, 1, 4)),
}
RANKED = {
    "bf16": (BF16, 16, Decoding(), "swiglu", few_tokens.Block(8, 1, 4, True), few_tokens.Ranking(BF16, 8, False)),
    "fp16-biased-second": (FP16, 16, Decoding(), None, few_tokens.Block(16, 1, 4), few_tokens.Ranking(FP16, 12, True)),
    "mxfp4-fp32": (BF16, 4, MXFP4, "swiglu", few_tokens.Block(8, 1, 1), few_tokens.Ranking(FP32, 16, True)),
    "nvfp4-second": (BF16, 4, NVFP4, None, few_tokens.Block(16, 1, 2), few_tokens.Ranking(BF16, 16, False)),
}
# Each job takes the tile with the most sums and one other, and the GPUs take turns.
MMA = [
    (job, tile)
    for job, other in zip(JOBS, itertools.cycle(("thin", "narrow", "medium", "square")))
    for tile in ("wide", "square" if job.startswith("wgrad") else other)
]
MMA_ARCHES = ("sm_80", "sm_86", "sm_89", "sm_100", "sm_120", "sm_121", "sm_90a")
KERNELS = {
    **{
        f"mma-{job}-{tile}-{arch}": (kernel_for(JOBS[job], tile, arch), arch)
        for (job, tile), arch in zip(MMA, itertools.cycle(MMA_ARCHES))
    },
    **{
        f"few-tokens-{name}-{arch}": (few_tokens.kernel(*form, few_tokens.Block(4 if form[-1] else 16, 1, 2)), arch)
        for (name, form), other in zip(FEW_TOKENS.items(), ("sm_80", "sm_89", "sm_120") * 2, strict=True)
        for arch in ("sm_90a", other)
    },
    **{
        f"few-tokens-{name}-{arch}": (few_tokens.kernel(BF16, 16, Decoding(), *form), arch)
        for name, form in LARGE_BLOCKS.items()
        for arch in ("sm_80", "sm_90a")
    },
    **{
        f"few-tokens-ranked-{name}-{arch}": (few_tokens.kernel(*form), arch)
        for name, form in RANKED.items()
        for arch in ("sm_80", "sm_90a")
    },
    **{f"hopper-{name}": (variant.kernel(job, tile), "sm_90a") for name, (job, tile) in HOPPER.items()},
    **{f"portable-{arch}": (PORTABLE, arch) for arch in ("sm_80", "sm_89", "sm_100", "sm_120")},
    "portable-unaligned": (portable.kernel(FP16, FP16, True, False, aligned=False), "sm_90a"),
    "portable-wgrad": (portable.kernel(BF16, FP32, a_row_major=False, b_row_major=True, aligned=True), "sm_80"),
    **{f"{name}-{arch}": (kernel, arch) for name, kernel in FOR_EVERY_GPU.items() for arch in ("sm_80", "sm_90a")},
    "sort": (rows.sort_kernel("sort_slots", BF16, False, False), "sm_90a"),
    "sort-bounded": (rows.sort_kernel("sort_slots", BF16, False, True), "sm_80"),
    "sort-quantizing": (rows.sort_kernel("sort_slots", BF16, True, False), "sm_90a"),
    "permute": (packed.PERMUTE, "sm_90a"),
    "combine": (rows.combine_kernel(BF16, rows_in_flight=10), "sm_90a"),
}


@pytest.mark.heavy
@pytest.mark.slow
@pytest.mark.parametrize("name", KERNELS)
def test_no_spills_and_no_serialised_wgmma(name):
    kernel, arch = KERNELS[name]
    report = compiler.compile_file(kernel.source, kernel.macros, arch).report
    assert f"Compiling entry function '{kernel.entry}'" in report
    assert faults(report) == []


def test_the_set_covers_every_source_and_policy():
    assert {kernel.source for kernel, _ in KERNELS.values()} == {path.name for path in compiler.SOURCES.glob("*.cu")}
    for jobs in ([job for job, _ in HOPPER.values()], list(JOBS.values())):
        for field, annotation in type(jobs[0]).__annotations__.items():
            assert {getattr(job, field) for job in jobs} >= set(getattr(annotation, "__args__", ())), field


SPILLS = """
extern "C" __global__ void __launch_bounds__(1024, 2) spills(volatile float* data) {
  float held[64];
#pragma unroll
  for (int i = 0; i < 64; ++i) held[i] = data[i];
#pragma unroll
  for (int i = 0; i < 64; ++i) data[i] = held[63 - i];
}
"""
SERIALISES = r"""
extern "C" __global__ void serialises(float* out, unsigned long long a, unsigned long long b, int steps) {
  float d[4] = {};
  asm volatile("wgmma.fence.sync.aligned;");
  for (int i = 0; i < steps; ++i) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%0, %1, %2, %3}, %4, %5, 1, 1, 1, 0, 0;"
                 : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(a + i), "l"(b + i));
    d[0] *= out[i];  // touches a sum that is still in flight
  }
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;");
  out[threadIdx.x] = d[0] + d[1] + d[2] + d[3];
}
"""


@pytest.mark.parametrize(("source", "fault"), [(SPILLS, "bytes spill"), (SERIALISES, "C751")], ids=["spill", "wgmma"])
def test_the_check_catches_a_bad_kernel(source, fault):
    assert fault in "".join(faults(compiler.compile_source(source, (), "sm_90a").report))


def mirrors():
    for package in (backends, runtime):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            for value in vars(importlib.import_module(module.name)).values():
                if isinstance(value, type) and issubclass(value, ctypes.Structure) and value.__module__ == module.name:
                    yield value


def source_of(mirror):
    definition = re.compile(rf"^struct (alignas\(\d+\) )?{mirror.__name__} {{", re.MULTILINE)
    (path,) = (path for path in compiler.SOURCES.rglob("*.cu*") if definition.search(path.read_text(encoding="utf-8")))
    return str(path.relative_to(compiler.SOURCES))


def layout_assertions(mirror):
    name = mirror.__name__
    facts = {f"sizeof({name})": ctypes.sizeof(mirror)}
    for field, kind in mirror._fields_:
        if field == "_padding":  # what `alignas` adds at the end, which ctypes cannot express before Python 3.13
            continue
        facts[f"OFFSET({name}, {field})"] = getattr(mirror, field).offset
        facts[f"sizeof({name}::{field})"] = ctypes.sizeof(kind)
        facts[f"cuda::std::is_same_v<decltype({name}::{field}), float>"] = int(kind is ctypes.c_float)
    return [f'static_assert({term} == {value}, "in Python, {term} is {value}");' for term, value in facts.items()]


def compile_layouts(source, structs):
    lines = [
        f'#include "{source}"',
        "#include <cuda/std/type_traits>",
        "#define OFFSET(type, field) __INTADDR__(&((type*)0)->field)",  # under NVRTC, offsetof is not a constant
        "using namespace moe_gemm;",
        *(line for mirror in structs for line in layout_assertions(mirror)),
    ]
    macros = next((kernel.macros for kernel, _ in KERNELS.values() if kernel.source == source), ())
    return compiler.compile_source("\n".join(lines), macros, "sm_90a")


SOURCE_OF = {mirror: source_of(mirror) for mirror in mirrors()}


@pytest.mark.slow
@pytest.mark.parametrize("source", sorted(set(SOURCE_OF.values())))
def test_mirrors_have_their_structs_layouts(source):
    assert compile_layouts(source, [mirror for mirror in SOURCE_OF if SOURCE_OF[mirror] == source]).cubin


def test_a_mirror_with_swapped_fields_is_caught():
    class Matrix(ctypes.Structure):
        _fields_ = (("row_bytes", ctypes.c_int64), ("data", ctypes.c_void_p))

    with pytest.raises(Exception, match='failed with "in Python') as caught:
        compile_layouts("common.cuh", [Matrix])
    assert "2 errors detected" in str(caught.value)
