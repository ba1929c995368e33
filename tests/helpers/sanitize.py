"""Runs every kernel and policy once on small shapes, for compute-sanitizer. `make sanitize` has the command.

Arguments choose parts by their names, such as `four_bit`.
"""

import itertools
import sys
import warnings

import pytest
import torch
from checkout import ROOT
from four_bit_problems import choose_by_width
from four_bit_weights import FORMATS
from tile_choice import choose_by_rows

import moe_gemm
import support
from moe_gemm.ops.experts import route_and_run
from moe_gemm.ops.router import RoutingRule, route

support.poison_allocator = lambda device: None  # with exact allocations there is nothing to leave dirty
sys.path.insert(0, str(ROOT))

from tests.backends import test_setup, test_widen  # noqa: E402
from tests.backends.hopper import test_schedule  # noqa: E402
from tests.backends.mma import test_every_tile  # noqa: E402
from tests.contract import (  # noqa: E402
    test_experts,
    test_few_tokens,
    test_four_bit_gemm,
    test_four_bit_layer,
    test_fp8,
    test_gemm,
    test_gradients,
    test_lora,
    test_max_rows,
    test_wgrad,
)
from tests.nn import test_one_token_routing  # noqa: E402

GPU = torch.device("cuda", 0)


def gemm():
    for sizes in test_gemm.SIZES.values():
        test_gemm.test_matches_float64(GPU, sizes, None, torch.bfloat16, torch.clone)
    test_gemm.test_dgrad(GPU, test_gemm.SIZES["wide"], None)
    test_gemm.test_layouts_of_groups(GPU, None)
    test_gemm.test_rows_in_no_group(GPU, [3, 5])
    for case in test_setup.BAD:
        test_setup.test_bad_sizes_are_clamped_and_reported(GPU, *case)


def wgrad():
    test_wgrad.test_float32_out_and_accumulate(GPU, torch.clone)
    test_wgrad.test_rows_outside_a_group_never_reach_its_sum(GPU)
    test_wgrad.test_all_groups_empty(GPU, 16)


def portable():
    with moe_gemm.use_backend("portable"):
        test_gemm.test_layouts_of_groups(GPU, None)
        test_gemm.test_awkward_layouts(GPU, test_gemm.AWKWARD["odd K"])
        test_gemm.test_empty_axes(GPU, 6, 64, 0)
        wgrad()


def mma():
    with moe_gemm.use_backend("mma"), pytest.MonkeyPatch.context() as patch:
        for part in (gemm, wgrad, segments, backward, lora, four_bit):
            part()
        for case in test_every_tile.CASES.values():
            test_every_tile.test_every_tile_gives_the_same_right_bits(GPU, patch, *case)


def segments():
    test_wgrad.test_long_groups_are_cut_in_a_fixed_order(GPU, 328, 200)


def lora():
    test_lora.test_every_form(GPU, "swiglu")
    test_lora.test_over_quantised_weights(GPU, "mxfp4")
    test_lora.test_all_tokens_on_one_expert(GPU)


def layer():
    for form, tokens in (("swiglu", 2), ("swiglu", 700), ("gpt-oss", 700)):
        test_experts.test_every_form_matches_float64(GPU, form, tokens)
    route(support.randn(9, 64, device=GPU), RoutingRule(64, 4, num_groups=4, top_groups=2))


def backward():
    for form in ("swiglu", "pair"):
        test_gradients.test_layer_in_every_form(GPU, form)
    test_max_rows.test_far_too_many_slots_stay_within_the_rows(GPU)
    for recipe in FORMATS:
        test_widen.test_4_bits_with_every_scale(GPU, recipe)


def fp8_gemm():
    for recipe, fast in (("row", False), ("row", True), ("block", False)):
        for sizes in ("decode", "small", "long"):
            test_fp8.test_gemm(GPU, test_fp8.FP8_GEMMS[sizes][0], None, recipe, fast)
    with pytest.MonkeyPatch.context() as patch:
        test_schedule.test_block_scales_that_the_setup_kernel_transposes(GPU, patch, 656, "by row")


def fp8_layer():
    for case in (("row", "swiglu", 500), ("block", "swiglu", 2), ("block", "swiglu", 500), ("block", "pair", 1100)):
        test_fp8.assert_layer_matches(GPU, *case)


def four_bit():
    """Each call is one that a test makes, so after the tests every kernel is in the cache."""
    for recipe in FORMATS:
        for rows in test_four_bit_gemm.ROWS_PER_GROUP:
            test_four_bit_gemm.test_every_tile(GPU, recipe, rows)
        test_gemm.test_layouts_of_groups(GPU, recipe)
    # The rows of these scales are not aligned, and the last one ends where its allocation does.
    for case in test_four_bit_gemm.SCALE_VIEWS:
        for rows in (3, 150):
            test_four_bit_gemm.test_scales_with_any_row_stride_and_offset(GPU, *case, rows)
    for case in test_four_bit_gemm.SHAPES:
        test_four_bit_gemm.test_shapes_that_fill_no_tile(GPU, *case)
    for case in test_four_bit_layer.SHAPES:
        test_four_bit_layer.test_shapes_that_fill_no_tile(GPU, *case)
    for case in test_four_bit_layer.VIEWS:
        test_four_bit_layer.test_views_of_a_larger_checkpoint(GPU, *case)


def few_tokens():
    for recipe in (*test_few_tokens.FORMATS, "int4_32_zero_fp16_scales"):
        for shape in ((32, 32), (416, 96)):
            test_few_tokens.test_rows_that_end_within_a_step(GPU, recipe, *shape)
    for recipe in ("mxfp4", "nvfp4", "int4_32_zero_fp16_scales"):
        test_few_tokens.test_views_with_nan_around_them(GPU, recipe)
    for form in ("swiglu", "relu2"):
        test_few_tokens.test_columns_that_fill_no_panel(GPU, form)
    for routing in ((1, 64, 1), (8, 8, 200), (3, 21, 4)):
        test_few_tokens.test_shared_and_repeated_experts(GPU, *routing)
    test_few_tokens.test_recording_gradients_keeps_the_bits(GPU, {})
    for sms in test_few_tokens.BLOCK_SMS:
        for test, case in (
            (test_few_tokens.test_every_block, "nvfp4"),
            (test_few_tokens.test_every_block, "fp8_block"),
            (test_few_tokens.test_every_block_reads_only_its_16_bit_views, "interleaved"),
        ):
            with pytest.MonkeyPatch.context() as patch:
                test(GPU, case, sms, patch)


def ranking():
    """The logits are given, because racecheck stops with an internal error in cuBLAS's product for them."""
    for rule, width in itertools.product(("not renormalised", "biased sigmoid"), (128, 736)):
        layer = test_one_token_routing.make(GPU, test_one_token_routing.RULES[rule], sizes=(256, width), bias=True)
        x, router = test_one_token_routing.token(layer), layer.router
        logits = support.randn(1, router.num_experts, device=GPU)
        route_and_run(x, logits, router.rule, router.selection_bias, None, **layer.experts.arguments())


TILED = (gemm, wgrad, segments, portable, layer, backward, lora, fp8_gemm, fp8_layer, four_bit, mma)
PARTS = (*TILED, few_tokens, ranking)

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for part in PARTS:
        if part.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            with pytest.MonkeyPatch.context() as tiles:
                if part in TILED:
                    (choose_by_width if part is four_bit else choose_by_rows)(tiles)
                part()
            torch.cuda.synchronize()
            print(part.__name__, "ok", flush=True)
