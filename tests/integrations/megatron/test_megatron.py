import importlib.util
import re
import subprocess
import sys

import pytest
from checkout import HELPERS, script_environment
from two_ranks import assert_bf16_cases_pass

ENVIRONMENT = script_environment(
    GLOO_SOCKET_IFNAME="lo",
    MASTER_ADDR="127.0.0.1",
    OMP_NUM_THREADS="1",
    CUDA_VISIBLE_DEVICES="",
    TORCH_COMPILE_DISABLE="1",  # Megatron's activations would otherwise need a C++ compiler.
)
NEEDS_MEGATRON = pytest.mark.skipif(importlib.util.find_spec("megatron") is None, reason="needs megatron-core 0.21")
EVERYWHERE = [
    "check_outputs_and_gradients",
    "check_all_tokens_on_one_expert",
    "check_main_grad_under_overlapped_reduction",
    "check_initial_weights",
    "check_parameter_marks",
    "check_checkpoints",
]
CHECKS = {
    1: [
        *EVERYWHERE,
        "check_activations_and_options",
        "check_latent_experts",
        "check_main_grad_is_never_rounded",
        "check_backward_dw_runs_the_weight_gemms",
        "check_backward_dw_shares_dy_and_then_frees_it",
        "check_backward_dw_takes_micro_batches_in_order",
        "check_refused_settings",
        "check_refused_gradient_buffers",
    ],
    2: [
        *EVERYWHERE,
        "check_a_rank_that_sends_no_tokens",
        "check_refused_expert_tensor_parallelism",
        "check_overlapped_parameter_gather",
        "check_gpt_under_the_overlapped_schedule",
    ],
    4: [*EVERYWHERE, "check_a_rank_that_sends_no_tokens"],
}


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], env=ENVIRONMENT, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
@NEEDS_MEGATRON
@pytest.mark.parametrize("ranks", CHECKS)
def test_gloo_ranks_match_megatrons_experts(ranks, tmp_path):
    output = python(HELPERS / "megatron_ranks.py", tmp_path, str(ranks), *CHECKS[ranks])
    assert re.findall(r"^check_\w+$", output, re.MULTILINE) == CHECKS[ranks]


@pytest.mark.slow
@NEEDS_MEGATRON
def test_two_ranks_match_megatrons_experts_in_bf16(place, tmp_path):
    assert_bf16_cases_pass("megatron_ranks", place, tmp_path, TORCH_COMPILE_DISABLE="1")


def test_the_import_leaves_megatron_alone():
    python("-c", "import sys, moe_gemm.integrations.megatron; assert 'megatron' not in sys.modules")
