"""Registers the adapters under the op names that FBGEMM and MSLK use."""

from collections.abc import Callable
from typing import Any

import torch

from moe_gemm.integrations.fbgemm import dynamic, lists, stacked

_STACKED = "(Tensor X, Tensor W, Tensor M_sizes, Tensor(a!)? out=None, int? num_sms=None) -> Tensor"
_FP8 = "Tensor XQ, Tensor WQ, Tensor x_scale, Tensor w_scale"
_FP8_LISTS = "Tensor[] XQ, Tensor[] WQ, Tensor[] x_scale, Tensor[] w_scale"
_SCHEMAS: dict[Callable[..., Any], str] = {
    stacked.bf16bf16bf16_grouped_stacked: _STACKED,
    stacked.bf16bf16bf16_grouped_grad: _STACKED,
    stacked.bf16bf16bf16_grouped_wgrad: (
        "(Tensor X, Tensor W, Tensor M_sizes, Tensor(a!)? output=None, bool output_accum=False, int? num_sms=None) "
        "-> Tensor"
    ),
    stacked.f8f8bf16_rowwise_grouped_stacked: f"({_FP8}, Tensor M_sizes) -> Tensor",
    stacked.f8f8bf16_groupwise_grouped: f"({_FP8}, Tensor M_sizes) -> Tensor",
    dynamic.bf16bf16bf16_grouped_dynamic: "(Tensor X, Tensor W, Tensor zero_start_index_M) -> Tensor",
    dynamic.f8f8bf16_rowwise_grouped_dynamic: (
        f"({_FP8}, Tensor zero_start_index_M, bool zeroing_output_tensor=True) -> Tensor"
    ),
    lists.bf16bf16bf16_grouped: "(Tensor[] X, Tensor[] W) -> Tensor[]",
    lists.bf16bf16bf16_grouped_cat: "(Tensor[] X, Tensor[] W) -> Tensor",
    lists.f8f8bf16_rowwise_grouped: f"({_FP8_LISTS}) -> Tensor[]",
    lists.f8f8bf16_rowwise_grouped_cat: f"({_FP8_LISTS}) -> Tensor",
}

# Ops are unregistered when their Library is collected.
_installed: dict[str, torch.library.Library] = {}


def install(*namespaces: str) -> None:
    """Registers the grouped GEMMs as `torch.ops.fbgemm.*` and `torch.ops.mslk.*`, or in the namespaces given.

    Calling it again does nothing. If another library holds any of the names, it raises `RuntimeError` and registers
    none. torch allows a name one owner, so that library must not be imported afterwards either.
    """
    for namespace in namespaces:
        if namespace not in ("fbgemm", "mslk"):
            raise ValueError(f"the namespace is {namespace!r}; it must be 'fbgemm' or 'mslk'")
    wanted = [namespace for namespace in dict.fromkeys(namespaces or ("fbgemm", "mslk")) if namespace not in _installed]
    for namespace in wanted:
        for function in _SCHEMAS:
            if hasattr(getattr(torch.ops, namespace), function.__name__):
                raise RuntimeError(
                    f"torch.ops.{namespace}.{function.__name__} is already registered, probably by the real "
                    f"{namespace.upper()}, so nothing was installed. Do not import that library, or call the "
                    "functions of the same names in moe_gemm.integrations.fbgemm"
                )
    for namespace in wanted:
        library = _installed[namespace] = torch.library.Library(namespace, "FRAGMENT")
        for function, schema in _SCHEMAS.items():
            name = library.define(function.__name__ + schema)
            # Tracers see through to the native ops, so these need no fake kernels of their own.
            library.impl(name, function, "CompositeImplicitAutograd")
