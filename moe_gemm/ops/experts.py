"""The expert layer, for routed tokens and for rows that are already grouped."""

from typing import Unpack

import torch

from moe_gemm.activation import Activation
from moe_gemm.backends.choice import preferred_backend, warn_slow_path
from moe_gemm.backends.experts import Experts
from moe_gemm.backends.hopper.layer import can_fuse
from moe_gemm.groups import MAX_EXTENT, Groups
from moe_gemm.ops import checks, fused_layer, plain_layer
from moe_gemm.ops.experts_arguments import Options, TensorOrPair, checked_experts
from moe_gemm.ops.fp8_checks import check_no_grad
from moe_gemm.ops.rows import as_matrix, shaped_like, write_back
from moe_gemm.ops.shortcut import repeated_when_warm

Tensor = torch.Tensor


@repeated_when_warm(Activation)
def moe_experts(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    w_in: TensorOrPair,
    w_out: Tensor,
    *,
    weights_on_input: bool = False,
    **options: Unpack[Options],
) -> Tensor:
    """Sends each token through its k experts and sums their weighted results, without a host sync.

    Args:
        x: [T, H], bfloat16 or float16; on the CPU also float32 or float64; or FP8, with `x_scale`.
        topk_ids: int32 or int64 [T, k]. An id outside [0, E) is skipped and adds exactly zero.
        topk_weights: [T, k], float32 or x's dtype.
        w_in: [E, 2I, H] with the gate rows first, a (gate, up) pair of [E, I, H], or [E, I, H] if ungated.
        w_out: [E, H, I]. Each weight may be contiguous along either of its last two axes.
        weights_on_input: the routing weight scales an expert's input rather than its output.
        **options: see `Options`.

    Returns:
        [T, H].
    """
    x = checks.autocast("x", x)
    checks.check_tensor("x", x, "[T, H]", (None, None), x)
    checks.check_tensor("topk_ids", topk_ids, "[T, k]", (x.shape[0], None), x, checks.INDEX_DTYPES)
    if topk_ids.numel() > MAX_EXTENT:
        raise ValueError(f"topk_ids has {topk_ids.numel()} slots; the limit is {MAX_EXTENT}")
    experts = checked_experts(x, w_in, w_out, weights_on_input, options)
    topk_weights = _checked_weights("topk_weights", topk_weights, "[T, k]", topk_ids.shape, experts)
    out = options.get("out")
    _check_gradients_and_out(out, x, topk_ids, topk_weights, experts)
    if _fuses(x, topk_ids.numel(), experts):
        return fused_layer.run(x, topk_ids, topk_weights, experts, out)
    return plain_layer.routed(x, topk_ids, topk_weights, experts, out)


@repeated_when_warm(Activation)
def grouped_experts(
    x: Tensor,
    w_in: TensorOrPair,
    w_out: Tensor,
    m_sizes: Tensor | Groups,
    *,
    row_weights: Tensor | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Sends the rows of group g through expert g. The weights and options are those of `moe_experts`.

    Args:
        x: [M, H], or [E, capacity, H] with `Groups.from_padded`.
        m_sizes: int32 or int64 [E] row counts on x's device, or a `Groups`.
        row_weights: [M], float32 or x's dtype. It scales each row's result, bias included.

    Returns:
        x's shape. Rows in no group are zero in a fresh result, and untouched in `out`.
    """
    x = checks.autocast("x", x)
    experts = checked_experts(x, w_in, w_out, False, options)
    groups = checks.checked_groups(m_sizes, experts.w_out.shape[0], "x", x)
    if row_weights is not None:
        row_weights = _checked_weights("row_weights", row_weights, "[M]", x.shape[:-1], experts).flatten()
    out = options.get("out")
    _check_gradients_and_out(out, x, groups, row_weights, experts)
    rows, target = as_matrix(x), None if out is None else as_matrix(out)
    run = fused_layer.run if _fuses(x, rows.shape[0], experts) else plain_layer.grouped
    y = run(rows, groups, row_weights, experts, target)
    return shaped_like(y, x) if out is None else write_back(y, out)


def _checked_weights(name: str, weights: Tensor, layout: str, shape: torch.Size, experts: Experts) -> Tensor:
    dtypes = (torch.float32, torch.bfloat16, torch.float16, experts.dtype)
    checks.check_tensor(name, weights, layout, shape, experts.w_out, dtypes)
    # Under autocast they can be of the other 16-bit type, which the kernels do not read.
    return weights if weights.dtype in (torch.float32, experts.dtype) else weights.float()


def _check_gradients_and_out(
    out: Tensor | None, x: Tensor, routing: Tensor | Groups, weights: Tensor | None, experts: Experts
) -> None:
    if out is None and experts.fp8 is None:
        return
    inputs = {"x": x, "the routing weights": weights, "w_out": experts.w_out}
    inputs |= (
        {"m_sizes": routing.values, "starts": routing.starts} if isinstance(routing, Groups) else {"topk_ids": routing}
    )
    inputs |= {"w_in": experts.w_in[0], "w_in's up part": experts.w_in[-1]}
    inputs |= {"w_in_bias": experts.w_in_bias, "w_out_bias": experts.w_out_bias}
    if (fp8 := experts.fp8) is not None:
        inputs |= {"x_scale": fp8.x, "w_in_scale": fp8.w_in[0], "the up scale": fp8.w_in[-1], "w_out_scale": fp8.w_out}
        check_no_grad(*inputs.values())
    if out is not None:
        checks.check_tensor("out", out, "shaped like x", x.shape, x, (experts.dtype,))
        checks.check_out(out, *inputs.values())
        if checks.has_addresses(x):
            checks.check_no_overlap(out, **inputs)


def _fuses(x: Tensor, rows: int, experts: Experts) -> bool:
    if preferred_backend(x.device) != "hopper" or rows == 0 or not isinstance(experts.activation, Activation):
        return False
    if not checks.has_addresses(x):
        return can_fuse(experts)
    if can_fuse(experts) and all(w.data_ptr() % 16 == 0 for w in experts.weights):
        return True
    warn_slow_path(
        "the layer runs unfused; H, I and the weights' strides and storage offsets must be multiples of 8 "
        "(16 in FP8), and a (gate, up) pair must share one orientation"
    )
    return False
