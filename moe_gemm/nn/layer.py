"""A whole mixture-of-experts layer."""

from typing import cast

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from moe_gemm.activation import Activation
from moe_gemm.nn.experts import MoEExperts
from moe_gemm.nn.router import Router, Routing, with_finite_padding
from moe_gemm.ops.experts import route_and_run
from moe_gemm.ops.modes import is_observed

_ROUTER_FORWARD, _EXPERTS_FORWARD = Router.forward, MoEExperts.forward


class MoELayer(nn.Module):
    """Routes each token to its experts, sums their weighted results, and adds the shared expert's.

    Args:
        router: chooses the experts.
        experts: a `MoEExperts`, or a module that is called like one. Its `num_experts` and `hidden_size`, if it has
            them, must be the router's. If it holds an `expert_map`, that map's length stands for `num_experts`.
        shared_expert: any module from [..., H] to [..., H]. It sees every token.
    """

    def __init__(self, router: Router, experts: nn.Module, shared_expert: nn.Module | None = None) -> None:
        super().__init__()
        if not isinstance(router, Router):
            raise TypeError(f"router is a {type(router).__name__}; it must be a moe_gemm.Router")
        if not isinstance(experts, nn.Module):
            raise TypeError(f"experts is a {type(experts).__name__}; it must be a module called like MoEExperts")
        if shared_expert is not None and not isinstance(shared_expert, nn.Module):
            raise TypeError(f"shared_expert is a {type(shared_expert).__name__}; it must be a module or None")
        # Ids past the last expert are skipped, so a mismatch would drop tokens without a word.
        names = ("num_experts", "hidden_size")
        sizes = {name: (f"experts.{name}", getattr(experts, name)) for name in names if hasattr(experts, name)}
        if isinstance(expert_map := getattr(experts, "expert_map", None), torch.Tensor):
            sizes["num_experts"] = ("len(experts.expert_map)", len(expert_map))
        for name, (source, size) in sizes.items():
            if getattr(router, name) != size:
                raise ValueError(f"router.{name} is {getattr(router, name)} but {source} is {size}; they must be equal")
        self.router = router
        self.experts = experts
        self.shared_expert = shared_expert

    def forward(
        self, x: torch.Tensor, *, return_routing: bool = False, token_mask: torch.Tensor | None = None
    ) -> torch.Tensor | tuple[torch.Tensor, Routing]:
        """Maps x [..., H] to [..., H], or to (result, routing) if `return_routing` is set.

        Tokens that are False in `token_mask` (bool, [...]) reach no routed expert; the shared expert still sees them.
        """
        router, experts = self.router, self.experts
        if _is_one_eager_token(x, router) and _can_join(router, experts, x):
            y, routing = _joined(router, cast(MoEExperts, experts), x, token_mask)
        else:
            routing = router(x, token_mask=token_mask)
            if x.ndim == 2:
                y = experts(x, routing.topk_ids, routing.topk_weights)
            else:
                rows = (t.reshape(-1, t.shape[-1]) for t in (x, routing.topk_ids, routing.topk_weights))
                y = experts(*rows).view(x.shape)
        if self.shared_expert is not None:
            if token_mask is not None and torch.is_grad_enabled():
                x = with_finite_padding(x, token_mask)
            shared = self.shared_expert(x)
            if shared.shape != y.shape:
                raise ValueError(f"shared_expert returned shape {list(shared.shape)}; it must be x's, {list(x.shape)}")
            y = y + shared
        return (y, routing) if return_routing else y


def _is_one_eager_token(x: torch.Tensor, router: Router) -> bool:
    return (
        not torch.compiler.is_compiling()
        and type(x) is torch.Tensor
        and type(router) is Router
        and x.numel() == router.hidden_size
        and x.is_cuda
    )


def _can_join(router: Router, experts: nn.Module, x: torch.Tensor) -> bool:
    """Whether one call can stand for those of both modules, with nothing that would miss them."""
    if type(experts) is not MoEExperts or experts._owed or experts.accumulate_main_grad:
        return False
    # `route_and_run` is right in these cases too, but would repeat its checks on every call.
    if torch.is_grad_enabled() and (x.requires_grad or router.weight.requires_grad or experts.w_out.requires_grad):
        return False
    if not isinstance(experts.activation, Activation):
        return False
    return _only_runs(router, _ROUTER_FORWARD) and _only_runs(experts, _EXPERTS_FORWARD) and not is_observed()


def _only_runs(module: nn.Module, forward: object) -> bool:
    """Whether calling the module would run this function and nothing else."""
    return getattr(module.forward, "__func__", None) is forward and not (
        "forward" in module.__dict__
        or module._compiled_call_impl
        or module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_backward_pre_hooks
        or torch_module._global_backward_hooks
    )


def _joined(
    router: Router, experts: MoEExperts, x: torch.Tensor, token_mask: torch.Tensor | None
) -> tuple[torch.Tensor, Routing]:
    """What the two modules give for one token, without a launch for top-k if the few-token kernels can rank."""
    logits, selection_bias, token_mask = router._inputs_of_top_k(x, token_mask)
    rows = (x, logits) if x.ndim == 2 else (x.reshape(1, -1), logits.reshape(1, -1))
    y, ids, weights = route_and_run(*rows, router.rule, selection_bias, token_mask, **experts.arguments())
    if x.ndim != 2:
        shape = (*x.shape[:-1], router.top_k)
        y, ids, weights = y.view(x.shape), ids.view(shape), weights.view(shape)
    return y, Routing(ids, weights, logits)
