"""One rank of test_expert_parallel.py. It runs many checks, since starting the ranks costs more than they do."""

import datetime
import functools
import gc
import os
import sys
import traceback
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from expert_parallel_checkpoints import CHECKPOINT_CHECKS, EXTRA_CHECKPOINT_CHECKS
from expert_parallel_engines import ENGINE_CHECKS
from expert_parallel_training import FOUR_RANK_TRAINING_CHECKS, TRAINING_CHECKS
from layers import FORMS, make_layer, make_tokens
from torch import distributed

import moe_gemm
from moe_gemm import MoEExperts, MoELayer, Router
from moe_gemm.integrations.expert_parallel import ExpertParallel
from support import assert_rows_close, no_sync, randn

LOCAL, MAX_TOKENS = 3, 12
OPTIONS = {"max_tokens": MAX_TOKENS}


def make_modules(device, group=None, **form):
    """The same weights on every rank: as arguments, as one module, and sharded."""
    torch.manual_seed(0)
    rank, ranks = distributed.get_rank(group), distributed.get_world_size(group)
    layer = make_layer(device, LOCAL * ranks, hidden=256, width=128, **form)

    def shard(value):
        if isinstance(value, tuple):
            return tuple(map(shard, value))
        return value.split(LOCAL)[rank].clone() if isinstance(value, torch.Tensor) else value

    whole = MoEExperts.from_weights(**layer).requires_grad_()
    local = MoEExperts.from_weights(**{name: shard(value) for name, value in layer.items()}).requires_grad_()
    return layer, whole, ExpertParallel(local, group, **OPTIONS)


def compare(counts, *, device="cpu", group=None, change_ids=None, roundings=6, **form):
    """Outputs and every gradient, against one process that runs all the ranks' tokens."""
    layer, whole, sharded = make_modules(device, group, **{"dtype": torch.float64} | form)
    x, ids, weights = make_tokens(layer, sum(counts))
    ids = ids if change_ids is None else change_ids(ids)
    dy, rank = torch.randn_like(x), distributed.get_rank(group)
    own_x, own_ids, own_weights, own_dy = (t.split(counts)[rank].clone() for t in (x, ids, weights, dy))
    expected = whole(x.requires_grad_(), ids, weights.requires_grad_())
    expected.backward(dy)
    # An idle rank's input is likely to be a bare empty tensor, which must not keep it out of the backward pass.
    busy = counts[rank] > 0
    y = sharded(own_x.requires_grad_(busy), own_ids, own_weights.requires_grad_(busy))
    y.backward(own_dy)
    assert y.dtype == x.dtype
    assert y.is_contiguous()
    assert_rows_close(y, expected.split(counts)[rank], roundings)
    if busy:
        assert_rows_close(own_x.grad, x.grad.split(counts)[rank], roundings)
        assert_rows_close(own_weights.grad, weights.grad.split(counts)[rank], roundings, x.dtype)
    for actual, exact in zip(sharded.parameters(), whole.parameters(), strict=True):
        assert_rows_close(actual.grad, exact.grad.split(LOCAL)[rank], roundings)


def uneven_counts():
    return [MAX_TOKENS, 5, 1, 7][: distributed.get_world_size()]


def check_every_form():
    for form in FORMS.values():
        compare(uneven_counts(), **form)
    compare(uneven_counts(), dtype=torch.bfloat16)


def check_idle_ranks():
    compare([0, *uneven_counts()[1:]], bias=True)
    compare([0] * distributed.get_world_size(), bias=True)


def check_one_expert_takes_every_slot():
    ranks = distributed.get_world_size()
    compare([MAX_TOKENS] * ranks, change_ids=lambda ids: torch.full_like(ids, LOCAL * ranks - 1))


def check_ids_past_int32_are_skipped():
    compare(uneven_counts(), change_ids=lambda ids: ids + torch.tensor([0, 2**32, -(2**32)]))


def check_subgroups():
    ranks = distributed.get_world_size()
    groups = [distributed.new_group(list(range(first, ranks, 2))) for first in (0, 1)]
    compare(uneven_counts()[: ranks // 2], group=groups[distributed.get_rank() % 2])
    with pytest.raises(ValueError, match="does not include this rank"):
        ExpertParallel(MoEExperts(1, 8, 8), groups[1 - distributed.get_rank() % 2], max_tokens=1)


@torch.no_grad()
def check_quantised():
    counts, rank = [0, *uneven_counts()[:-1]], distributed.get_rank()
    forms = ("fp16", "pair", "gpt-oss", "llama4")
    cases = {"fp8_row": forms, "fp8_block": forms, "mxfp4": ["gpt-oss"], "nvfp4": ["pair"], "int4": ["fp16", "llama4"]}
    for quantization, names in cases.items():
        for form in names:
            layer, whole, sharded = make_modules("cpu", **FORMS[form])
            whole.quantize(quantization)
            sharded.local_experts.quantize(quantization)
            tokens = make_tokens(layer, sum(counts))
            y = sharded(*(t.split(counts)[rank] for t in tokens))
            assert y.dtype == tokens[0].dtype
            assert_rows_close(y, whole(*tokens).split(counts)[rank], roundings=3)
        # Only one rank tries, so it must be refused before it sends anything.
        x, ids, weights = make_tokens(layer, 2)
        if rank == 0 and quantization.startswith("fp8"):
            with torch.enable_grad(), pytest.raises(ValueError, match="are for inference"):
                sharded(x.requires_grad_(), ids, weights)


def check_in_a_layer_under_autocast_and_capture():
    _, whole, sharded = make_modules("cpu", dtype=torch.float32)
    router = Router(sharded.num_experts, sharded.hidden_size, 2)
    x = torch.randn(sum(uneven_counts()), 256).split(uneven_counts())[distributed.get_rank()]
    with torch.autocast("cpu", torch.bfloat16):
        y = moe_gemm.graphs.capture(MoELayer(router, sharded), x, max_tokens=MAX_TOKENS)(x)
        assert y.dtype == torch.bfloat16
        assert_rows_close(y, MoELayer(router, whole)(x), roundings=3)


def check_captured_padding_reaches_no_expert():
    layer, _, sharded = make_modules("cpu")
    live_slots = []
    sharded.register_forward_pre_hook(lambda _, args: live_slots.append(int((args[1] >= 0).sum())))
    replay = moe_gemm.graphs.capture(sharded, *make_tokens(layer, MAX_TOKENS), max_tokens=MAX_TOKENS)
    x, ids, weights = make_tokens(layer, 5)
    replay(x, ids.abs(), weights)
    assert live_slots[-1] == ids.numel()


def check_second_derivative():
    layer, whole, sharded = make_modules("cpu", dtype=torch.float64)
    counts, rank = uneven_counts(), distributed.get_rank()
    everyone = make_tokens(layer, sum(counts))
    results = []
    for module, (x, ids, weights) in ((whole, everyone), (sharded, [t.split(counts)[rank] for t in everyone])):
        x = x.detach().requires_grad_()
        (dx,) = torch.autograd.grad(module(x, ids, weights * x[:, :3]).square().sum(), x, create_graph=True)
        results.append(torch.autograd.grad(dx.square().sum(), (x, *module.parameters())))
    expected = [grad.split(counts if grad.ndim == 2 else LOCAL)[rank] for grad in results[0]]
    torch.testing.assert_close(results[1], expected)


def check_compiles_whole():
    layer, _, sharded = make_modules("cpu", dtype=torch.float32)
    x, ids, weights = make_tokens(layer, uneven_counts()[distributed.get_rank()])
    inputs = (x.requires_grad_(), weights.requires_grad_(), *sharded.parameters())
    results = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the compiler calls deprecated parts of torch itself
        for module in (sharded, torch.compile(sharded, backend="aot_eager", fullgraph=True, dynamic=True)):
            y = module(x, ids, weights)
            results.append((y, *torch.autograd.grad(y.square().sum(), inputs)))
    torch.testing.assert_close(*results)


def check_builds_on_meta():
    with torch.device("meta"):
        layer = ExpertParallel(MoEExperts(LOCAL, 8, 8), None, max_tokens=1)
    assert layer.first_expert == LOCAL * distributed.get_rank()
    assert list(layer.state_dict()) == ["local_experts.w_in", "local_experts.w_out"]


def check_refusals():
    layer, _, sharded = make_modules("cpu")
    with pytest.raises(ValueError, match="x has 13 tokens, but max_tokens is 12"):
        sharded(*make_tokens(layer, MAX_TOKENS + 1))
    with pytest.raises(ValueError, match=f"router.num_experts is {LOCAL} but experts.num_experts is"):
        MoELayer(Router(LOCAL, 256, 2), sharded)
    with pytest.raises(ValueError, match=r"router\.hidden_size is 8"):
        MoELayer(Router(sharded.num_experts, 8, 2), sharded)
    x, ids, weights = make_tokens(layer, 2)
    with pytest.raises(ValueError, match=r"topk_weights has shape \[2, 1\]"):
        sharded(x, ids, weights[:, :1])
    with pytest.raises(ValueError, match=r"max_tokens is \[1, 2"):
        ExpertParallel(sharded.local_experts, None, max_tokens=1 + distributed.get_rank())
    with pytest.raises(ValueError, match=r"local_experts.num_experts is \[1, 2"):
        ExpertParallel(MoEExperts(1 + distributed.get_rank(), 8, 8), None, max_tokens=1)


@mock.patch.dict(OPTIONS, max_tokens=None)
def check_without_max_tokens():
    for form in ("pair", "gpt-oss", "llama4", "callable"):
        compare(uneven_counts(), **FORMS[form])
    compare(uneven_counts(), dtype=torch.bfloat16)
    compare(uneven_counts(), change_ids=lambda ids: torch.full_like(ids, -1))
    check_idle_ranks()
    check_one_expert_takes_every_slot()
    check_ids_past_int32_are_skipped()
    check_subgroups()
    check_second_derivative()


def bf16_cases(device, folder):
    """For two_ranks.py. They have one form, since each other would compile more kernels."""

    def case(max_tokens, counts, change_ids=None):
        with mock.patch.dict(OPTIONS, max_tokens=max_tokens):
            compare(counts, device=device, change_ids=change_ids, dtype=torch.bfloat16, bias=True)

    inputs = {
        "uneven counts": (uneven_counts(),),
        "ids past int32": (uneven_counts(), lambda ids: ids + ids.new_tensor([0, 2**32, -(2**32)])),
        "a rank with no tokens": ([0, MAX_TOKENS],),
        "all tokens on one expert": ([MAX_TOKENS] * 2, lambda ids: torch.full_like(ids, 2 * LOCAL - 1)),
        "every slot skipped": (uneven_counts(), lambda ids: torch.full_like(ids, -1)),
        "no tokens at all": ([0, 0],),
    }
    return {
        f"{name}, max_tokens={max_tokens}": functools.partial(case, max_tokens, *arguments)
        for max_tokens in (MAX_TOKENS, None)
        for name, arguments in inputs.items()
    }


def routings(layer, tokens):
    x, ids, weights = make_tokens(layer, tokens)
    return [(x, ids, weights), (-x, torch.ones_like(ids), weights), (x, torch.full_like(ids, -1), weights)]


def check_forward_replays(device):
    layer, whole, sharded = make_modules(device)
    replay = moe_gemm.graphs.capture(sharded, *make_tokens(layer, MAX_TOKENS), max_tokens=MAX_TOKENS)
    for tokens in routings(layer, MAX_TOKENS) + routings(layer, 3):
        with no_sync():
            y = replay(*tokens)
        with torch.no_grad():
            assert_rows_close(y, whole(*tokens), roundings=2)


def check_training_step_replays(device):
    layer, whole, sharded = make_modules(device)
    dy = randn(9, 256, device=device)

    def step(module, x, ids, weights):
        with torch.enable_grad():
            x, weights = x.detach().requires_grad_(), weights.detach().requires_grad_()
            y = module(x, ids, weights)
            return y.detach(), *torch.autograd.grad(y, (x, weights, *module.parameters()), dy)

    replay = moe_gemm.graphs.capture(lambda *tokens: step(sharded, *tokens), *make_tokens(layer, 9))
    for tokens in routings(layer, 9):
        with no_sync():
            results = replay(*tokens)
        for actual, expected in zip(results, step(whole, *tokens), strict=True):
            assert_rows_close(actual, expected, roundings=4, dtype=torch.bfloat16)


@torch.no_grad()
def check_quantised_replays(device):
    for quantization in ("fp8_row", "fp8_block", "nvfp4"):
        layer, whole, sharded = make_modules(device)
        whole.quantize(quantization)
        sharded.local_experts.quantize(quantization)
        replay = moe_gemm.graphs.capture(sharded, *make_tokens(layer, 9))
        for tokens in routings(layer, 9):
            with no_sync():
                y = replay(*tokens)
            assert_rows_close(y, whole(*tokens), roundings=4)


SHARDING_CHECKS = [
    check_every_form,
    check_idle_ranks,
    check_one_expert_takes_every_slot,
    check_ids_past_int32_are_skipped,
    check_subgroups,
    check_second_derivative,
    check_quantised,
    check_in_a_layer_under_autocast_and_capture,
    check_captured_padding_reaches_no_expert,
    check_builds_on_meta,
    check_refusals,
    check_without_max_tokens,
]
REPLAY_CHECKS = [check_forward_replays, check_training_step_replays]
QUANTISED_REPLAY_CHECKS = [check_quantised_replays]


def main(backend, folder, rank, ranks, *names):
    if backend == "gloo":
        for category in (DeprecationWarning, PendingDeprecationWarning, FutureWarning):
            warnings.simplefilter("error", category)
        warnings.filterwarnings("error", message=".*deprecated")
    device = torch.device("cuda", 0) if backend == "nccl" else torch.device("cpu")
    distributed.init_process_group(
        backend,
        Path(folder, "rendezvous").as_uri(),
        datetime.timedelta(seconds=60),
        world_size=int(ranks),
        rank=int(rank),
        device_id=device if backend == "nccl" else None,
    )
    checks = {check.__name__: check for check in [*SHARDING_CHECKS, check_compiles_whole]}
    checks |= {check.__name__: functools.partial(check, device) for check in REPLAY_CHECKS + QUANTISED_REPLAY_CHECKS}
    training = TRAINING_CHECKS + FOUR_RANK_TRAINING_CHECKS + ENGINE_CHECKS
    for check in CHECKPOINT_CHECKS + EXTRA_CHECKPOINT_CHECKS + training:
        checks[check.__name__] = functools.partial(check, Path(folder))
    for name in names:
        checks[name]()
        print(name, flush=True)
    gc.collect()  # NCCL waits for ever to shut down while a graph that holds its work is alive
    moe_gemm.check_errors()
    distributed.destroy_process_group()


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except BaseException:
        # The traceback keeps graphs alive, so an orderly exit could hang.
        traceback.print_exc()
        sys.stderr.flush()
        os._exit(1)
