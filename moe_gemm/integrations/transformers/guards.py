"""Refuses models that would accept our name and then never call us.

transformers checks that an experts implementation exists, not that a model's experts look it up, and it offers no hook
for a back end to check. So three of its methods are wrapped. They act only when our name is asked for.
"""

import functools
from typing import Any

from torch import nn

NAME = "moe_gemm"


def dispatches(module: nn.Module) -> bool:
    """Whether its class has `@use_experts_implementation`, which sets these."""
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


def _check_reachable(model: nn.Module) -> None:
    if any(dispatches(module) for module in model.modules()):
        return
    # A model without experts passes: a vision tower inherits the name from the model that holds it.
    for path, module in model.named_modules():
        # Doge keeps its experts in embedding tables, so only the name of the block shows them.
        if path.rpartition(".")[2] == "experts" or type(module).__name__.endswith(("Experts", "MoE")):
            raise ValueError(
                f"{type(model).__name__} cannot use experts_implementation={NAME!r}: its {path} is a "
                f"{type(module).__name__}, which does not go through transformers' experts registry. Leave the option "
                "out, dequantise the model if it is quantised, or wrap its weights with MoEExperts.from_weights"
            )


def _check_switched(model: nn.Module) -> None:
    configs: list[Any] = [module.config for module in model.modules() if dispatches(module)]
    if configs and all(config._experts_implementation != NAME for config in configs):
        raise ValueError(
            f"transformers left the experts of {type(model).__name__} on {configs[0]._experts_implementation!r}; "
            f"pass experts_implementation={NAME!r} when loading the model instead"
        )


def _check_if_chosen(model: Any) -> None:
    if getattr(model.config, "_experts_implementation", None) == NAME:
        _check_reachable(model)


def install() -> None:
    from transformers import PreTrainedModel
    from transformers.quantizers import HfQuantizer

    post_init = PreTrainedModel.post_init
    preprocess_model = HfQuantizer.preprocess_model
    set_experts_implementation = PreTrainedModel.set_experts_implementation

    @functools.wraps(post_init)
    def checked_post_init(self: Any, *args: Any, **kwargs: Any) -> Any:
        _check_if_chosen(self)
        return post_init(self, *args, **kwargs)

    # A quantiser swaps modules once the model is built, as MXFP4 does with gpt-oss's experts.
    @functools.wraps(preprocess_model)
    def checked_preprocess_model(self: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        result = preprocess_model(self, model, *args, **kwargs)
        _check_if_chosen(model)
        return result

    @functools.wraps(set_experts_implementation)
    def checked_set_experts_implementation(self: Any, experts_implementation: Any) -> None:
        by_config = isinstance(experts_implementation, dict)
        if NAME in (experts_implementation.values() if by_config else [experts_implementation]):
            _check_reachable(self)
        set_experts_implementation(self, experts_implementation)
        if experts_implementation == NAME:
            _check_switched(self)

    PreTrainedModel.post_init = checked_post_init
    HfQuantizer.preprocess_model = checked_preprocess_model
    PreTrainedModel.set_experts_implementation = checked_set_experts_implementation
