"""Capture contenders as CUDA graphs and time them against each other: `race(capture(calls, count))`."""

import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

Output = torch.Tensor | tuple[torch.Tensor, ...]
Call = Callable[[int], Output]
"""A contender: given `i`, it runs once on the i-th routing."""


@dataclass(frozen=True)
class Captured:
    """A graph of `call(0)` to `call(count - 1)`. After a replay, `output` is the last call's result."""

    graph: torch.cuda.CUDAGraph
    count: int
    output: Output
    # A graph holds raw addresses, so the closure that owns its inputs has to live as long as it does.
    call: Call


def capture(calls: Mapping[str, Call], count: int) -> dict[str, Captured]:
    """Warm each contender up, capture `count` calls of it as one graph, and replay that once."""
    return {name: _capture_one(call, count) for name, call in calls.items()}


def race(contenders: Mapping[str, Captured], rounds: int = 6) -> dict[str, float]:
    """Median microseconds per call of each contender."""
    names = list(contenders)
    times: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        # Clocks sag under the power limit, so no contender may always go first.
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            times[name].append(_microseconds_per_call(contenders[name]))
    return {name: statistics.median(values) for name, values in times.items()}


def _capture_one(call: Call, count: int) -> Captured:
    call(0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for i in range(count):
            output = call(i)
    graph.replay()
    return Captured(graph, count, output, call)


def _microseconds_per_call(contender: Captured) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    # The untimed replay keeps the GPU busy while the host launches the timed one, and evicts the last contender's
    # data from L2.
    contender.graph.replay()
    start.record()
    contender.graph.replay()
    end.record()
    end.synchronize()
    return 1000 * float(start.elapsed_time(end)) / contender.count
