"""Checks of outputs, gradients and initial weights, which every rank runs."""

import contextlib
import itertools
import weakref
from unittest import mock

import pytest
import torch
from megatron.core import activations, parallel_state, tensor_parallel
from megatron.core.fusions import fused_bias_geglu
from megatron.core.optimizer import OptimizerConfig, get_standard_config_overrides
from megatron.core.transformer.moe.moe_utils import get_default_pg_collection
from megatron_layers import (
    EXPERTS,
    HIDDEN,
    OURS,
    STOCK,
    WIDTH,
    assert_close,
    batch,
    config_of,
    config_with,
    forward_backward,
    layer_of,
    lone_groups,
    stacked,
    use_groups,
    with_ddp,
)
from torch import distributed
from torch.utils.flop_counter import FlopCounterMode

from moe_gemm.integrations.megatron import experts as experts_module

DELAYED = {"delay_wgrad_compute": True}
NARROW = {"params_dtype": torch.bfloat16, "bf16": True, "moe_router_dtype": "fp32"}


def grad(parameter):
    return parameter.grad


def main_grad(parameter):
    return parameter.main_grad


def expert_parallel_sizes():
    return [size for size in (1, 2, 4) if size <= distributed.get_world_size()]


def summed(tensor, group=None):
    distributed.all_reduce(tensor := tensor.clone(), group=group)
    return tensor


def assert_layers_agree(batches, limit=1e-5, device="cpu", **settings):
    """Compares ours with the stock experts on the same ranks, and with one stock layer that sees every token."""
    rank, batches = distributed.get_rank(), [[tensor.to(device) for tensor in each] for each in batches]
    ours, stock = (layer_of(builder, config_of(**settings)).to(device) for builder in (OURS, STOCK))
    whole = layer_of(STOCK, config_of(expert_model_parallel_size=1, **settings), lone_groups()).to(device)
    results, stock_results = (forward_backward(layer, *batches[rank]) for layer in (ours, stock))
    whole_results = forward_backward(whole, *map(torch.cat, zip(*batches, strict=True)))
    replicas = parallel_state.get_expert_data_parallel_group()
    totals, router_total = stacked(ours.experts, lambda p: summed(p.grad, replicas)), summed(ours.router.weight.grad)

    for actual, expected in zip(results, stock_results, strict=True):
        assert_close(actual, expected, limit)
    assert_close(stacked(ours.experts, grad), stacked(stock.experts, grad), limit)
    assert_close(ours.router.weight.grad[None], stock.router.weight.grad[None], limit)

    for actual, expected in zip(results, whole_results, strict=True):
        assert_close(actual, expected.split([len(x) for x, _ in batches])[rank], limit)
    expected = {name: grads[ours.local_expert_indices] for name, grads in stacked(whole.experts, grad).items()}
    assert_close(totals, expected, limit)
    assert_close(router_total[None], whole.router.weight.grad[None], limit)
    return ours


def assert_only_expert_0_is_busy(layer):
    is_busy = layer.experts.linear_fc1.weight.grad.flatten(1).any(1)
    assert is_busy.tolist() == [expert == 0 for expert in layer.local_expert_indices]


def check_outputs_and_gradients():
    ranks = range(distributed.get_world_size())
    for ep, dispatcher in itertools.product(expert_parallel_sizes(), ("alltoall", "allgather")):
        if dispatcher == "alltoall":
            use_groups(ep)
        count = 9 if dispatcher == "allgather" else None  # It needs as many tokens on each rank.
        settings = {"moe_token_dispatcher_type": dispatcher}
        assert_layers_agree([batch(rank, count) for rank in ranks], **settings)
        assert_layers_agree([batch(rank, count, torch.bfloat16) for rank in ranks], 0.03, **NARROW, **settings)


def check_all_tokens_on_one_expert():
    """Every rank but the first then receives no rows."""
    use_groups(distributed.get_world_size())
    for dispatcher in ("alltoall", "allgather"):
        batches = [batch(rank, 9, pull=5.0) for rank in range(distributed.get_world_size())]
        layer = assert_layers_agree(batches, 1e-4, moe_router_topk=1, moe_token_dispatcher_type=dispatcher)
        assert_only_expert_0_is_busy(layer)


def check_a_rank_that_sends_no_tokens():
    use_groups(distributed.get_world_size())
    assert_layers_agree([batch(rank, 9 if rank else 0) for rank in range(distributed.get_world_size())])


def check_activations_and_options():
    use_groups(1)
    gpt_oss = {"activation_func_clamp_value": 1.0, "glu_linear_offset": 1.0}
    fused_without_bias = {"bias_activation_fusion": True, "add_bias_linear": False}
    for settings in (
        {"add_bias_linear": False},
        {"activation_func_clamp_value": 1.0, **fused_without_bias},
        {"activation_func_clamp_value": 1.0},
        {"activation_func": activations.quick_gelu, **gpt_oss},
        {"activation_func": fused_bias_geglu.quick_gelu, "bias_activation_fusion": True},
        {"activation_func": fused_bias_geglu.quick_gelu, **fused_without_bias, **gpt_oss},
        {"activation_func": activations.fast_gelu, **gpt_oss},
        {"activation_func": activations.squared_relu, "gated_linear_unit": False, **gpt_oss},
        {"moe_apply_probs_on_input": True, "moe_router_topk": 1},
        {"moe_expert_capacity_factor": 1.0, "moe_pad_expert_input_to_capacity": True},
    ):
        print(settings)  # A failure shows the last one.
        assert_layers_agree([batch(0)], **settings)
    with seeded_tracker():
        assert_layers_agree([batch(0)], recompute_granularity="selective", recompute_modules=["moe"])


def check_latent_experts():
    """Without the layer, whose projections into the latent space need Transformer Engine."""
    use_groups(1)
    x, probs, results = torch.randn(7, 16), torch.rand(7), []
    for builder in (OURS, STOCK):
        torch.manual_seed(0)
        experts = builder(EXPERTS, config_of(moe_latent_size=16), pg_collection=get_default_pg_collection())
        results.append(experts(x, torch.tensor([3, 0, 2, 2]), probs)[0])
    assert_close(*results)


def reduced_gradients(model, step, is_delayed=False, pull=None):
    """Two micro-batches, of which the last starts the reduction."""
    model.zero_grad_buffer()
    for index, context in enumerate((model.no_sync, contextlib.nullcontext)):
        with context():
            forward_backward(model, *batch(distributed.get_rank(), pull=pull, seed=2 * step + index))
            if is_delayed:
                model.module.backward_dw()
    if step:  # In the first step Megatron only counts each parameter's hooks.
        buckets = model.bucket_groups + model.expert_parallel_bucket_groups
        assert all(bucket.grad_reduce_handle is not None for bucket in buckets)
    model.finish_grad_sync()
    assert all(parameter.grad is None for parameter in model.parameters())
    return stacked(model.module.experts, main_grad) | {"router": model.module.router.weight.main_grad[None]}


def check_main_grad_under_overlapped_reduction():
    for ep in expert_parallel_sizes():
        use_groups(ep)
        stock = with_ddp(layer_of(STOCK, config_of()))
        pulls = (None, None, -30.0)  # In the last step expert 0, which may be all that a rank has, gets no tokens.
        expected = [
            {name: total.clone() for name, total in reduced_gradients(stock, step, pull=pull).items()}
            for step, pull in enumerate(pulls)
        ]
        for is_fused, is_delayed in itertools.product((True, False), repeat=2):
            config = config_with({"delay_wgrad_compute": is_delayed}, gradient_accumulation_fusion=is_fused)
            ours = with_ddp(layer_of(OURS, config), delay_wgrad_compute=is_delayed)
            for step, pull in enumerate(pulls):
                assert_close(reduced_gradients(ours, step, is_delayed, pull), expected[step], 1e-4)
            assert ours.module.experts.linear_fc1.weight.grad_added_to_main_grad == is_fused


def check_overlapped_parameter_gather():
    """As after a step of the distributed optimiser, each rank has up-to-date values for only its share of a bucket."""
    use_groups(1)
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    expected = forward_backward(layer_of(STOCK, config_of()), *batch(rank))[0]
    model = with_ddp(layer_of(OURS, config_of()), use_distributed_optimizer=True, overlap_param_gather=True)
    for bucket in model.buffers[0].buckets:
        bucket.param_data.view(ranks, -1)[torch.arange(ranks) != rank] = 0
    with torch.no_grad():
        assert_close(model(batch(rank)[0])[0], expected)


def check_main_grad_is_never_rounded():
    use_groups(1)
    for is_fused in (True, False):
        config = config_of(params_dtype=torch.bfloat16, bf16=True, gradient_accumulation_fusion=is_fused)
        model = with_ddp(layer_of(OURS, config))
        forward_backward(model, *batch(0, dtype=torch.bfloat16))
        for linear in (model.module.experts.linear_fc1, model.module.experts.linear_fc2):
            total = linear.weight.main_grad
            assert torch.equal(total, total.bfloat16().float()) != is_fused


def flops_of(call):
    with FlopCounterMode(display=False) as counter:
        call()
    return counter.get_total_flops()


def check_backward_dw_runs_the_weight_gemms():
    use_groups(1)
    rows, counts = 7, torch.tensor([3, 0, 2, 2])
    fc2 = 2 * rows * HIDDEN * WIDTH
    both = 3 * fc2  # fc1 is twice as large.
    experts = OURS(EXPERTS, config_with(DELAYED))
    x, probs = torch.randn(rows, HIDDEN, requires_grad=True), torch.rand(rows, requires_grad=True)
    y, _ = experts(x, counts, probs)
    assert flops_of(y.sum().backward) == both
    assert all(parameter.grad is None for parameter in experts.parameters())
    assert flops_of(experts.backward_dw) == both
    assert all(parameter.grad.any() for parameter in experts.parameters())
    with pytest.raises(RuntimeError, match="once after each backward pass"):
        experts.backward_dw()

    prompt = OURS(EXPERTS, config_of())
    assert flops_of(prompt(x, counts, probs)[0].sum().backward) == 2 * both
    assert flops_of(prompt.backward_dw) == 0


def check_backward_dw_shares_dy_and_then_frees_it():
    use_groups(1)
    experts, seen, inner = OURS(EXPERTS, config_with(DELAYED)), [], experts_module.grouped_experts

    def watched(*arguments, **options):
        y = inner(*arguments, **options)
        y.grad_fn.register_prehook(lambda grads: seen.append(grads[0]))
        return y

    x = torch.randn(7, HIDDEN, requires_grad=True) * 2
    with mock.patch.object(experts_module, "grouped_experts", watched):
        y, _ = experts(x, torch.tensor([3, 0, 2, 2]), torch.rand(7))
    loss = y.square().sum()
    loss.backward()
    experts.backward_dw()
    assert len(seen) == 2
    assert seen[0] is seen[1]
    memory = [weakref.ref(tensor.untyped_storage()) for tensor in (x, seen[0])]
    del x, seen[:]
    assert [ref() for ref in memory] == [None, None], "the loss is alive, but must hold no activation"


def check_backward_dw_takes_micro_batches_in_order():
    """The inputs need no gradient here, and one weight is frozen."""
    use_groups(1)
    delayed, prompt = (layer_of(OURS, config_with(forced)).experts for forced in (DELAYED, {}))
    calls = [(torch.randn(7, HIDDEN), torch.tensor([3, 0, 2, 2]), torch.rand(7)) for _ in range(2)]
    for experts in (delayed, prompt):
        experts.linear_fc2.weight.requires_grad_(False)
    for y, _ in [delayed(*call) for call in calls]:
        y.sum().backward()
    with pytest.raises(RuntimeError, match="one backward pass for each forward pass"):
        y.sum().backward()
    for call in calls:
        delayed.backward_dw()
        prompt(*call)[0].sum().backward()
        assert_close(delayed.linear_fc1.weight.grad, prompt.linear_fc1.weight.grad)
    assert delayed.linear_fc2.weight.grad is None

    delayed.requires_grad_(False)
    x = calls[0][0].requires_grad_()
    delayed(*calls[0])[0].sum().backward()
    delayed.backward_dw()
    assert x.grad.any()


@contextlib.contextmanager
def seeded_tracker():
    """Megatron's tracker of CUDA generators, made to swap the CPU generator's state."""
    names = ("model-parallel-rng", tensor_parallel.get_expert_parallel_rng_tracker_name())
    states = {name: torch.manual_seed(seed).get_state() for seed, name in enumerate(names, 1)}
    torch.manual_seed(0)
    with mock.patch.multiple(
        tensor_parallel.random,
        _get_cuda_rng_state=lambda **_: torch.get_rng_state(),
        _set_cuda_rng_state=lambda state, **_: torch.set_rng_state(state),
    ):
        tensor_parallel.get_cuda_rng_tracker().set_states(states)
        yield


def check_initial_weights():
    use_groups(distributed.get_world_size())
    count = EXPERTS // distributed.get_world_size()
    for on_cpu, dtype in itertools.product((True, False), (torch.float32, torch.bfloat16)):
        config, weights = config_of(use_cpu_initialization=on_cpu, params_dtype=dtype, num_layers=8), []
        for builder in (OURS, STOCK):
            with seeded_tracker():
                weights.append(stacked(builder(count, config, pg_collection=get_default_pg_collection())))
        assert_close(*weights, limit=0)
    before = torch.get_rng_state()
    OURS(count, config_of(perform_initialization=False))
    assert torch.equal(torch.get_rng_state(), before)


def check_parameter_marks():
    ranks = distributed.get_world_size()
    (no_decay,) = get_standard_config_overrides(OptimizerConfig())
    for ep, tp in sorted({(1, 1), (ranks, 1), (1, min(ranks, 2))}):
        use_groups(ep, tp)
        config = config_of(add_bias_linear=tp == 1)
        ours, stock = (
            build(EXPERTS // ep, config, pg_collection=get_default_pg_collection()) for build in (OURS, STOCK)
        )
        for name, parameter in ours.named_parameters():
            theirs = stock.local_experts[0].get_parameter(name)
            assert parameter.allreduce == theirs.allreduce == (ep == tp == 1)
            assert getattr(parameter, "tensor_model_parallel", 0) == getattr(theirs, "tensor_model_parallel", 0)
            assert no_decay.matches(parameter, name) == no_decay.matches(theirs, name)
