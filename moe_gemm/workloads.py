"""Finds the kernels that a layer needs at every token count, by planning its calls. It needs no GPU."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from moe_gemm.activation import Activation
from moe_gemm.backends import few_tokens
from moe_gemm.backends.choice import choose
from moe_gemm.formats.base import Operand
from moe_gemm.groups import MAX_EXTENT, Form
from moe_gemm.lora import LoRA
from moe_gemm.ops.call import Call, Planner, kernels_of, on_meta, plan
from moe_gemm.ops.experts import layer_call
from moe_gemm.ops.layer_ops import fused
from moe_gemm.ops.quantize import quantize_call
from moe_gemm.ops.routed import routed_call
from moe_gemm.ops.router import RoutingRule, route_call
from moe_gemm.runtime.device import Device
from moe_gemm.runtime.kernel import Kernel
from moe_gemm.weights import LayerWeights, checked_weights

_DENSE_TOKENS = 2**17  # This is far past the last change of tile.


def token_counts(most: int) -> Iterator[int]:
    """From 0 to `most`: every small count, then steps of under 2%. A kernel serves a far wider range than that."""
    tokens = 0
    while tokens < most:
        yield tokens
        tokens += 1 + tokens // 64 if tokens < _DENSE_TOKENS else tokens
    yield most


def _empty(*shape: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _stand_in(name: str, value: Any, dtype: torch.dtype) -> Any:
    """An argument with meta tensors in it, and with plain weights and biases cast as autocast would."""
    if isinstance(value, tuple):
        return tuple(_stand_in(name, part, dtype) for part in value)
    if isinstance(value, Operand):
        return Operand(value.format, **{key: _stand_in("stored", t, dtype) for key, t in value.fields().items()})
    if isinstance(value, LoRA):
        return LoRA(on_meta(value.a), on_meta(value.b))
    if not isinstance(value, torch.Tensor):
        return value
    casts = name in ("w_in", "w_out", "w_in_bias", "w_out_bias") and value.element_size() > 1
    return on_meta(value, dtype if casts else None)


class Workload:
    """One layer's calls.

    Args:
        arguments: keywords of `moe_experts`, with the weights. Only the tensors' layouts are read.
        dtype: that of the rows.
        top_k: None for `grouped_experts`, for which a token is a row.
        live_share: one in this many slots is expected to be live, as under expert parallelism.
    """

    def __init__(
        self, arguments: Mapping[str, Any], dtype: torch.dtype, top_k: int | None, live_share: int = 1
    ) -> None:
        given = {name: _stand_in(name, value, dtype) for name, value in arguments.items()}
        self.layer = checked_weights(given["w_in"], given["w_out"], given)
        self.top_k, self._live_share, self._dtype = top_k, live_share, dtype
        self._max_rows: int | None = given.get("max_rows")
        self._settings = {name: bool(given.get(name)) for name in ("fast_accum", "weights_on_input", "batch_invariant")}
        self._settings |= {"dtype": dtype, "num_sms": given.get("num_sms"), "form": int(Form.SIZES), "capacity": 0}  # type: ignore[dict-item]

    @property
    def form(self) -> str:
        """Equal for workloads that need the same kernels."""
        tensors = {**self.layer.tensors, **self.layer.lora_factors}
        layouts = {name: (t.shape, t.stride(), t.dtype, t.data_ptr() % 16) for name, t in tensors.items()}
        activation = getattr(self.layer.activation, "name", None), self.layer.interleaved, self.layer.format.name
        return repr((layouts, activation, self._settings, self.top_k, self._live_share, self._max_rows))

    def kernels(self, gpu: Device, max_tokens: int | None, training: bool) -> set[Kernel]:
        """Training includes evaluation, for which 4-bit weights have kernels of their own."""
        planners = [Planner(gpu, training), *[Planner(gpu, False)] * (training and self.layer.format.bits == 4)]
        for tokens in token_counts(min(max_tokens or MAX_EXTENT, MAX_EXTENT // (self.top_k or 1))):
            for planner in planners:
                self.plan(planner, tokens)
        return {kernel for planner in planners for kernel in planner.kernels}

    def plan(self, planner: Planner, tokens: int) -> None:
        layer, (count, hidden_size, width), rows = self.layer, self.layer.shape, tokens * (self.top_k or 1)
        settings: dict[str, Any] = self._settings | {"expected_rows": max(1, rows // self._live_share)}
        inputs = {"x": _empty(rows, hidden_size, dtype=settings["dtype"]), "m_sizes": _empty(count, dtype=torch.int32)}
        slots = {"topk_ids": torch.int32, "topk_weights": torch.float32}
        routed = {"x": inputs["x"][:tokens]} | {k: _empty(tokens, self.top_k or 0, dtype=t) for k, t in slots.items()}
        is_named = isinstance(layer.activation, Activation)
        # Both paths are planned, because a k that is not known here, or a gradient, can send a call down either.
        if is_named and few_tokens.can_run(layer, routed, settings, planner.gpu):
            planner.kernels |= kernels_of(plan(fused(layer, routed, settings | {"few_tokens": True}), planner.gpu))
        settings["few_tokens"] = False
        if not rows or not is_named or choose(planner.gpu, layer) is None:
            # Of an unfused layer only the GEMMs are our kernels, and they are those of grouped rows.
            layer = dataclasses.replace(layer, activation=lambda values: _empty(rows, width, dtype=values.dtype))
        elif self.top_k is not None:
            inputs = routed
        self._plan(planner, layer, inputs, settings)
        if self._max_rows is not None and rows > 1 and "topk_ids" in inputs:
            self._plan(planner, layer, inputs, settings | {"max_rows": min(self._max_rows, rows - 1)})
        if layer.format.rows is not None and not layer.loras:  # Rows may arrive quantised, as `ExpertParallel`'s do.
            values, scale = planner(quantize_call(inputs["x"], layer.format.rows))
            self._plan(planner, layer, inputs | {"x": values, "x_scale": scale}, settings)

    def ranking_kernels(
        self, gpu: Device, rule: RoutingRule, dtypes: Iterable[torch.dtype], biased: bool
    ) -> set[Kernel]:
        """Those of a `MoELayer` at one token, for logits of these dtypes, with or without a selection bias."""
        planner, layer = Planner(gpu, training=False), self.layer
        if isinstance(layer.activation, Activation) and choose(gpu, layer) is not None:
            x = _empty(1, layer.shape[1], dtype=self._dtype)
            experts = fused(layer, {"x": x}, self._settings | {"expected_rows": None, "few_tokens": True})
            bias = _empty(rule.num_experts, dtype=torch.float32) if biased else None
            for dtype in dtypes:
                routing = route_call(_empty(1, rule.num_experts, dtype=dtype), rule, selection_bias=bias)
                planner(routed_call(routing, experts))
        # Whatever else the call may launch, `kernels` and `router_kernels` have found.
        return {kernel for kernel in planner.kernels if kernel.entry == "few_tokens"}

    def _plan(self, planner: Planner, layer: LayerWeights, inputs: dict[str, Any], settings: dict[str, Any]) -> None:
        if isinstance(call := layer_call(layer, inputs, settings, planner.gpu, planner), Call):
            planner(call)


def router_kernels(gpu: Device, rule: RoutingRule, dtypes: Iterable[torch.dtype]) -> set[Kernel]:
    """The kernels for logits of these dtypes. One serves every token count."""
    planner = Planner(gpu, training=False)
    for dtype in dtypes:
        planner(route_call(_empty(1, rule.num_experts, dtype=dtype), rule))
    return planner.kernels
