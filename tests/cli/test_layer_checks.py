"""`doctor`'s checks of the layer: that they pass a sound one, catch a wrong one, and fit the GPU."""

import dataclasses
import itertools
import math
import re
import time

import pytest
import torch
from calls import H100

from moe_gemm import moe_experts, use_backend
from moe_gemm.cli import layer_checks, timing
from moe_gemm.cli.sample_layer import EVERY_FORMAT, SampleLayer
from moe_gemm.runtime.device import described

CPU = torch.device("cpu")
LABELS = [label for label, _ in layer_checks.checks(CPU)]
pytestmark = pytest.mark.filterwarnings("ignore:moe_gemm is taking a slower path")


def run_check(label, device=CPU):
    return dict(layer_checks.checks(device))[label]()


@pytest.mark.parametrize("label", LABELS[1:])
def test_a_sound_layer_passes_with_room_to_spare(label, device):
    error, limit = map(float, re.search(r"error (\S+)% \(limit (\S+)%\)", run_check(label, device)).groups())
    assert 0 < error < 0.75 * limit


@pytest.mark.parametrize("format", EVERY_FORMAT)
@pytest.mark.parametrize("fault", ["a lost slot", "a row of NaN", "the wrong expert"])
def test_one_wrong_token_among_many_is_caught(format, fault, monkeypatch):
    def faulty(x, topk_ids, topk_weights, *weights):
        x, topk_ids = x.clone(), topk_ids.clone()
        if fault == "a row of NaN":
            x[-1, 0] = math.nan
        else:
            topk_ids[-1, 0] = -1 if fault == "a lost slot" else topk_ids[-1, 1]
        return moe_experts(x, topk_ids, topk_weights, *weights)

    monkeypatch.setattr(layer_checks, "moe_experts", faulty)
    with pytest.raises(RuntimeError, match="result is wrong: 1 of 128 rows"):
        run_check(f"{format}, 128 tokens")


@pytest.mark.parametrize(("position", "name"), [(0, "x"), (2, "topk_weights"), (3, "w_in"), (4, "w_out")])
def test_a_gradient_that_is_three_percent_off_is_named(position, name, monkeypatch):
    def faulty(*arguments):
        arguments[position].register_hook(lambda grad: grad * 1.03)
        return moe_experts(*arguments)

    monkeypatch.setattr(layer_checks, "moe_experts", faulty)
    with pytest.raises(RuntimeError, match=f"the gradient of {name} is wrong"):
        run_check("bf16, backward")


def test_a_result_that_changes_between_calls_is_caught(monkeypatch):
    factors = itertools.chain([1], itertools.repeat(1.01))
    monkeypatch.setattr(layer_checks, "moe_experts", lambda *arguments: moe_experts(*arguments) * next(factors))
    with pytest.raises(RuntimeError, match="changed when the same call was repeated"):
        run_check("bf16, 128 tokens")


def test_speed_is_the_stored_bytes_of_the_chosen_experts_over_the_time(monkeypatch):
    monkeypatch.setattr(timing, "timed", lambda work, _: (2e-6, work()))
    monkeypatch.setattr(layer_checks, "_bandwidth", lambda _: 1e12)
    # Each of the two calls reads four experts, with half a byte for a weight and a scale for every 32.
    rate = 4 * 3 * 256 * 128 * (1 / 2 + 1 / 32) / 1e-6
    assert run_check("mxfp4, 1 token").endswith(f"; 1 us, {rate / 1e9:.1f} GB/s, 21% of the bandwidth")


def test_a_slow_first_round_does_not_count():
    pauses = itertools.chain([0.3], itertools.repeat(0.005))
    seconds, result = timing.timed(lambda: time.sleep(next(pauses)) or "result", CPU)
    assert 0.005 <= seconds < 0.1
    assert result == "result"


def test_calls_of_one_token_read_every_expert_once():
    calls = SampleLayer(experts=32, hidden_size=8, intermediate_size=8, top_k=8).calls(1, CPU)
    assert [len(x) for x, _, _ in calls] == [1] * 4
    assert sorted(torch.cat([ids for _, ids, _ in calls]).flatten().tolist()) == list(range(32))


@pytest.mark.parametrize(("free_gib", "experts"), [(79, 128), (4, 128), (3, 64), (1.5, 32), (1, 16), (0, 16)])
def test_the_layer_shrinks_with_the_free_memory(free_gib, experts):
    assert layer_checks.layer_within(int(free_gib * 2**30)).experts == experts


@pytest.mark.parametrize("card", [H100, described((8, 9), 24), described((12, 0), 170)], ids=lambda card: card.arch)
def test_a_gpu_takes_both_paths_with_few_kernels(card):
    assert len(layer_checks.kernels(layer_checks.GPU_LAYER, card)) <= 40
    for format in EVERY_FORMAT:
        layer = dataclasses.replace(layer_checks.GPU_LAYER, format=format)
        few, tiled = (layer_checks.path_and_limit(layer, tokens, card) for tokens in layer_checks.TOKEN_COUNTS)
        assert few == ("few-token path", 2**-6)
        assert tiled == ("tiled path", 2**-3 if format.startswith("fp8") and card is H100 else 2**-6)


@pytest.mark.parametrize(("backend", "tokens", "limit"), [("portable", 1, 2**-3), ("mma", 128, 2**-6)])
def test_the_fp8_limit_follows_the_path_and_not_the_token_count(backend, tokens, limit):
    layer = dataclasses.replace(layer_checks.GPU_LAYER, format="fp8_block")
    with use_backend(backend):
        assert layer_checks.path_and_limit(layer, tokens, H100) == ("tiled path", limit)


@pytest.mark.slow
def test_the_checks_stay_within_their_budget_of_memory(gpu):
    torch.cuda.reset_peak_memory_stats(gpu)
    before = torch.cuda.memory_allocated(gpu)
    for label in LABELS:
        run_check(label, gpu)
    assert torch.cuda.max_memory_allocated(gpu) - before < 2.75 * 2**30
