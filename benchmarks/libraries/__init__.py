"""Kernel libraries that join the GEMM suites when `--peers` names them. None is a dependency."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType

import torch

from benchmarks.cases import Rival
from benchmarks.libraries import deepgemm, mslk


@dataclass(frozen=True)
class Library:
    """How to import a library, and its adapter for each suite in which it competes."""

    load: Callable[[], ModuleType]
    adapters: Mapping[str, Callable[..., Rival]]
    """Each takes the operands of our call, then the `m_sizes` of every routing."""
    min_tokens: int = 1


LIBRARIES = {
    "mslk": Library(
        mslk.load,
        {
            "gemm": mslk.gemm,
            "dgrad": mslk.dgrad,
            "wgrad": mslk.wgrad,
            "fp8-row": mslk.fp8_row,
            "fp8-block": mslk.fp8_block,
        },
    ),
    # Its weight gradient takes sizes from the host and only adds to FP32, and it has no row-wise FP8.
    "deepgemm": Library(
        deepgemm.load,
        {"gemm": deepgemm.gemm, "dgrad": deepgemm.dgrad, "fp8-block": deepgemm.fp8_block},
        deepgemm.MIN_TOKENS,
    ),
}


def rivals(
    names: Sequence[str], suite: str, tokens: int, operands: Sequence[torch.Tensor], sizes: Sequence[torch.Tensor]
) -> dict[str, Rival]:
    """Those of the named libraries that compete in this case."""
    return {
        name: LIBRARIES[name].adapters[suite](*operands, sizes)
        for name in names
        if suite in LIBRARIES[name].adapters and tokens >= LIBRARIES[name].min_tokens
    }
