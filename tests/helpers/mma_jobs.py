"""Variants of the mma kernel that cover its policies, and the GPUs that it is for."""

import torch

from moe_gemm.backends.decoding import Decoding
from moe_gemm.backends.mma import variant
from moe_gemm.backends.mma.tile_choice import tiles_for
from moe_gemm.backends.mma.variant import Job
from moe_gemm.formats.table import FORMATS
from moe_gemm.runtime.device import described

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
# From the CUDA programming guide: KiB of shared memory in an SM. A block can have all but one of them.
SHARED_KIB = {"sm_80": 164, "sm_86": 100, "sm_89": 100, "sm_90a": 228, "sm_100": 228, "sm_120": 100, "sm_121": 100}


def _swiglu(dtype, format="plain", *stored, **options):
    return Job(dtype, dtype, "Activation", "K", "Split", "swiglu", 1, FORMATS[format], Decoding(*stored, **options))


JOBS = {
    "linear": Job(BF16, BF16, "Linear"),
    "dgrad-of-a-pair": Job(FP16, FP16, "Linear", "MN", parts_of_k=2),
    "swiglu": _swiglu(BF16),
    "swiglu-transposed": _swiglu(BF16)._replace(major_a="MN"),
    "geglu-interleaved": Job(FP16, FP16, "Activation", "MN", "Interleaved", "geglu"),
    "relu2": Job(BF16, BF16, "Activation", activation="relu2"),
    "backward": Job(BF16, BF16, "Backward", "MN", activation="swiglu"),
    "wgrad": Job(BF16, BF16, "Plain", "MN"),
    "wgrad-fp32": Job(BF16, FP32, "Plain", "MN"),
    "fp8-row": _swiglu(BF16, "fp8_row"),
    "fp8-block": _swiglu(BF16, "fp8_block"),
    "fp8-block-fp16-out": Job(BF16, FP16, "Linear", format=FORMATS["fp8_block"]),
    "mxfp4": _swiglu(BF16, "mxfp4", "Mxfp4", torch.uint8, 32),
    "mxfp4-fp16": _swiglu(FP16, "mxfp4", "Mxfp4", torch.uint8, 32),
    "nvfp4": _swiglu(BF16, "nvfp4", "Nvfp4", torch.float8_e4m3fn, 16),
    "int4": _swiglu(BF16, "int4", "Int4", FP16, 128, has_zeros=True),
    "int4-odd-rows": _swiglu(BF16, "int4", "Int4", FP16, 32, has_zeros=True, ends_mid_vector=True),
    "int4-fp16": _swiglu(FP16, "int4", "Int4", FP16, 128, has_zeros=True),
}


def gpu_of(arch, sms=100):
    return described(divmod(int(arch.removeprefix("sm_").removesuffix("a")), 10), sms)


def kernel_for(job, tile_name, arch):
    tile = getattr(tiles_for(job.format), tile_name)
    return variant.kernel(job, *variant.fit(job, tile, gpu_of(arch)))
