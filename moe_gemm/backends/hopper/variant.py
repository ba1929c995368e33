"""Describes a variant of the Hopper kernel, and turns the description into hopper.cu's `Config`."""

import functools
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from moe_gemm.backends.decoding import SCALE_VECTOR_BYTES, Decoding
from moe_gemm.backends.structs import ELEMENTS
from moe_gemm.formats.base import Format
from moe_gemm.runtime.kernel import Kernel

PANEL_ROWS = 64
LINE_BYTES = 128
STORE_LINES = 64
_MOST_SHARED_BYTES = 227 * 1024
_STORE_BUFFERS = 2
_QUEUE_BYTES = 256
_BARRIER_BYTES = 16  # of a stage, or of a buffer of scales

Side = Literal["None", "A", "B"]
Gate = Literal["None", "Split", "Interleaved"]
Promotion = Literal["None", "Plain", "Scaled"]
MainLoop = Promotion | Literal["Decoded"]  # The last is for 4-bit weights.


@dataclass(frozen=True)
class Tile:
    """How a GEMM is cut up. A is the weights and B the tokens, except in wgrad."""

    consumers: int  # warpgroups
    atoms: int  # panels of A per warpgroup
    width: int  # the most rows of B in a block's tile
    multicast: Side = "None"  # what a cluster of two blocks shares; with "B", some tiles share A instead
    width_step: int = 16  # MMA widths are its multiples, and each one adds compile time
    b_on_m: bool = False  # for block scales: B takes the MMA's 64-row side
    lines: int = 1  # of each row of B in a step; 4-bit weights need 2 or 4, and no others can have them
    splits_k: bool = False  # for 4-bit weights: the warpgroups share their panels, and each takes half of k

    @property
    def cluster(self) -> int:
        return 1 if self.multicast == "None" else 2

    @property
    def panels(self) -> int:
        return self.atoms * (1 if self.splits_k else self.consumers)

    @property
    def decodes(self) -> bool:
        return self.lines > 1

    @property
    def row_bytes_a(self) -> int:
        """The bytes of a row of A in a step."""
        return self.lines * LINE_BYTES // 4 if self.decodes else LINE_BYTES

    @property
    def rows(self) -> int:
        """The most rows of B in a tile of the plan."""
        return self.width * (2 if self.multicast == "A" else 1)

    @property
    def cols(self) -> int:
        """The rows of A in a cluster's tile, if it shares `multicast`."""
        return self.panels * PANEL_ROWS * (2 if self.multicast == "B" else 1)

    @property
    def box_rows(self) -> int:
        """The rows of B in one TMA copy: fewer read less past a group's end, but take more instructions."""
        if self.b_on_m:
            return PANEL_ROWS
        if self.decodes and self.width <= 32:
            return 8  # Such a tile has few bytes of weights to set against the rows that it reads in vain.
        return 32 if self.width % 32 == 0 and self.width > 64 else 16

    @property
    def can_be_halved(self) -> bool:
        """Whether half the rows take less time. A narrow tile only waits for its weights."""
        return self.width > max(PANEL_ROWS, self.width_step)

    def shared_memory(self, scale_bytes: int = 0, store_lines: int = STORE_LINES, reserved: int = 0) -> tuple[int, int]:
        """The most stages that fit beside `reserved` bytes, and the size of `Shared` with them."""
        operand_bytes = self.panels * PANEL_ROWS * self.row_bytes_a + self.lines * self.width * LINE_BYTES
        stage_bytes = operand_bytes + scale_bytes + _BARRIER_BYTES
        other_bytes = self.consumers * _STORE_BUFFERS * store_lines * LINE_BYTES + _QUEUE_BYTES + reserved
        stages = (_MOST_SHARED_BYTES - other_bytes) // stage_bytes
        return stages, -(-(stages * stage_bytes + other_bytes) // 1024) * 1024


def _scale_ring(stored: Decoding, tile: Tile, store_lines: int) -> tuple[int, int]:
    """The number and the size of `PackedScaleRing`'s buffers: those that let the loader run furthest ahead."""
    step_bytes = 2 * tile.row_bytes_a // stored.group * stored.scale.itemsize if stored.group else 1
    windows = tile.panels * PANEL_ROWS * (1 + stored.has_zeros) * (1 + stored.straddles)
    batch, size = SCALE_VECTOR_BYTES // step_bytes, windows * SCALE_VECTOR_BYTES + _BARRIER_BYTES

    def merit(buffers: int) -> tuple[int, int, int]:
        stages = tile.shared_memory(0, store_lines, buffers * size)[0]
        return min(stages, (buffers - 1) * batch + 1), stages, buffers  # Spare ones serve tiles of few steps.

    return max(range(2, 12), key=merit), size


class Job(NamedTuple):
    """What a GEMM does, whatever its tile. The values are the names in the kernels' params.cuh."""

    element: torch.dtype
    output: torch.dtype
    epilogue: Literal["PlainEpilogue", "LinearEpilogue", "ActivationEpilogue", "QuantizingEpilogue", "BackwardEpilogue"]
    ragged: Literal["Rows", "Depth"] = "Rows"
    major_a: Literal["K", "MN"] = "K"
    gathered: Side = "None"
    gate: Gate = "None"
    activation: str = "void"
    promotion: Promotion = "None"
    decoding: Decoding = Decoding()
    permutes: bool = False  # whether the result is in the order of k that 4-bit weights need
    adds_low_rank: bool = False

    def halves_last_wave(self, tile: Tile) -> bool:
        """Whether SMs that would idle in the last wave take half the rows of its tiles."""
        return self.ragged == "Rows" and tile.can_be_halved


def promotion(format: Format, fast_accum: bool) -> Promotion:
    """How a GEMM adds up its steps. Only FP8 MMAs have sums too narrow to keep, and block scales always need FP32."""
    if format.rows is None:
        return "None"
    return "Scaled" if format.block else "None" if fast_accum else "Plain"


def main_loop(format: Format, fast_accum: bool) -> MainLoop:
    return "Decoded" if format.bits == 4 else promotion(format, fast_accum)


def store_lines(job: Job, tile: Tile) -> int:
    """The lines of a staging buffer. Quantising from one takes eight of 256 threads a line."""
    if tile.decodes:  # Small buffers leave room for another stage, but those of split-K must hold a tile's sums.
        return max(min(32, tile.width), tile.atoms * tile.width * tile.splits_k)
    return 32 if job.epilogue == "QuantizingEpilogue" and not tile.b_on_m else STORE_LINES


@functools.cache
def kernel(job: Job, tile: Tile) -> Kernel:
    scale_bytes = 4 * (tile.width + 32 + (4 if tile.b_on_m else 0)) if job.promotion == "Scaled" else 0  # `ScaleRing`
    buffers, buffer_bytes = _scale_ring(job.decoding, tile, store_lines(job, tile)) if tile.decodes else (0, 0)
    stages, shared_bytes = tile.shared_memory(scale_bytes, store_lines(job, tile), buffers * buffer_bytes)
    differentiates = int(job.epilogue == "BackwardEpilogue")
    macros: dict[str, str | int] = {
        "ELEMENT": ELEMENTS[job.element],
        "OUTPUT": ELEMENTS[job.output],
        "ACTIVATION": job.activation,
        "EPILOGUE": job.epilogue,
        **job.decoding.macros(),
        "SCALES_STRADDLE": int(job.decoding.straddles),
        "SCALES_END_MID_VECTOR": int(job.decoding.ends_mid_vector),
        "RAGGED": job.ragged,
        "MAJOR_A": job.major_a,
        "MAJOR_B": "K" if job.ragged == "Rows" else "MN",
        "GATHERED": job.gathered,
        "GATE": job.gate,
        "PROMOTION": job.promotion,
        "B_ON_M": int(tile.b_on_m),
        "MULTICAST": tile.multicast,
        "HALVES_LAST_WAVE": int(job.halves_last_wave(tile)),
        "CLUSTERED": tile.cluster - 1,
        "CONSUMERS": tile.consumers,
        "ATOMS": tile.atoms,
        "WIDTH": tile.width,
        "WIDTH_STEP": tile.width_step,
        "BOX_ROWS": tile.box_rows,
        "LINES_B": tile.lines,
        "SPLITS_K": int(tile.splits_k),
        "DIFFERENTIATES": differentiates,
        "PERMUTES": int(job.permutes),
        "ADDS_LOW_RANK": int(job.adds_low_rank),
        "STAGES": stages,
        "SCALE_BUFFERS": buffers,
        "STORE_LINES": store_lines(job, tile),
        "SHARED_BYTES": shared_bytes,
    }
    return Kernel(
        "hopper.cu", "hopper_gemm", tuple(macros.items()), 128 * (1 + tile.consumers + differentiates), shared_bytes
    )
