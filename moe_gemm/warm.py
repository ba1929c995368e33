"""`warmup`: finds a module's expert layers, and loads their kernels before the first call."""

import collections
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from moe_gemm.backends.few_tokens import MOST_TOKENS
from moe_gemm.backends.rows import error_record
from moe_gemm.checks import NARROW_DTYPES, check_count
from moe_gemm.formats.base import Operand
from moe_gemm.groups import MAX_EXTENT
from moe_gemm.integrations.expert_parallel import ExpertParallel
from moe_gemm.integrations.transformers import adapters, dispatch, forward, selection
from moe_gemm.nn import MoEExperts, MoELayer, Router
from moe_gemm.ops.call import on_meta
from moe_gemm.runtime import kernel
from moe_gemm.runtime.device import Device, get_device
from moe_gemm.workloads import Workload, router_kernels

# The combine has a kernel for each even k up to 10, and the last one serves every larger k. The few-token kernel's
# blocks follow from the number of slots, which these reach from one up.
_EVERY_TOP_K = (1, 2, 4, 6, 8, 10)
_BOUNDED = {"max_rows": MAX_EXTENT}  # Behind a dispatcher, each call gets a bound of its own.
_Feed = tuple[int, int]  # How many ranks send a layer tokens, and one in how many of their slots it expects.


def warmup(module: nn.Module, *, max_tokens: int | None = None, training: bool = False) -> None:
    """Compiles, in parallel, and loads every kernel that a module's experts and routers can need.

    It runs nothing and changes nothing in the module. For a module on the CPU there is nothing to do.

    Args:
        module: any module that holds a `MoEExperts`, or a transformers model that runs on moe_gemm.
        max_tokens: leaves out the kernels that only larger calls need.
        training: adds the backward pass.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module is a {type(module).__name__}; it must be a torch.nn.Module")
    check_count("max_tokens", max_tokens)
    layers, routers = (
        list(_layers(module, None, (1, 1))),
        [each for each in module.modules() if isinstance(each, Router)],
    )
    if not layers and not routers:
        raise ValueError(
            f"{type(module).__name__} has no experts that run on moe_gemm; "
            'a transformers model needs experts_implementation="moe_gemm" first'
        )
    needed: dict[Device, set[kernel.Kernel]] = collections.defaultdict(set)
    seen = set()
    for arguments, weight, top_k, (ranks, share) in layers:
        if (gpu := _gpu_of(weight)) is None:
            continue
        for dtype in _dtypes(module, weight):
            # Without a router to say what k is, any k up to the number of experts may come.
            last = Workload(arguments, dtype, top_k or max(len(weight), _EVERY_TOP_K[-1]), share)
            if (form := (gpu, last.form, ranks)) not in seen:
                seen.add(form)
                needed[gpu] |= last.kernels(gpu, max_tokens and ranks * max_tokens, training)
                for other in () if top_k else _EVERY_TOP_K[:-1]:
                    needed[gpu] |= Workload(arguments, dtype, other, share).kernels(gpu, MOST_TOKENS, training)
    for router in routers:
        if (gpu := _gpu_of(router.weight)) is not None:
            needed[gpu] |= router_kernels(gpu, router.rule, _logit_dtypes(module, router))
    for router, experts in [(each.router, each.experts) for each in module.modules() if isinstance(each, MoELayer)]:
        if type(experts) is MoEExperts and (gpu := _gpu_of(experts.w_out)) is not None:
            logit_dtypes, biased = _logit_dtypes(module, router), router.selection_bias is not None
            for dtype in _dtypes(module, experts.w_out):
                workload = Workload(experts.arguments(), dtype, router.top_k)
                needed[gpu] |= workload.ranking_kernels(gpu, router.rule, logit_dtypes, biased)
    for gpu, kernels in needed.items():
        kernel.load(kernels, gpu)
        error_record(gpu)


def _layers(
    module: Any, top_k: int | None, feed: _Feed
) -> Iterator[tuple[dict[str, Any], torch.Tensor, int | None, _Feed]]:
    """Each layer's keywords of `moe_experts`, its `w_out`, its k if a router shows it, and what feeds it."""
    if isinstance(module, MoEExperts):
        arguments = module.arguments()
        for name in (
            ("w_in", "w_out") if module.accumulate_main_grad and not isinstance(arguments["w_in"], Operand) else ()
        ):
            arguments[f"{name}_main_grad"] = pytree.tree_map(lambda w: on_meta(w, torch.float32), arguments[name])
        yield arguments, module.w_out, top_k, feed
        if top_k is None and module.expert_map is not None and len(module.expert_map) > module.num_experts:
            yield arguments, module.w_out, len(module.expert_map), feed  # A token may choose every global id.
    elif loras := adapters.active_loras(module):
        for arguments, weight, k, fed in _layers(module.get_base_layer(), top_k, feed):
            yield arguments, weight, k, fed  # For `disable_adapter`, and for merged adapters.
            yield arguments | loras, weight, k, fed
    elif _runs_on_moe_gemm(module) and not hasattr(module, "quantized"):
        bound = _BOUNDED if dispatch.feeds(module) else {}
        yield forward.arguments_of(module) | bound, module.down_proj, None, (1, 1)
    else:
        if isinstance(module, ExpertParallel):
            ranks = module.num_experts // module.local_experts.num_experts
            feed = ranks, 1 if module.max_tokens is None else ranks  # A dispatcher counts the live slots of each call.
            for arguments, weight, k, _ in _layers(module.local_experts, top_k, feed):
                yield arguments | ({} if module.dispatcher is None else _BOUNDED), weight, k, feed
            return
        for name, child in module.named_children():
            routed = isinstance(module, MoELayer) and name == "experts"
            yield from _layers(child, module.router.top_k if routed else top_k, feed)


def _runs_on_moe_gemm(module: Any) -> bool:
    return selection.dispatches(module) and selection.is_chosen(module.config)


def _gpu_of(weight: torch.Tensor) -> Device | None:
    """An offloaded weight is on the meta device between calls, and runs on the current GPU."""
    if weight.is_meta and torch.cuda.is_available():
        return get_device(torch.cuda.current_device())
    return get_device(weight.get_device()) if weight.is_cuda else None


def _logit_dtypes(module: nn.Module, router: Router) -> set[torch.dtype]:
    return {torch.float32} if router.fp32_logits else {router.weight.dtype, *_dtypes(module, router.weight)}


def _dtypes(module: nn.Module, weight: torch.Tensor) -> set[torch.dtype]:
    """What a layer may compute in. FP8 and FP32 weights do not say, so the rest of the module is asked."""
    dtypes = {weight.dtype} & {*NARROW_DTYPES}
    if torch.is_autocast_enabled("cuda"):
        return dtypes | {torch.get_autocast_dtype("cuda")}
    return dtypes or {parameter.dtype for parameter in module.parameters()} & {*NARROW_DTYPES} or {*NARROW_DTYPES}
