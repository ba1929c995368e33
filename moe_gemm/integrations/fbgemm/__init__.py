"""FBGEMM's and MSLK's grouped GEMMs and FP8 quantisers, under their own names. Neither library is needed."""

from moe_gemm.integrations.fbgemm.dynamic import bf16bf16bf16_grouped_dynamic, f8f8bf16_rowwise_grouped_dynamic
from moe_gemm.integrations.fbgemm.lists import (
    bf16bf16bf16_grouped,
    bf16bf16bf16_grouped_cat,
    f8f8bf16_rowwise_grouped,
    f8f8bf16_rowwise_grouped_cat,
)
from moe_gemm.integrations.fbgemm.quantizers import quantize_fp8_block, quantize_fp8_group, quantize_fp8_row
from moe_gemm.integrations.fbgemm.registration import install
from moe_gemm.integrations.fbgemm.stacked import (
    bf16bf16bf16_grouped_grad,
    bf16bf16bf16_grouped_stacked,
    bf16bf16bf16_grouped_wgrad,
    f8f8bf16_groupwise_grouped,
    f8f8bf16_rowwise_grouped_stacked,
)
from moe_gemm.integrations.fbgemm.triton_style import grouped_gemm, grouped_gemm_fp8_rowwise

__all__ = [
    "bf16bf16bf16_grouped",
    "bf16bf16bf16_grouped_cat",
    "bf16bf16bf16_grouped_dynamic",
    "bf16bf16bf16_grouped_grad",
    "bf16bf16bf16_grouped_stacked",
    "bf16bf16bf16_grouped_wgrad",
    "f8f8bf16_groupwise_grouped",
    "f8f8bf16_rowwise_grouped",
    "f8f8bf16_rowwise_grouped_cat",
    "f8f8bf16_rowwise_grouped_dynamic",
    "f8f8bf16_rowwise_grouped_stacked",
    "grouped_gemm",
    "grouped_gemm_fp8_rowwise",
    "install",
    "quantize_fp8_block",
    "quantize_fp8_group",
    "quantize_fp8_row",
]
