"""Small configs of torchtitan's routed experts, and a comparison of the fused ones with the stock ones and float64."""

import contextlib
import dataclasses

import torchtitan_on_torch_211  # noqa: F401

# isort: split
import torch
from layers import LIMIT
from torchtitan.config import ConfigLoader, Configurable, OverrideConfig, apply_overrides, derive
from torchtitan.models.base.module import Module
from torchtitan.models.common.activation import ClampedSwiGLU
from torchtitan.models.common.config_utils import make_routed_experts_config
from torchtitan_stubs import add_pipelining_names

from support import assert_rows_close

add_pipelining_names()

OVERRIDE = "moe_gemm.integrations.torchtitan.override.fused_experts"
EXPERTS, HIDDEN, WIDTH, TOP_K = 8, 64, 48, 2
ALPHA = 1.5  # not torchtitan's default, so that a lost option shows
ROUNDINGS = 6


@dataclasses.dataclass(kw_only=True, slots=True)
class Recipe(Configurable.Config):
    """The two fields of a trainer's config that an override involves."""

    model: Module.Config | None = None
    override: OverrideConfig = dataclasses.field(default_factory=OverrideConfig)


def overridden(config, *others):
    """`config` after torchtitan has parsed the flag and applied it, as its trainer does."""
    flags = [word for name in (OVERRIDE, *others) for word in ("--override", name)]
    recipe = ConfigLoader().load(["--module", __name__, "--config", "Recipe", *flags])
    recipe.model = config
    apply_overrides(recipe.override, recipe)
    return recipe.model


def experts_config(*, enable_ep=False, gpt_oss=False):
    config = make_routed_experts_config(
        dim=HIDDEN, hidden_dim=WIDTH, num_experts=EXPERTS, top_k=TOP_K, param_init={}, enable_ep=enable_ep
    )
    if gpt_oss:
        from torchtitan.models.gpt_oss.moe import GptOssGroupedLinear

        config.w13, config.w2 = (derive(linear, GptOssGroupedLinear.Config) for linear in (config.w13, config.w2))
        for linear in (config.w13, config.w2):
            linear.sharding_config.state_shardings["bias"] = linear.sharding_config.state_shardings["weight"]
        config.activation_fn = ClampedSwiGLU.Config(swiglu_alpha=ALPHA, swiglu_limit=LIMIT)
    return config


def _signs(*shape):
    """Small whole numbers make each pre-activation exact in BF16, so that no rounding moves one across the clamp."""
    return torch.randint(-1, 2, shape).double()


def make_tokens(count, dtype=torch.bfloat16):
    """x, routing weights and distinct ids, in the order that the experts take them."""
    scores, ids = torch.randn(count, EXPERTS).softmax(-1).topk(TOP_K)
    return _signs(count, HIDDEN).to(dtype), scores, ids


def call(experts, x, scores, ids, **keywords):
    return experts(x, scores, ids, torch.bincount(ids.flatten(), minlength=EXPERTS), **keywords)


def _exact_layer(weights, x, scores, ids):
    """The unsharded layer in float64, with neither library."""
    pre = torch.einsum("tkgih,th->tkgi", weights["w13.weight"][ids], x)
    if "w13.bias" in weights:
        gate, up = (pre + weights["w13.bias"][ids]).unbind(2)
        gate, up = gate.clamp(max=LIMIT), up.clamp(-LIMIT, LIMIT)
        hidden = gate * torch.sigmoid(ALPHA * gate) * (up + 1)
    else:
        hidden = torch.nn.functional.silu(pre[:, :, 0]) * pre[:, :, 1]
    results = torch.einsum("tkhi,tki->tkh", weights["w2.weight"][ids], hidden)
    if "w2.bias" in weights:
        results = results + weights["w2.bias"][ids]
    return (results * scores[..., None]).sum(1)


def compare(
    counts, context=None, *, device="cpu", change_ids=None, padded=False, dtype=torch.bfloat16, change=None, **form
):
    """Checks the output and every gradient. Rank r has `counts[r]` tokens, and `context` shards the experts."""
    torch.manual_seed(0)
    rank, ranks = (torch.distributed.get_rank() if context else 0), len(counts)
    configs = [experts_config(enable_ep=ranks > 1, **form) for _ in range(2)]
    for config in configs if change else ():
        change(config)
    stock, fused = configs[0].build().to(device, dtype), overridden(configs[1]).build().to(device, dtype)
    assert type(fused).__name__ == "FusedRoutedExperts"
    weights = {name: (_signs(*p.shape) / 8).requires_grad_() for name, p in stock.named_parameters()}
    x, scores, ids = make_tokens(sum(counts), dtype)
    ids = change_ids(ids) if change_ids else ids
    dy = torch.randn_like(x)
    padding = torch.arange(len(x)) % 3 == 1 if padded else torch.zeros(len(x), dtype=torch.bool)

    def own(tensor):
        return tensor.detach().split(counts)[rank].to(device, copy=True)

    def run(experts, kept):
        experts.load_state_dict(weights)
        own_x, own_scores = own(x).requires_grad_(), own(scores).requires_grad_()
        with context.activate_spmd() if context else contextlib.nullcontext():
            if context:
                experts._parallelize(context)
            y = call(experts, own_x, own_scores, own(ids), padding_mask_T=own(padding) if padded else None) * kept
            y.backward(own(dy))
        assert y.dtype == dtype
        gradients = {name: p.grad.flatten(1) for name, p in experts.named_parameters()}
        return {"y": y, "x": own_x.grad, "scores": own_scores.grad.flatten()} | gradients

    exact_x, exact_scores = x.double().requires_grad_(), scores.double().requires_grad_()
    y = _exact_layer(weights, exact_x, exact_scores, ids) * ~padding[:, None]
    y.backward(dy.double())
    exact = {"y": own(y), "x": own(exact_x.grad), "scores": own(exact_scores.grad).flatten()}
    exact |= {name: weight.grad.chunk(ranks)[rank].flatten(1) for name, weight in weights.items()}

    # The stock experts ignore the mask, so their padding is zeroed here.
    actual, from_stock = run(fused, kept=1), run(stock, kept=~own(padding)[:, None])
    assert actual.keys() == exact.keys() == from_stock.keys()
    for name, tensor in actual.items():
        assert_rows_close(tensor, exact[name], ROUNDINGS, torch.bfloat16)
    for name, tensor in actual.items():
        assert tensor.dtype == from_stock[name].dtype
        assert_rows_close(tensor, from_stock[name], ROUNDINGS, torch.bfloat16)
