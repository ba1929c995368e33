"""Times what a warm eager call without gradients costs the host, beside torch's `grouped_mm`."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch
from torch.nn import functional

import moe_gemm
from benchmarks import workloads
from moe_gemm.backends.fp8 import ROW_BLOCK, WEIGHT_BLOCK

_LAYERS = 2  # they take turns, so that every argument's address changes from call to call
_TURNS = 50  # few enough that the launch queue never fills and makes the host wait

Call = Callable[[], object]


def microseconds(calls: Sequence[Call]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(_TURNS):
        for call in calls:
            call()
    return (time.perf_counter() - start) / (_TURNS * len(calls)) * 1e6


def layer_calls(model: workloads.Model, device: torch.device) -> dict[str, Call]:
    """Each kind of call for one token, on tensors of their own."""
    (w_in, w_out), sizes = workloads.random_experts(model, device), workloads.routed_sizes(model, 1, device)[0]
    x, ends, w_t = workloads.random_rows(model.top_k, model.hidden, device), sizes.cumsum(0).int(), w_in.mT
    token = (x[:1], workloads.routed_ids(model, 1, device)[0], workloads.random_topk_weights(model, 1, device))
    out = moe_gemm.grouped_gemm(x, w_in, sizes)
    x8, x_scale = moe_gemm.quantize_fp8(x, block=ROW_BLOCK)
    (w_in8, w_in_scale), (w_out8, w_out_scale) = (moe_gemm.quantize_fp8(w, block=WEIGHT_BLOCK) for w in (w_in, w_out))
    module = moe_gemm.MoEExperts.from_weights(w_in, w_out).requires_grad_(False)
    router = moe_gemm.Router(model.experts, model.hidden, model.top_k, device=device, dtype=x.dtype)
    layer = moe_gemm.MoELayer(router, module).requires_grad_(False)
    return {
        "torch grouped_mm": lambda: functional.grouped_mm(x, w_t, offs=ends),
        "grouped_gemm": lambda: moe_gemm.grouped_gemm(x, w_in, sizes),
        "grouped_gemm(out=)": lambda: moe_gemm.grouped_gemm(x, w_in, sizes, out=out),
        "grouped_gemm_dgrad": lambda: moe_gemm.grouped_gemm_dgrad(out, w_in, sizes),
        "grouped_gemm_wgrad": lambda: moe_gemm.grouped_gemm_wgrad(out, x, sizes),
        "grouped_gemm_fp8": lambda: moe_gemm.grouped_gemm_fp8(x8, w_in8, x_scale, w_in_scale, sizes),
        "grouped_mm": lambda: moe_gemm.grouped_mm(x, w_t, offs=ends),
        "grouped_experts": lambda: moe_gemm.grouped_experts(x, w_in, w_out, sizes),
        "moe_experts": lambda: moe_gemm.moe_experts(*token, w_in, w_out),
        "moe_experts in FP8": lambda: moe_gemm.moe_experts(
            *token, w_in8, w_out8, w_in_scale=w_in_scale, w_out_scale=w_out_scale
        ),
        "MoEExperts": lambda: module(*token),
        "Router": lambda: router(token[0]),
        "MoELayer": lambda: layer(token[0]),
    }


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("this needs a GPU")
    layers = [layer_calls(workloads.GRANITE, torch.device("cuda")) for _ in range(_LAYERS)]
    rounds = [[microseconds([calls[name] for calls in layers]) for name in layers[0]] for _ in range(9)]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    for name, median in zip(layers[0], medians, strict=True):
        print(f"{name:<20}{median:7.1f} µs{median / medians[0]:7.2f} of torch's")


if __name__ == "__main__":
    main()
