"""One comparison between moe_gemm and its peers: check that they agree, then time them."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from benchmarks.harness import Call, Output, capture, race

OURS = "moe_gemm"


@dataclass(frozen=True)
class Case:
    """Contenders that compute the same thing, each on `count` routings."""

    name: str
    tokens: int
    count: int
    ours: Call
    peers: Mapping[str, Call]
    tolerance: float
    """The largest relative difference allowed between a row of ours and the same row of a peer's."""
    extras: Callable[[], dict[str, float]] = dict
    """Measures what the case reports besides time."""


@dataclass(frozen=True)
class Result:
    """Microseconds per call, by contender, for each run of a case."""

    name: str
    tokens: int
    runs: Sequence[Mapping[str, float]]
    extras: Mapping[str, float] = field(default_factory=dict)

    @property
    def microseconds(self) -> dict[str, float]:
        """Each contender's median over the runs."""
        return {name: statistics.median(run[name] for run in self.runs) for name in self.runs[0]}

    @property
    def speedup(self) -> float:
        """The best peer's time over ours. Clocks drift between runs, so each ratio is taken within one."""
        return statistics.median(min(run[name] for name in run if name != OURS) / run[OURS] for run in self.runs)


class MismatchError(Exception):
    """Our result is not the peer's, so its time would mean nothing."""


def measure(case: Case, runs: int) -> Result:
    """Capture each contender once, check what the graphs compute, and race them `runs` times."""
    graphs = capture({OURS: case.ours, **case.peers}, case.count)
    for peer in case.peers:
        check_agreement(graphs[OURS].output, graphs[peer].output, case.tolerance, peer)
    return Result(case.name, case.tokens, [race(graphs) for _ in range(runs)], case.extras())


def check_agreement(ours: Output, theirs: Output, tolerance: float, peer: str) -> None:
    """Raise `MismatchError` unless every row of every output is within `tolerance` of the peer's."""
    for index, (actual, expected) in enumerate(zip(_as_tuple(ours), _as_tuple(theirs), strict=True)):
        if actual.shape != expected.shape:
            raise MismatchError(f"output {index} is {list(actual.shape)} but {peer}'s is {list(expected.shape)}")
        error = _worst_row_error(actual, expected)
        if not error <= tolerance:  # NaN must fail too.
            raise MismatchError(f"a row of output {index} is {error:.3g} from {peer}'s; the limit is {tolerance:g}")


def _as_tuple(output: Output) -> tuple[torch.Tensor, ...]:
    return output if isinstance(output, tuple) else (output,)


def _worst_row_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    # Nearby values subtract exactly in their own dtype, which spares FP32 copies of gigabytes.
    difference = torch.linalg.vector_norm(actual - expected, dim=-1, dtype=torch.float32)
    size = torch.linalg.vector_norm(expected, dim=-1, dtype=torch.float32)
    return float((difference / size.clamp_min(torch.finfo(torch.float32).tiny)).max())
