"""The checks, on several ranks, of torch's pipeline schedules and of transformers' expert parallelism."""

import collections
import copy
import warnings
from unittest import mock

import pytest
import torch
from small_models import small_model
from torch import distributed, nn
from torch.distributed.device_mesh import DeviceMesh

from moe_gemm import MoEExperts, MoELayer, Router
from moe_gemm.backends import reference
from moe_gemm.integrations.transformers import forward, register
from moe_gemm.ops import call


def check_each_gemm_runs_once_in_a_pipeline(folder):
    from torch.distributed import pipelining

    rank, ranks, microbatches = distributed.get_rank(), distributed.get_world_size(), 4
    torch.manual_seed(0)
    options = {"bias": True, "dtype": torch.float64}
    blocks = [
        nn.Sequential(
            nn.Linear(16, 16, dtype=torch.float64),
            MoELayer(Router(4, 16, 2, **options), MoEExperts(4, 16, 8, weights_on_input=i == 2, **options)),
            nn.Tanh(),
        )
        for i in range(2 * ranks)
    ]
    x, whole = torch.randn(6 * microbatches, 16, dtype=torch.float64), copy.deepcopy(nn.Sequential(*blocks))
    whole(x).square().sum().backward()

    for kind in (pipelining.ScheduleInterleaved1F1B, pipelining.ScheduleInterleavedZeroBubble):
        own = {i: copy.deepcopy(blocks[i]) for i in range(rank, 2 * ranks, ranks)}
        results = []
        for experts in (block[1].experts for block in own.values()):
            if torch.__version__ < "2.14":  # Its pipelines free a Python node too early unless the result is held.
                experts.register_forward_hook(lambda _, __, y, results=results: results.append(y))
            experts.accumulate_main_grad = True
            for w in (experts.w_in, experts.w_out):
                w.main_grad = torch.zeros_like(w)
        example = x[:6].clone()
        stages = [
            pipelining.PipelineStage(
                block, i, 2 * ranks, x.device, example.clone().requires_grad_(i > 0), example.clone().requires_grad_()
            )
            for i, block in own.items()
        ]
        schedule = kind(stages, microbatches, lambda y, _: y.square().sum(), scale_grads=False)
        with (
            mock.patch.object(reference, "_multiply", wraps=reference._multiply) as multiply,
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")  # The schedules call deprecated parts of torch itself.
            schedule.step(*[x] * (rank == 0), **{"target": x} if rank == ranks - 1 else {})
        epilogues = collections.Counter(type(each.args[0].epilogue).__name__ for each in multiply.call_args_list)
        assert epilogues["Activate"] == len(own) * microbatches, (kind, epilogues)
        if torch.__version__ >= "2.14":  # Older pipelines give the weights' pass a copy of the gradient.
            assert epilogues["ActivationGrad"] == epilogues["Activate"], (kind, epilogues)
        for i, block in own.items():
            for actual, expected in zip(block.parameters(), whole[i].parameters(), strict=True):
                torch.testing.assert_close(getattr(actual, "main_grad", actual.grad), expected.grad)
        call.entry.cache_clear()  # Plans hold the counting function.


def saved_model(folder, device="cpu", dtype=torch.float32):
    """A model with the stock experts, which is also left in `folder`, and a batch with one text for each rank."""
    register()
    torch.manual_seed(0)
    whole = small_model("qwen3_moe", num_attention_heads=4, num_key_value_heads=4).to(dtype).train()
    if distributed.get_rank() == 0:
        whole.save_pretrained(folder / "model", is_main_process=True)
    distributed.barrier()
    return whole.to(device), torch.randint(96, (distributed.get_world_size(), 7)).to(device)


def load(folder, implementation="moe_gemm", **sizes):
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    config = DistributedConfig(ep_size=distributed.get_world_size(), ep_implementation="moe_gemm", **sizes)
    return AutoModelForCausalLM.from_pretrained(
        folder / "model", experts_implementation=implementation, distributed_config=config
    )


def gathered(grad):
    """Through the CPU, since the all-gather that DTensor uses crashes gloo if it is given CUDA tensors."""
    if not hasattr(grad, "full_tensor"):
        return grad.cpu()
    if grad.is_cuda:
        mesh = DeviceMesh("cpu", grad.device_mesh.mesh)
        grad = type(grad).from_local(
            grad.to_local().cpu(), mesh, grad.placements, shape=grad.shape, stride=grad.stride()
        )
    return grad.full_tensor()


def assert_models_agree(model, whole, batches, own, limit):
    whole.zero_grad()
    whole(batches, labels=batches).loss.backward()
    with mock.patch.object(forward, "moe_experts", wraps=forward.moe_experts) as experts:
        (output := model.train()(own, labels=own)).loss.backward()
    grads = {name: gathered(parameter.grad) for name, parameter in model.named_parameters()}
    assert experts.called
    for (_, ids, _), keywords in experts.call_args_list:
        assert keywords["max_rows"] == max(int((ids >= 0).sum()), 1)
    torch.testing.assert_close(output.logits, whole(own).logits, rtol=limit, atol=limit)
    for (name, grad), expected in zip(grads.items(), whole.parameters(), strict=True):
        assert (grad - expected.grad.cpu()).norm() < limit * expected.grad.cpu().norm(), name


def check_transformers_dispatcher(folder):
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    whole, batches = saved_model(folder)
    with pytest.raises(ValueError, match="pass experts_implementation='moe_gemm' too"):
        load(folder, "eager", fsdp_size=ranks)
    for sizes, own in (({"fsdp_size": ranks}, batches[rank : rank + 1]), ({"tp_size": ranks}, batches)):
        print(sizes)  # A failure shows the last one.
        assert_models_agree(load(folder, **sizes), whole, batches, own, 1e-4)


def bf16_cases(device, folder):
    """For two_ranks.py. Tensor parallelism is left out, for it needs DTensor's all-gather."""
    whole, batches = saved_model(folder, device, torch.bfloat16)
    own = batches[distributed.get_rank()][None]
    return {"FSDP": lambda: assert_models_agree(load(folder, fsdp_size=2), whole, batches, own, 0.06)}


ENGINE_CHECKS = [check_each_gemm_runs_once_in_a_pipeline, check_transformers_dispatcher]
