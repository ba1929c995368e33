"""Describes a variant of the mma kernel, fits it to a GPU's shared memory, and turns it into mma.cu's `Config`."""

import functools
from typing import Literal, NamedTuple

import torch

from moe_gemm.backends.decoding import SCALE_VECTOR_BYTES, Decoding
from moe_gemm.backends.structs import ELEMENTS
from moe_gemm.formats.base import PLAIN, Format, block_count
from moe_gemm.runtime.device import Device
from moe_gemm.runtime.kernel import Kernel

MOST_SHARED_BYTES = 99 * 1024  # What a block can have on every GPU from SM80.
_MOST_STAGES = 6
_OTHER_BYTES = 128  # of `Stages`, after the stages


class Tile(NamedTuple):
    """What a block multiplies in one step.

    Attributes:
        cols: the rows of A. With a gate, they make half as many columns.
        rows: the most rows of B.
        depth: the k of a step.
        blocks: the most that share an SM, which must have the registers for them.
    """

    cols: int
    rows: int
    depth: int
    blocks: int

    def warps(self, format: Format) -> tuple[int, int]:
        """Along the columns and along the rows; see kernels/mma/params.cuh."""
        return (self.cols // 64, min(2, block_count(self.rows, 32))) if format is PLAIN else (self.cols // 32, 1)


class Job(NamedTuple):
    """What a GEMM does, whatever its tile. The values are the names in the kernel's sources."""

    element: torch.dtype
    output: torch.dtype
    epilogue: Literal["Plain", "Linear", "Activation", "Backward"]
    major_a: Literal["K", "MN"] = "K"
    gate: Literal["None", "Split", "Interleaved"] = "None"
    activation: str = "void"
    parts_of_k: int = 1
    format: Format = PLAIN
    decoding: Decoding = Decoding()


def _ring_bytes(job: Job, tile: Tile, stages: int) -> int:
    """The size of an `ItemRing`: a power of two that holds a row's 4-bit scales for every stage, at any alignment."""
    group, item_bytes = job.decoding.group, job.decoding.scale.itemsize
    step_bytes = (block_count(tile.depth, group) if group else 1) * item_bytes
    return 1 << (stages * step_bytes + SCALE_VECTOR_BYTES - 1).bit_length()


def _shared_bytes(job: Job, tile: Tile, stages: int) -> int:
    """The size of `Stages`. FP8's block scales take two floats for every four rows of A."""
    row_bytes = tile.depth * (job.format.bits or 16) // 8 + (2 if job.format.bits == 8 and job.format.block else 0)
    rings = tile.cols * (1 + job.decoding.has_zeros) if job.format.bits == 4 else 0
    stage_bytes = tile.cols * row_bytes + tile.rows * tile.depth * 2
    return stages * stage_bytes + rings * (_ring_bytes(job, tile, stages) + SCALE_VECTOR_BYTES) + _OTHER_BYTES


def fit(job: Job, tile: Tile, gpu: Device, shares_sms: bool = True) -> tuple[Tile, int]:
    """The tile with the blocks that share an SM, and the stages of each. Blocks come first, if they get enough stages.

    A step that widens weights takes long enough to hide the next one's loads.
    """
    least_stages = 3 if job.format is PLAIN else 2
    # Keeping 4-bit weights within FP16's range takes registers that a third block would not leave.
    is_short_of_registers = job.format.bits == 4 and job.element == torch.float16 and tile.rows > 32
    most = min(tile.blocks, 2) if is_short_of_registers else tile.blocks
    for blocks in range(most if shares_sms else 1, 0, -1):
        room = min(gpu.shared_bytes(blocks), MOST_SHARED_BYTES)
        stages = sum(_shared_bytes(job, tile, count) <= room for count in range(1, _MOST_STAGES + 1))
        if stages >= least_stages:
            break
    return tile._replace(blocks=blocks), stages


@functools.cache
def kernel(job: Job, tile: Tile, stages: int) -> Kernel:
    shared_bytes = _shared_bytes(job, tile, stages)
    col_warps, row_warps = tile.warps(job.format)
    macros: dict[str, str | int] = {
        "ELEMENT": ELEMENTS[job.element],
        "OUTPUT": ELEMENTS[job.output],
        "ACTIVATION": job.activation,
        "EPILOGUE": job.epilogue,
        "MAJOR_A": job.major_a,
        "GATE": job.gate,
        "PARTS_OF_K": job.parts_of_k,
        "BITS": job.format.bits or 16,
        **job.decoding.macros(),
        "SCALES_BY_BLOCK": int(job.format.bits == 8 and job.format.block is not None),
        "RING_BYTES": _ring_bytes(job, tile, stages),
        "SCALES_END_MID_VECTOR": int(job.decoding.ends_mid_vector),
        "COL_WARPS": col_warps,
        "ROW_WARPS": row_warps,
        "BLOCKS": tile.blocks,
        "WIDTH": tile.rows,
        "DEPTH": tile.depth,
        "STAGES": stages,
        "SHARED_BYTES": shared_bytes,
    }
    return Kernel("mma.cu", "mma_gemm", tuple(macros.items()), 32 * col_warps * row_warps, shared_bytes)
