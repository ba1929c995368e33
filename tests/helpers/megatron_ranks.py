"""Runs checks of the Megatron experts on gloo ranks: `python megatron_ranks.py FOLDER RANKS CHECK...`.

It prints the name of each check that every rank passes.
"""

import contextlib
import datetime
import functools
import sys
from pathlib import Path
from unittest import mock

import megatron_on_python_311  # noqa: F401

# isort: split
import megatron_checkpoints
import megatron_model
import megatron_refusals
import megatron_training
import torch
from megatron.core.transformer.moe import token_dispatcher
from megatron_layers import batch, use_groups
from torch import distributed


def stub_cuda():
    """Megatron allocates on the current GPU and orders work with streams, even when its tensors are on the CPU."""
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.Stream = torch.cuda.current_stream = lambda *_, **__: mock.Mock()
    torch.cuda.stream = lambda _: contextlib.nullcontext()
    # It converts the all-to-all's split sizes from tensors only on their way from a GPU.
    token_dispatcher.maybe_move_tensor_to_cpu = lambda value, as_numpy=False, **_: (
        value.numpy() if as_numpy and torch.is_tensor(value) else value
    )


def bf16_cases(device, folder):
    """For two_ranks.py. On a GPU nothing is stubbed."""
    if device.type == "cpu":
        stub_cuda()
    use_groups(2)

    def case(dispatcher, counts, pull=None, **settings):
        batches = [batch(rank, count, torch.bfloat16, pull) for rank, count in enumerate(counts)]
        settings |= megatron_training.NARROW | {"moe_token_dispatcher_type": dispatcher}
        return megatron_training.assert_layers_agree(batches, 0.03, device, **settings)

    def on_one_expert(dispatcher):
        megatron_training.assert_only_expert_0_is_busy(case(dispatcher, (9, 9), pull=5.0, moe_router_topk=1))

    return {
        "uneven counts, alltoall": lambda: case("alltoall", (9, 10)),
        "even counts, allgather": lambda: case("allgather", (9, 9)),
        "a rank with no tokens, alltoall": lambda: case("alltoall", (0, 9)),
        "all tokens on one expert, alltoall": lambda: on_one_expert("alltoall"),
        "all tokens on one expert, allgather": lambda: on_one_expert("allgather"),
    }


def run_rank(rank, folder, ranks, names):
    stub_cuda()
    rendezvous, timeout = (folder / "rendezvous").as_uri(), datetime.timedelta(seconds=60)
    distributed.init_process_group("gloo", rendezvous, timeout, world_size=ranks, rank=rank)
    checks = vars(megatron_training) | vars(megatron_refusals) | vars(megatron_model)
    checks["check_checkpoints"] = functools.partial(megatron_checkpoints.check_checkpoints, folder)
    for name in names:
        torch.manual_seed(0)
        checks[name]()
        distributed.barrier()
        if rank == 0:
            print(name, flush=True)
    distributed.destroy_process_group()


if __name__ == "__main__":
    folder, ranks, *names = sys.argv[1:]
    # Importing Megatron takes longer than the checks do, so the ranks are forked after it.
    torch.multiprocessing.start_processes(run_rank, (Path(folder), int(ranks), names), int(ranks), start_method="fork")
