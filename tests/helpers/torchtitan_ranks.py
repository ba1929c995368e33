"""Runs every check here on each of several gloo ranks: `torchtitan_ranks.py FOLDER RANKS`."""

import datetime
import functools
import os
import sys
from pathlib import Path
from unittest import mock

import torchtitan_on_torch_211  # noqa: F401

# isort: split
import pytest
import torch
from torch import distributed
from torchtitan.config import derive
from torchtitan.distributed import ParallelismContext
from torchtitan.distributed.activation_remat import (
    ActivationRematConfig,
    DefaultActivationRematConfig,
    FullActivationRematConfig,
)
from torchtitan.models.common.moe.token_dispatcher import LocalTokenDispatcher
from torchtitan_layers import EXPERTS, ROUNDINGS, call, compare, experts_config, make_tokens, overridden
from torchtitan_model import build_model, train_step
from torchtitan_stubs import drop_fsdp_dtype_override, run_ranks_on_gloo

from moe_gemm.integrations.torchtitan import experts
from support import assert_rows_close


@functools.cache
def make_context(*, ep, tp):
    ranks = distributed.get_world_size()
    degrees = {"dp_replicate": 1, "dp_shard": ranks // tp, "cp": 1, "tp": tp, "pp": 1, "ep": ep}
    return ParallelismContext(**degrees, world_size=ranks, enable_sequence_parallel=tp > 1)


def compare_sharded(ranks, counts=(19, 7, 1, 12), **options):
    compare(counts[:ranks], make_context(ep=ranks, tp=1), **options)


def check_outputs_and_gradients(ranks):
    compare_sharded(ranks)
    compare_sharded(ranks, dtype=torch.float32)
    compare_sharded(ranks, gpt_oss=True)


def check_padding(ranks):
    compare_sharded(ranks, padded=True)
    compare_sharded(ranks, padded=True, gpt_oss=True)


def check_a_rank_with_no_tokens(ranks):
    compare_sharded(ranks, counts=(0, 7, 1, 12))


def check_all_tokens_on_one_expert(ranks):
    """The other ranks get no rows, and must still take part in backward and have zero gradients."""
    for gpt_oss in (False, True):
        compare_sharded(ranks, change_ids=lambda ids: ids * 0 + EXPERTS - 1, gpt_oss=gpt_oss)


def check_sharded_experts_need_a_dispatcher_that_reaches_them(ranks):
    config = experts_config(enable_ep=True)
    config.token_dispatcher = derive(config.token_dispatcher, LocalTokenDispatcher.Config)
    fused, context = overridden(config).build(), make_context(ep=ranks, tp=1)
    with context.activate_spmd():
        fused._parallelize(context)
        with pytest.raises(RuntimeError, match=f"holds {EXPERTS // ranks} of {EXPERTS} experts, but LocalToken"):
            call(fused, *make_tokens(4))


def model_contexts(ranks):
    """FSDP alone, then with expert parallelism, and on four ranks with tensor parallelism too."""
    degrees = {1: [(1, 1)], 2: [(1, 1), (2, 1)], 4: [(2, 1), (4, 2)]}
    return [make_context(ep=ep, tp=tp) for ep, tp in degrees[ranks]]


@functools.cache
def plain_step(ep, tp):
    context = make_context(ep=ep, tp=tp)
    return train_step(context, *build_model(context, fused=True))


def check_a_model_has_the_stock_state_and_gradients(ranks):
    for context in model_contexts(ranks):
        stock, fused = build_model(context, fused=False), build_model(context, fused=True)
        assert type(fused[0].layers["0"].feed_forward.routed_experts) is experts.FusedRoutedExperts
        torch.testing.assert_close(fused[0].state_dict(), stock[0].state_dict(), rtol=0, atol=0)
        for ours, theirs in zip(fused[0].parameters(), stock[0].parameters(), strict=True):
            assert (ours.device_mesh, ours.placements) == (theirs.device_mesh, theirs.placements)
        actual, expected = plain_step(context.ep, context.tp), train_step(context, *stock)
        assert actual.keys() == expected.keys()
        for name, tensor in actual.items():
            assert tensor.any(), name
            assert_rows_close(tensor.flatten(), expected[name].flatten(), ROUNDINGS, torch.bfloat16)


def check_activation_checkpointing(ranks):
    context = model_contexts(ranks)[-1]
    function = "grouped_experts" if context.ep > 1 else "moe_experts"
    for policy, forward_passes in [
        (FullActivationRematConfig(), 2),
        (DefaultActivationRematConfig(), 2),
        (ActivationRematConfig(save_regions=["*"]), 1),
        (ActivationRematConfig(save_regions=["*routed_experts.w13.grouped_mm"]), 1),
    ]:
        with mock.patch.object(experts, function, wraps=getattr(experts, function)) as spy:
            actual = train_step(context, *build_model(context, fused=True, remat=policy))
        assert spy.call_count == forward_passes, policy
        torch.testing.assert_close(actual, plain_step(context.ep, context.tp), rtol=0, atol=0)


def check_spmd_type_checking(ranks):
    for context in model_contexts(ranks):
        actual = train_step(context, *build_model(context, fused=True), typechecking=True)
        torch.testing.assert_close(actual, plain_step(context.ep, context.tp), rtol=0, atol=0)


def checks_for(ranks):
    checks = [value for name, value in globals().items() if name.startswith("check_")]
    if ranks == 1:
        checks.remove(check_sharded_experts_need_a_dispatcher_that_reaches_them)
    return checks


def bf16_cases(device, folder):
    """For two_ranks.py. They have one form, since each other would compile more kernels."""
    run_ranks_on_gloo(device.type)
    case = functools.partial(compare_sharded, 2, device=device)
    return {
        "uneven counts": case,
        "padding": lambda: case(padded=True),
        "a rank with no tokens": lambda: case(counts=(0, 7)),
        "all tokens on one expert": lambda: case(change_ids=lambda ids: ids * 0 + EXPERTS - 1),
    }


def run_rank(rank, ranks, folder):
    rendezvous = Path(folder, "rendezvous").as_uri()
    distributed.init_process_group("gloo", rendezvous, datetime.timedelta(seconds=60), world_size=ranks, rank=rank)
    for check in checks_for(ranks):
        check(ranks)
        os.write(1, f"rank {rank} passed {check.__name__}\n".encode())  # one write, so that lines do not mix
    distributed.destroy_process_group()


if __name__ == "__main__":
    run_ranks_on_gloo()
    drop_fsdp_dtype_override()
    folder, ranks = sys.argv[1], int(sys.argv[2])
    # Forked ranks share this process's imports, which take longer than the checks. If one fails, torch ends the rest.
    torch.multiprocessing.start_processes(run_rank, (ranks, folder), ranks, start_method="fork")
