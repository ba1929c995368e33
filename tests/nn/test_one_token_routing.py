"""`MoELayer` at one token, where the few-token kernels choose the experts themselves."""

import contextlib
import functools

import calls
import pytest
import torch
from precompile_runs import SIZES, needed
from tile_choice import size_few_token_blocks
from torch import nn
from torch.nn.modules import module as torch_module
from torch.nn.utils import parametrize
from torch.utils.flop_counter import FlopCounterMode

import moe_gemm
from moe_gemm import MoEExperts, MoELayer, Router, warm
from moe_gemm.nn import layer as layer_module
from moe_gemm.ops.call import Call
from moe_gemm.ops.experts import route_and_run
from moe_gemm.runtime.program import Program
from support import no_sync, poison_allocator, replayable

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
HIDDEN, WIDTH, EXPERTS = 256, 128, 72  # Eight lanes hold one expert more than the others.
RANKED, UNRANKED = [("few_tokens", True)] * 2, [("route_tokens", False), *[("few_tokens", False)] * 2]
RULES = {
    "softmax": {},
    "not renormalised": {"renormalize": False, "scale": 2.5},
    "score after top-k": {"score_after_topk": True, "renormalize": False},
    "sigmoid": {"score": "sigmoid", "scale": 0.3},
    "sigmoid, not renormalised": {"score": "sigmoid", "renormalize": False},
    "top-1": {"top_k": 1},
    "top-32": {"top_k": 32},
    "biased sigmoid": {"score": "sigmoid", "selection_bias": True},
    "biased softmax": {"selection_bias": True, "renormalize": False},
    "biased logits": {"selection_bias": True, "score_after_topk": True},
    "fp32": {"fp32_logits": True},
    "fp32, biased": {"fp32_logits": True, "score": "sigmoid", "selection_bias": True},
}


def make(device, rule=(), count=EXPERTS, local=None, dtype=BF16, sizes=(HIDDEN, WIDTH), **form):
    place = {"device": device, "dtype": dtype}
    router = Router(count, sizes[0], **{"top_k": 6, "bias": True, **dict(rule)}, **place)
    if router.selection_bias is not None:
        router.selection_bias.copy_(torch.randint(3, (count,)) / 64)
    return MoELayer(router, MoEExperts(local or count, *sizes, **form, **place)).requires_grad_(False)


def token(layer, *leading):
    weight = layer.router.weight
    return torch.randn(*leading or (1,), weight.shape[1], device=weight.device, dtype=weight.dtype)


def separately(layer, x, token_mask=None):
    ids, weights, _ = routing = layer.router(x, token_mask=token_mask)
    return layer.experts(x.view(1, -1), ids.view(1, -1), weights.view(1, -1)).view(x.shape), routing


def assert_same(actual, expected):
    for got, wanted in zip((actual[0], *actual[1]), (expected[0], *expected[1]), strict=True):
        torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)


def kinds(kernels):
    return [(kernel.entry, "RANK" in dict(kernel.macros)) for kernel in kernels]


@pytest.fixture
def launched(monkeypatch):
    """The kernels that have been launched, in order."""
    kernels, run = [], Program.run

    def noting(program, *arguments):
        kernels.extend(kernel for kernel, _ in program._grids)
        return run(program, *arguments)

    monkeypatch.setattr(Program, "run", noting)
    return kernels


def assert_is_ranked_alike(layer, x, launched, token_mask=None):
    expected = separately(layer, x, token_mask)
    poison_allocator(x.device)
    launched.clear()
    with no_sync():
        actual = layer(x, return_routing=True, token_mask=token_mask)
    assert kinds(launched) == RANKED
    assert_same(actual, expected)


def unusual_logits(count):
    inf, nan = float("inf"), float("nan")
    yield torch.randn(count)
    yield -torch.rand(count) * 200
    yield 1 + torch.randperm(count) * 2.0**-23  # Only FP32 tells them apart.
    yield 1 + torch.randperm(count) * 2.0**-10  # FP16 does too.
    for values in ([0.0], [0.0, -0.0], [-1.0, 1.0, 2.0], [-inf], [nan], [1e-7, -1e-7, 0.0], [inf, -inf, nan, -nan, 1]):
        yield torch.tensor(values)[torch.randint(len(values), (count,))]
    for rest, last in ((-inf, 0.0), (1.0, inf), (1.0, nan)):
        yield torch.tensor([rest] * (count - 1) + [last])


def assert_ranks_any_logits(layer, launched):
    for _ in range(4):
        assert_is_ranked_alike(layer, token(layer), launched)
    layer.router.weight.zero_()
    if layer.router.fp32_logits:
        layer.router.float()
    for logits in unusual_logits(layer.router.num_experts):
        layer.router.bias.copy_(logits)
        assert_is_ranked_alike(layer, token(layer).to(layer.experts.w_out.dtype), launched)


@pytest.mark.parametrize("on_input", [False, True])
@pytest.mark.parametrize("rule", RULES)
def test_every_rule_keeps_its_bits(gpu, launched, rule, on_input):
    assert_ranks_any_logits(make(gpu, RULES[rule], bias=True, weights_on_input=on_input), launched)


@pytest.mark.parametrize(("count", "dtype"), [(6, FP16), (32, FP16), (512, BF16)])
def test_few_and_many_experts(gpu, launched, count, dtype):
    assert_ranks_any_logits(make(gpu, {"renormalize": False}, count, dtype=dtype), launched)


@pytest.mark.parametrize(
    "form",
    [
        *({"quantization": name} for name in ("fp8_row", "fp8_block", "mxfp4", "nvfp4", "int4")),
        {"activation": "relu2"},
        {"interleaved": True, "max_rows": 6},
    ],
    ids=lambda form: str(*list(form.values())[:1]),
)
def test_every_format_keeps_its_bits(gpu, launched, form):
    layer = make(gpu, bias=True, **form)
    for leading in ((1,), (1, 1), (1,)):
        assert_is_ranked_alike(layer, token(layer, *leading), launched)
    assert_is_ranked_alike(layer, token(layer)[0], launched)


@pytest.mark.parametrize("sms", [1, 6, 20, 40])
def test_every_block_of_the_second_gemm_keeps_its_bits(gpu, launched, sms, monkeypatch):
    size_few_token_blocks(monkeypatch, sms)
    layer = make(gpu, count=8, sizes=(HIDDEN, 736), bias=True)
    assert_is_ranked_alike(layer, token(layer), launched)


@pytest.mark.parametrize("on_input", [False, True])
def test_maps_and_masks(gpu, launched, on_input):
    expert_map = torch.arange(EXPERTS, device=gpu) % 7 - 2  # It skips some slots, and sends several to one expert.
    layer = make(gpu, local=4, expert_map=expert_map, bias=True, weights_on_input=on_input)
    for is_live in (True, False, True, True):
        assert_is_ranked_alike(layer, token(layer), launched, torch.tensor([is_live], device=gpu))
    expert_map.fill_(-1)
    assert_is_ranked_alike(layer, token(layer), launched)


def test_autocast(gpu, launched):
    layer = make(gpu, dtype=FP32)
    with torch.autocast("cuda", BF16):
        for _ in range(2):
            assert_is_ranked_alike(layer, token(layer), launched)


@pytest.mark.parametrize("way", ["torch", "capture"])
def test_a_replay_routes_its_new_input(gpu, launched, way):
    layer = make(gpu)
    x = token(layer)

    def twice(x):  # In a graph, each kernel overlaps the one before it.
        return layer(layer(x) * 16, return_routing=True)

    if way == "torch":
        replay = replayable(functools.partial(twice, x), gpu)
    else:
        replay = functools.partial(moe_gemm.graphs.capture(twice, x), x)
    assert kinds(launched[-4:]) == RANKED * 2
    for _ in range(8):
        x.normal_()
        assert_same(replay(), separately(layer, separately(layer, x)[0] * 16))


@pytest.mark.parametrize(
    ("rule", "form"),
    [
        ({"num_groups": 4, "top_groups": 2}, {}),
        ({}, {"batch_invariant": True}),
        ({}, {"expert_map": torch.arange(EXPERTS).flip(0)}),
    ],
)
def test_the_joined_call_is_right_whatever_it_launches(device, rule, form):
    layer = make("cpu", rule, **form).to(device)
    for _ in range(2):
        x = token(layer, 1, 1)
        assert_same(layer_module._joined(layer.router, layer.experts, x, None), separately(layer, x))


def test_a_gradient_that_only_a_bias_needs_arrives(place):
    layer = make(place)
    layer.router.bias.requires_grad_()
    x = token(layer)
    results = layer_module._joined(layer.router, layer.experts, x, None), separately(layer, x)
    assert torch.equal(*(torch.autograd.grad(y.sum(), layer.router.bias)[0] for y, _ in results))


def planned(layer):
    """What the layer would launch for one token on an H100."""
    x = token(layer)
    logits, selection_bias, _ = layer.router._inputs_of_top_k(x, None)
    call = calls.call_of(route_and_run, x, logits, layer.router.rule, selection_bias, None, **layer.experts.arguments())
    assert isinstance(call, Call)
    return [launch.kernel for launch in calls.launches(call)]


@pytest.mark.parametrize("rule", RULES)
def test_two_launches_do_it_all(rule):
    assert kinds(planned(make("cpu", RULES[rule]))) == RANKED


@pytest.mark.parametrize(
    "options",
    [{"rule": {"num_groups": 4, "top_groups": 2}}, {"rule": {"top_k": 33}}, {"count": 513, "sizes": (32, 32)}],
)
def test_other_rules_take_a_launch(options):
    assert kinds(planned(make("cpu", **options))) == UNRANKED


@pytest.mark.parametrize("form", [{"batch_invariant": True}, {"num_sms": 64}, {"max_rows": 5}])
def test_what_the_few_token_kernel_refuses_is_tiled(form):
    entries = [kernel.entry for kernel in planned(make("cpu", **form))]
    assert entries[0] == "route_tokens"
    assert "few_tokens" not in entries


def can_join(layer):
    x = token(layer)
    return type(layer.router) is Router and layer_module._can_join(layer.router, layer.experts, x)


@pytest.mark.parametrize("hook", ["forward_pre_hook", "forward_hook", "full_backward_pre_hook", "full_backward_hook"])
@pytest.mark.parametrize("owner", ["router", "experts", None])
def test_hooks_keep_the_modules_apart(owner, hook, monkeypatch):
    monkeypatch.setattr(torch_module, "_global_is_full_backward_hook", None)  # Removing a hook does not reset it.
    layer = make("cpu")
    register = (
        getattr(getattr(layer, owner), f"register_{hook}")
        if owner
        else getattr(torch_module, f"register_module_{hook}")
    )
    with register(lambda *_: None):
        assert not can_join(layer)
    assert can_join(layer)


@pytest.mark.parametrize("change", ["instance", "class", "parametrization", "gradient", "mode"])
@pytest.mark.parametrize(("owner", "weight"), [("router", "weight"), ("experts", "w_out")])
def test_whatever_else_would_miss_their_calls_keeps_them_apart(place, launched, owner, weight, change, monkeypatch):
    layer = make(place)
    module = getattr(layer, owner)
    assert can_join(layer)
    if change == "instance":
        module.forward = functools.partial(module.forward)
    elif change == "class":
        monkeypatch.setattr(type(module), "forward", functools.partialmethod(type(module).forward))
    elif change == "parametrization":
        parametrize.register_parametrization(module, weight, nn.Identity())
    elif change == "gradient":
        getattr(module, weight).requires_grad_()
    with FlopCounterMode(display=False) if change == "mode" else contextlib.nullcontext():
        assert not can_join(layer)
        layer(token(layer))
    assert place.type == "cpu" or launched[0].entry == "route_tokens"


@pytest.mark.parametrize("rule", ["softmax", "biased sigmoid", "fp32"])
def test_warmup_and_precompile_find_the_kernels(rule, monkeypatch):
    layer = make("cpu", RULES[rule] | {"top_k": 8}, 32, sizes=(1024, 512))
    kernels, loaded = planned(layer), set()
    assert kinds(kernels) == RANKED
    assert {kernel.variant(calls.H100) for kernel in kernels} <= needed(f"{SIZES} --max-tokens 1")
    monkeypatch.setattr(warm, "_gpu_of", lambda _: calls.H100)
    monkeypatch.setattr(warm, "error_record", lambda _: None)
    monkeypatch.setattr(warm.kernel, "load", lambda found, _: loaded.update(found))
    moe_gemm.warmup(nn.Sequential(layer), max_tokens=1)
    assert set(kernels) <= loaded
