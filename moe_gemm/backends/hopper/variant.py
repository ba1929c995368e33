"""Describes a variant of the Hopper kernel, and turns the description into hopper.cu's `Config`."""

import functools
from dataclasses import dataclass
from typing import Literal

import torch

from moe_gemm.backends.structs import ELEMENTS
from moe_gemm.runtime.kernel import Kernel

PANEL_ROWS = 64
LINE_BYTES = 128
_SM_SHARED_BYTES = 228 * 1024
_RESERVED_BYTES = 1024  # per block, by the driver
_BARRIER_BYTES = 1024

Operand = Literal["None", "A", "B"]


@dataclass(frozen=True)
class Tile:
    """How a GEMM is cut up. A is the weights and B the tokens, except in wgrad."""

    consumers: int  # warpgroups
    atoms: int  # panels of A per warpgroup
    width: int  # the most rows of B in a block's tile
    multicast: Operand = "None"  # the operand that a cluster of two blocks shares
    width_step: int = 16
    box_rows: int = 32
    store_buffers: int = 2
    blocks_per_sm: int = 1
    max_stages: int = 24
    # Run-time choices:
    band: int = 8
    a_hint: str = "normal"
    b_hint: str = "normal"
    lead: int = 4
    release_late: bool = False
    early: bool = True
    grid_per_sm: int = 1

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
    def store_lines(self) -> int:
        return min(self.width, 64)


@dataclass(frozen=True)
class Job:
    """What a GEMM does, whatever its tile. The values are the names in the kernels' params.cuh."""

    element: torch.dtype
    output: torch.dtype
    epilogue: Literal["PlainEpilogue", "LinearEpilogue", "ActivationEpilogue", "BackwardEpilogue"]
    ragged: Literal["Rows", "Depth"] = "Rows"
    major_a: Literal["K", "MN"] = "K"
    gathered: Operand = "None"
    gate: Literal["None", "Split", "Interleaved"] = "None"
    activation: str = "void"


@functools.cache
def kernel(job: Job, tile: Tile) -> Kernel:
    stage_bytes = (tile.consumers * tile.atoms * PANEL_ROWS + tile.width) * LINE_BYTES
    other_bytes = tile.consumers * tile.store_buffers * tile.store_lines * LINE_BYTES + _BARRIER_BYTES
    room = _SM_SHARED_BYTES // tile.blocks_per_sm - _RESERVED_BYTES - other_bytes
    stages = min(tile.max_stages, room // stage_bytes)
    shared_bytes = stages * stage_bytes + other_bytes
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
        "MULTICAST": tile.multicast,
        "CLUSTERED": tile.cluster - 1,
        "CONSUMERS": tile.consumers,
        "ATOMS": tile.atoms,
        "WIDTH": tile.width,
        "WIDTH_STEP": tile.width_step,
        "BOX_ROWS": tile.box_rows,
        "STAGES": stages,
        "STORE_BUFFERS": tile.store_buffers,
        "STORE_LINES": tile.store_lines,
        "BLOCKS_PER_SM": tile.blocks_per_sm,
        "SHARED_BYTES": shared_bytes,
    }
    return Kernel("hopper.cu", "hopper_gemm", tuple(macros.items()), 128 * (1 + tile.consumers), shared_bytes)
