import re
import socket

import pytest
from checkout import EXAMPLES, HELPERS
from expert_parallel_checkpoints import (
    CHECKPOINT_CHECKS,
    EXTRA_CHECKPOINT_CHECKS,
    check_subgroups_are_replicas_and_reshard,
)
from expert_parallel_engines import check_each_gemm_runs_once_in_a_pipeline, check_transformers_dispatcher
from expert_parallel_rank import QUANTISED_REPLAY_CHECKS, REPLAY_CHECKS, SHARDING_CHECKS, check_compiles_whole
from expert_parallel_training import FOUR_RANK_TRAINING_CHECKS, TRAINING_CHECKS
from two_ranks import assert_bf16_cases_pass, run_all

from moe_gemm import MoEExperts
from moe_gemm.integrations.expert_parallel import ExpertParallel

EXAMPLE = EXAMPLES / "expert_parallel.py"


def assert_ranks_pass(backend, ranks, checks, folder):
    script = HELPERS / "expert_parallel_rank.py"
    names = [check.__name__ for check in checks]
    commands = [[script, backend, folder, str(rank), str(ranks), *names] for rank in range(ranks)]
    for output in run_all(commands, folder):
        assert re.findall(r"^check_\w+$", output, re.MULTILINE) == names


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 4])
def test_gloo_ranks_match_one_process(ranks, tmp_path):
    # Only subgroups need four ranks to be both sharded and replicated.
    checkpoints = CHECKPOINT_CHECKS if ranks == 2 else [check_subgroups_are_replicas_and_reshard]
    training = [*TRAINING_CHECKS, check_each_gemm_runs_once_in_a_pipeline] if ranks == 2 else FOUR_RANK_TRAINING_CHECKS
    assert_ranks_pass("gloo", ranks, SHARDING_CHECKS + checkpoints + training, tmp_path)


@pytest.mark.slow
def test_two_ranks_match_one_process_in_bf16(place, tmp_path):
    assert_bf16_cases_pass("expert_parallel_rank", place, tmp_path)


@pytest.fixture
def _choice_of_dispatcher():
    version = pytest.importorskip("transformers").__version__
    reason = f"transformers {version} has no choice of dispatcher"
    module = pytest.importorskip("transformers.distributed.expert_parallel", reason=reason)
    if not hasattr(module, "EPImplementationInterface"):
        pytest.skip(reason)


@pytest.mark.heavy
@pytest.mark.slow
@pytest.mark.usefixtures("_choice_of_dispatcher")
def test_transformers_expert_parallelism_in_bf16(place, tmp_path):
    assert_bf16_cases_pass("expert_parallel_engines", place, tmp_path, LOCAL_RANK="0")


@pytest.mark.heavy
@pytest.mark.slow
@pytest.mark.usefixtures("_choice_of_dispatcher")
@pytest.mark.parametrize("ranks", [2, 4])
def test_transformers_expert_parallelism(ranks, tmp_path):
    assert_ranks_pass("gloo", ranks, [check_transformers_dispatcher], tmp_path)


@pytest.mark.slow
def test_shards_pass_through_safetensors_and_a_writer_process(tmp_path):
    pytest.importorskip("safetensors")
    assert_ranks_pass("gloo", 2, EXTRA_CHECKPOINT_CHECKS, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("library", "checks"),
    [
        pytest.param("gloo", [*REPLAY_CHECKS, *QUANTISED_REPLAY_CHECKS, check_compiles_whole], id="gloo"),
        pytest.param("nccl", REPLAY_CHECKS, id="nccl", marks=pytest.mark.gpu),
        pytest.param("nccl", QUANTISED_REPLAY_CHECKS, id="nccl-quantised", marks=pytest.mark.gpu),
    ],
)
def test_one_rank_captures_and_replays(library, checks, tmp_path):
    assert_ranks_pass(library, 1, checks, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "ranks"), [("cpu", 2), pytest.param("cuda", 1, marks=pytest.mark.gpu)])
def test_the_example_learns(kind, ranks, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nproc-per-node {ranks} --master-addr 127.0.0.1 --master-port {port}"
    (output,) = run_all([[*torchrun.split(), EXAMPLE, "--device", kind, "--steps", "11"]], tmp_path)
    assert "matches the whole one" in output
    first, last = map(float, re.findall(r"loss ([\d.]+)", output))
    assert last < first / 2


@pytest.mark.parametrize(
    ("experts", "max_tokens", "error", "message"),
    [
        (None, 4, TypeError, "local_experts is a NoneType"),
        (MoEExperts(1, 8, 8), 4.0, TypeError, "max_tokens is 4.0"),
        (MoEExperts(1, 8, 8), 0, ValueError, "max_tokens is 0"),
        (MoEExperts(1, 8, 8), 4, RuntimeError, "call init_process_group first"),
    ],
)
def test_bad_arguments(experts, max_tokens, error, message):
    with pytest.raises(error, match=message):
        ExpertParallel(experts, None, max_tokens=max_tokens)
