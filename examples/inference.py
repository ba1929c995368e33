"""Capture an MoE layer once, replay it on changing inputs, and compare its results and latency with eager calls."""

import argparse
import statistics
import time
from collections.abc import Callable

import torch

from moe_gemm import MoEExperts, MoELayer, Router
from moe_gemm.graphs import capture


def build_layer(device: torch.device) -> MoELayer:
    """Random weights in the shape of a Qwen3-30B-A3B layer; on the CPU, a much smaller one."""
    experts, hidden, intermediate, top_k = (128, 2048, 768, 8) if device.type == "cuda" else (16, 256, 128, 4)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    return MoELayer(
        Router(experts, hidden, top_k, device=device, dtype=dtype),
        MoEExperts(experts, hidden, intermediate, device=device, dtype=dtype),
    )


def microseconds_per_call(function: Callable[[torch.Tensor], object], batches: torch.Tensor) -> float:
    """Wall-clock time, host work included: the median of five passes over the batches."""
    inputs = batches.unbind()
    synchronize = torch.cuda.synchronize if batches.is_cuda else torch.cpu.synchronize
    passes = []
    for _ in range(5):
        synchronize()
        start = time.perf_counter()
        for x in inputs:
            function(x)
        synchronize()
        passes.append((time.perf_counter() - start) / len(inputs) * 1e6)
    return statistics.median(passes)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 128], help="the batch sizes to run")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", choices=["cuda", "cpu"])
    args = parser.parse_args()
    if min(args.tokens) < 1:
        parser.error(f"--tokens has {min(args.tokens)}; every batch size must be at least 1")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device is cuda, but torch finds no GPU; pass --device cpu")

    device = torch.device(args.device)
    if device.type == "cuda":
        print(f"Running on {torch.cuda.get_device_name(device)}. The first run compiles the kernels.")
    else:
        print("Running on the CPU back end. There is no graph here, so a replay is an eager call.")
    torch.manual_seed(0)
    layer = build_layer(device)
    print(layer)

    print(f"\n{'tokens':>6} {'eager (us)':>12} {'replay (us)':>12}")
    for tokens in args.tokens:
        # Every batch routes differently. The graph is recorded on the first and is right for them all.
        count = 32 if device.type == "cuda" else 4
        batches = layer.router.weight.new_empty(count, tokens, layer.router.hidden_size).normal_()
        replay = capture(layer, batches[0])
        if not all(torch.equal(replay(x), layer(x)) for x in batches):
            raise SystemExit(f"At {tokens} tokens a replay differs from the eager result.")
        eager_time, replay_time = microseconds_per_call(layer, batches), microseconds_per_call(replay, batches)
        print(f"{tokens:>6} {eager_time:>12.1f} {replay_time:>12.1f}")
    print("Every replay matches the eager result, bit for bit.")


if __name__ == "__main__":
    main()
