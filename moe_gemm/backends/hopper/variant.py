"""Describes a variant of the Hopper kernel, and turns the description into hopper.cu's `Config`."""

import functools
from dataclasses import dataclass
from typing import Literal

import torch

from moe_gemm.backends.structs import ELEMENTS
from moe_gemm.runtime.kernel import Kernel

PANEL_ROWS = 64
LINE_BYTES = 128
_MOST_SHARED_BYTES = 227 * 1024
_STORE_BUFFERS = 2
_BARRIER_BYTES = 1024

Operand = Literal["None", "A", "B"]
Gate = Literal["None", "Split", "Interleaved"]
Promotion = Literal["None", "Plain", "Scaled"]


@dataclass(frozen=True)
class Tile:
    """How a GEMM is cut up. A is the weights and B the tokens, except in wgrad."""

    consumers: int  # warpgroups
    atoms: int  # panels of A per warpgroup
    width: int  # the most rows of B in a block's tile
    multicast: Operand = "None"  # the operand that a cluster of two blocks shares
    width_step: int = 16  # MMA widths are its multiples, and each one adds compile time

    @property
    def cluster(self) -> int:
        return 1 if self.multicast == "None" else 2

    @property
    def rows(self) -> int:
        """The most rows of B in a cluster's tile."""
        return self.width * (2 if self.multicast == "A" else 1)

    @property
    def cols(self) -> int:
        """The rows of A in a cluster's tile."""
        return self.consumers * self.atoms * PANEL_ROWS * (2 if self.multicast == "B" else 1)

    @property
    def box_rows(self) -> int:
        """The rows of B in one TMA copy: fewer read less past a group's end, but take more instructions."""
        return 32 if self.width % 32 == 0 and self.width > 64 else 16


@dataclass(frozen=True)
class Job:
    """What a GEMM does, whatever its tile. The values are the names in the kernels' params.cuh."""

    element: torch.dtype
    output: torch.dtype
    epilogue: Literal["PlainEpilogue", "LinearEpilogue", "ActivationEpilogue", "QuantizingEpilogue", "BackwardEpilogue"]
    ragged: Literal["Rows", "Depth"] = "Rows"
    major_a: Literal["K", "MN"] = "K"
    gathered: Operand = "None"
    gate: Gate = "None"
    activation: str = "void"
    promotion: Promotion = "None"

    @property
    def store_lines(self) -> int:
        """The lines of a staging buffer. Block scales need some of that room."""
        return 32 if self.promotion == "Scaled" else 64


@functools.cache
def kernel(job: Job, tile: Tile) -> Kernel:
    stage_bytes = (tile.consumers * tile.atoms * PANEL_ROWS + tile.width) * LINE_BYTES
    other_bytes = tile.consumers * _STORE_BUFFERS * job.store_lines * LINE_BYTES + _BARRIER_BYTES
    if job.promotion == "Scaled":
        slot_bytes = 4 * (tile.width + 16)  # ScaleSlot; there are four more of them than stages
        stage_bytes, other_bytes = stage_bytes + slot_bytes, other_bytes + 4 * slot_bytes
    stages = (_MOST_SHARED_BYTES - other_bytes) // stage_bytes
    shared_bytes = -(-(stages * stage_bytes + other_bytes) // 1024) * 1024  # the struct's alignment
    macros: dict[str, str | int] = {
        "ELEMENT": ELEMENTS[job.element],
        "OUTPUT": ELEMENTS[job.output],
        "ACTIVATION": job.activation,
        "EPILOGUE": job.epilogue,
        "RAGGED": job.ragged,
        "MAJOR_A": job.major_a,
        "MAJOR_B": "K" if job.ragged == "Rows" else "MN",
        "GATHERED": job.gathered,
        "GATE": job.gate,
        "PROMOTION": job.promotion,
        "MULTICAST": tile.multicast,
        "CLUSTERED": tile.cluster - 1,
        "CONSUMERS": tile.consumers,
        "ATOMS": tile.atoms,
        "WIDTH": tile.width,
        "WIDTH_STEP": tile.width_step,
        "BOX_ROWS": tile.box_rows,
        "STAGES": stages,
        "STORE_LINES": job.store_lines,
        "SHARED_BYTES": shared_bytes,
    }
    return Kernel("hopper.cu", "hopper_gemm", tuple(macros.items()), 128 * (1 + tile.consumers), shared_bytes)
