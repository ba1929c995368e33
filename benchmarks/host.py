"""Times what a warm eager call without gradients costs the host, beside torch's `grouped_mm`."""

import statistics
import time
from collections.abc import Callable

import torch
from torch.nn import functional

import moe_gemm
from benchmarks import workloads

_CALLS = 100  # few enough that the launch queue never fills and makes the host wait


def microseconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(_CALLS):
        call()
    return (time.perf_counter() - start) / _CALLS * 1e6


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("this needs a GPU")
    device, model = torch.device("cuda"), workloads.GRANITE
    (w_in, w_out), sizes = workloads.random_experts(model, device), workloads.routed_sizes(model, 1, device)[0]
    x, ends, w_t = workloads.random_rows(model.top_k, model.hidden, device), sizes.cumsum(0).int(), w_in.mT
    token = (x[:1], workloads.routed_ids(model, 1, device)[0], workloads.random_topk_weights(model, 1, device))
    out = moe_gemm.grouped_gemm(x, w_in, sizes)
    calls: dict[str, Callable[[], object]] = {
        "torch grouped_mm": lambda: functional.grouped_mm(x, w_t, offs=ends),
        "grouped_gemm": lambda: moe_gemm.grouped_gemm(x, w_in, sizes),
        "grouped_gemm(out=)": lambda: moe_gemm.grouped_gemm(x, w_in, sizes, out=out),
        "grouped_mm": lambda: moe_gemm.grouped_mm(x, w_t, offs=ends),
        "moe_experts": lambda: moe_gemm.moe_experts(*token, w_in, w_out),
    }
    rounds = [[microseconds(call) for call in calls.values()] for _ in range(9)]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    for name, median in zip(calls, medians, strict=True):
        print(f"{name:<20}{median:7.1f} µs{median / medians[0]:7.2f} of torch's")


if __name__ == "__main__":
    main()
