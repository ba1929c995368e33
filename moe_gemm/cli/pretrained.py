"""Builds the expert layers of a transformers model from its configuration, with no weights."""

from pathlib import Path
from typing import Any

import torch

from moe_gemm.activation import Activation
from moe_gemm.backends.fp8 import FP8
from moe_gemm.cli.workloads import Workload
from moe_gemm.integrations import transformers as integration
from moe_gemm.integrations.transformers import forward, guards

_TOP_K_NAMES = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")


def _build(config: Any, dtype: torch.dtype) -> Any:
    import transformers
    from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

    with torch.device("meta"):
        model = transformers.AutoModel.from_config(
            config, dtype=dtype, experts_implementation=integration.NAME, trust_remote_code=False
        )
    # A model in any other format reaches moe_gemm only once it is dequantised.
    stored = getattr(config, "quantization_config", None) or {}
    if stored.get("quant_method") == "fp8":
        replace_with_fp8_linear(model, quantization_config=transformers.FineGrainedFP8Config.from_dict(stored))
    return model


def _top_k(config: Any) -> int:
    for name in _TOP_K_NAMES:
        if isinstance(top_k := getattr(config, name, None), int):
            return top_k
    raise ValueError(f"the {config.model_type} configuration does not say how many experts a token uses; pass --top-k")


def _form(experts: Any) -> tuple[object, ...]:
    """Equal for modules that need the same kernels."""
    layer = forward.layer_of(experts)
    fused = layer["activation"] if isinstance(layer["activation"], Activation) else None
    return type(experts), fused, *((parameter.shape, parameter.dtype) for parameter in experts.parameters())


def workloads(path: Path, dtype: torch.dtype | None, quantization: str | None, top_k: int | None) -> list[Workload]:
    """One for each different layer of the model that `path`, a config.json or its folder, describes."""
    file = path / "config.json" if path.is_dir() else path
    if not file.is_file():
        raise ValueError(f"{file} does not exist; give the path of a downloaded config.json, or of its folder")
    integration.register()
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(file, local_files_only=True, trust_remote_code=False)
    dtype = dtype or (torch.float16 if config.dtype == torch.float16 else torch.bfloat16)
    model = _build(config, dtype)
    modules = {_form(module): module for module in model.modules() if guards.dispatches(module)}.values()
    if not modules:
        raise ValueError(f"{file} describes a {config.model_type} model, which has no routed experts to compile for")
    found = []
    for module in modules:
        w_out = forward.layer_of(module)["w_out"]
        fp8 = quantization is not None or w_out.dtype == FP8
        found.append(Workload(module, w_out.shape[1], top_k or _top_k(module.config), dtype, fp8))
    if quantization is not None:
        integration.quantize_experts(model, quantization)
    return found
