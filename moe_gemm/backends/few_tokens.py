"""The layer for a few tokens, in two launches of one `mma.sync` kernel that every GPU from SM80 can run."""

import ctypes
import functools
from collections.abc import Mapping
from ctypes import c_int, c_void_p
from typing import Any, NamedTuple

import torch

from moe_gemm.backends.decoding import Decoding, storage
from moe_gemm.backends.router import LOGIT_TYPES, RouterParams, Selection, kernel_params
from moe_gemm.backends.structs import (
    ELEMENTS,
    ActivationParams,
    ExpertIds,
    Matrix,
    TopkWeights,
    WeightPart,
    address,
)
from moe_gemm.formats.base import Format, Operand, block_count
from moe_gemm.runtime.builder import Builder, Ref
from moe_gemm.runtime.device import Device
from moe_gemm.runtime.kernel import Kernel
from moe_gemm.runtime.layout import Array, is_aligned, span_bytes
from moe_gemm.weights import LayerWeights, parts_of

MOST_TOKENS, MOST_SLOTS = 8, 64
# A warp ranks the logits in its registers, and each of its lanes keeps one slot.
_MOST_RANKED_EXPERTS, _MOST_RANKED_SLOTS = 512, 32
_LONGEST_ROW = 2**17  # Up to here, the second GEMM's division by a reciprocal is exact.
# Loads in flight take room in L1, which is what shared memory leaves.
_SHARED_PERCENT = 25
_PIECE_BYTES = 64
# On an H100, a slot that follows another costs about a fifth of the time to read its expert, in every format.
_MOST_FOLLOWED_BYTES = 50e6
# A skipped slot's blocks only read its id and exit, but this many on each SM use up what two launches save.
_MOST_IDLE_BLOCKS = 35


class FewTokensParams(ctypes.Structure):
    _fields_ = (
        ("ids", ExpertIds),
        ("topk_weights", TopkWeights),
        *((name, Matrix) for name in ("source", "out", "preactivation")),
        ("slot_rows", c_void_p),
        ("parts", WeightPart * 2),
        ("activation", ActivationParams),
        *((name, c_int) for name in ("tokens", "top_k", "cols", "depth")),
        ("router", RouterParams),
    )


class Block(NamedTuple):
    """A block's warps, its panels of 16 rows, and the pieces of 64 bytes in a step."""

    warps: int
    panels: int
    pieces: int
    whole_lines: bool = False  # A load asks for 128 bytes of a row, which is faster but takes more registers.
    prefetches: bool = False  # The second GEMM brings each warp's second step into L2 while the first GEMM ends.


class Ranking(NamedTuple):
    """How a kernel that chooses one token's experts itself holds the logits. See ranked_routing.cuh."""

    dtype: torch.dtype
    lane_experts: int
    is_wide: bool  # a key takes all of 32 bits, which leaves none for its expert's id

    @classmethod
    def of(cls, call: Mapping[str, Ref]) -> "Ranking":
        dtype, experts = call["logits"].dtype, call["logits"].shape[1]
        return cls(dtype, block_count(experts, 32), dtype == torch.float32 or "selection_bias" in call)

    def macros(self) -> dict[str, str | int]:
        rank = "uint64_t" if self.is_wide else "uint32_t"
        return {"LOGIT": LOGIT_TYPES[self.dtype], "RANK": rank, "LANE_EXPERTS": self.lane_experts}


@functools.cache
def kernel(
    dtype: torch.dtype,
    bits: int,
    decoding: Decoding,
    activation: str | None,
    block: Block,
    ranking: Ranking | None = None,
) -> Kernel:
    """The first GEMM's variant, or without an activation the second's. Without a `ranking`, it is given the ids."""
    macros: dict[str, str | int] = {
        "ELEMENT": ELEMENTS[dtype],
        "BITS": bits,
        **decoding.macros(),
        "IS_FIRST": int(activation is not None),
        "ACTIVATION": activation or "swiglu",
        **{name.upper(): int(value) for name, value in block._asdict().items()},
        **(ranking.macros() if ranking else {}),
    }
    return Kernel(
        "few_tokens.cu", "few_tokens", tuple(macros.items()), 32 * block.warps, shared_percent=_SHARED_PERCENT
    )


def can_run(layer: LayerWeights, call: Mapping[str, Array], options: Mapping[str, Any], gpu: Device) -> bool:
    """Whether these kernels keep all of a call's promises. It takes `Ref`s, or tensors whose addresses are known."""
    if "topk_ids" not in call or "x_scale" in call or options["batch_invariant"] or layer.loras:
        return False
    tokens, top_k = call["topk_ids"].shape
    if (
        tokens > MOST_TOKENS
        or not 0 < tokens * top_k <= min(MOST_SLOTS, options.get("max_rows", MOST_SLOTS))
        or gpu.usable_sms(options["num_sms"]) < gpu.sm_count
    ):
        return False
    if not all(0 < size <= _LONGEST_ROW for size in layer.shape[1:]):
        return False
    if layer.format.bits == 4 and storage(layer.w_in[0]) != storage(layer.w_in[-1]):
        return False
    return all(_is_readable(w) for w in (*layer.w_in, layer.w_out))


def can_rank(logits: Array, rule: Selection) -> bool:
    """Whether these kernels can choose the experts themselves, in a call that they can run."""
    tokens, experts = logits.shape
    return tokens == 1 and not rule.groups and experts <= _MOST_RANKED_EXPERTS and rule.top_k <= _MOST_RANKED_SLOTS


def _is_readable(w: Operand) -> bool:
    # One load brings two of NVFP4's scales.
    if w.format == "nvfp4" and any(start % 2 for start in (w.scale.data_ptr(), *w.scale.stride()[:2])):
        return False
    return is_aligned(w.values) and all(_has_short_offsets(field) for field in w.fields().values())


def _has_short_offsets(field: Array) -> bool:
    return max(span_bytes(field, 1), *(stride * field.dtype.itemsize for stride in (0, *field.stride()))) < 2**31


def is_faster(layer: LayerWeights, call: Mapping[str, Ref], sms: int) -> bool:
    """Compares the fixed time that two launches save with the cost of slots that share an expert or are skipped."""
    (tokens, top_k), (experts, hidden_size, width) = call["topk_ids"].shape, layer.shape
    ids = max(experts, call["expert_map"].shape[0] if "expert_map" in call else 0)
    # If tokens choose at random, this many slots have an expert that another slot has too, and do not lead its pass.
    followers = experts * (tokens * top_k / ids - 1 + (1 - min(1, top_k / ids)) ** tokens)
    expert_bytes = hidden_size * (layer.preactivation_width + width) * (layer.format.bits or 16) // 8
    idle_blocks = _first_grid(layer, tokens * top_k, sms)[1] * (1 - experts / ids) / sms
    return followers * expert_bytes / _MOST_FOLLOWED_BYTES + idle_blocks / _MOST_IDLE_BLOCKS <= 1


def _first_grid(layer: LayerWeights, slots: int, sms: int) -> tuple[Block, int]:
    """The first GEMM's block, and how many there are."""
    (_, hidden_size, width), columns = layer.shape, 8 if layer.fused_activation.gated else 16
    block = first_block(layer.format, slots * (panels := block_count(width, columns)), hidden_size, sms)
    return block, slots * block_count(panels, block.panels)


def first_block(format: Format, panels: int, depth: int, sms: int) -> Block:
    """The first GEMM's block, given the panels of all its slots. Few panels need more warps each to fill the SMs.

    With many, an SM must hold several blocks. Otherwise it would be idle while those of skipped slots come and go.
    """
    bits = format.bits or 16
    row_pieces = depth * bits // 8 // _PIECE_BYTES
    are_few = panels <= 2 * sms and row_pieces >= 64
    if bits == 16:
        # An SM holds two of the larger blocks or three of the others, which would leave a nearly empty second wave.
        if are_few or (3 * sms < panels <= 4 * sms and row_pieces >= 128):
            return Block(16, 1, 2, whole_lines=True)
        return Block(8 if row_pieces >= 64 else 4, 1, 4, whole_lines=True)  # Each warp gets at least two steps.
    if bits == 8:
        if are_few:  # An SM holds one of the first kind, or two of the second.
            return Block(16, 1, 2) if panels <= sms else Block(8, 1, 4)
        return Block(8 if row_pieces >= 32 else 4, 1, 2)
    # Decoding takes so many registers that short steps keep more loads in flight, unless they split lines of scales.
    pieces = 2 if row_pieces >= 48 or format.name == "nvfp4" else 1
    one_wave = 4 * sms // pieces
    return Block(8 if panels <= 2 * one_wave else 4, 1 if panels <= one_wave else 2, pieces)


def second_block(format: Format, panels: int, depth: int, sms: int) -> Block:
    """The second GEMM's block, given the depth of all its slots together.

    All the blocks should fit on the SMs at once, with as many loads in flight as can be.
    """
    if format.bits is not None:
        return Block(8, 2, 2) if panels > 2 * sms else Block(16, 1, format.bits // (2 if panels <= sms else 4))
    if 2 * sms < panels <= 3 * sms:
        return Block(8, 1, 4, whole_lines=True)
    if 2 * depth <= 16 * 4 * _PIECE_BYTES:  # One step for each warp covers it.
        return Block(16, 1, 4)
    if panels > sms:
        return Block(16, 1, 2, whole_lines=True, prefetches=True)
    # Such a block fills an SM. Smaller ones would share some SMs and leave others idle.
    return Block(32, 1, 2, prefetches=True) if 2 * panels > sms else Block(32, 1, 4)


def emit(
    builder: Builder, layer: LayerWeights, call: Mapping[str, Ref], on_input: bool, out: Ref, rule: Selection | None
) -> None:
    """`call` holds an aligned "x", contiguous ids and weights, and, with a "preactivation" to fill, its "slot_rows".

    With a `rule`, it also holds the router's inputs, and the ids and weights are results.
    """
    assert builder.gpu is not None
    (experts, hidden_size, width), activation = layer.shape, layer.fused_activation
    (tokens, top_k), topk_weights = call["topk_ids"].shape, call["topk_weights"]
    ids = ExpertIds.of(call["topk_ids"], call.get("expert_map"), experts)
    hidden, bits = builder.empty((tokens * top_k, width), out.dtype), layer.format.bits or 16
    router, ranking = (kernel_params(builder, call, rule), Ranking.of(call)) if rule else (RouterParams(), None)

    def params(source: Ref, target: Ref, is_weighted: bool) -> FewTokensParams:
        weights, sizes = TopkWeights.of(topk_weights if is_weighted else None), (target.shape[1], source.shape[1])
        made = FewTokensParams(ids, weights, Matrix.of(source), Matrix.of(target), tokens=tokens, top_k=top_k)
        (made.cols, made.depth), made.router = sizes, router
        return made

    def variant(w: Operand, name: str | None, block: Block) -> Kernel:
        return kernel(out.dtype, bits, storage(w) if bits == 4 else Decoding(), name, block, ranking)

    first, biases = params(call["x"], hidden, on_input), parts_of(layer.tensors, "w_in_bias")
    first.activation = ActivationParams.of(activation, layer.interleaved)
    first.preactivation, first.slot_rows = Matrix.of(call.get("preactivation")), address(call.get("slot_rows"))
    for i, part in enumerate(WeightPart.of_first_gemm(layer.w_in, biases, activation.gated, layer.interleaved)):
        first.parts[i] = part
    block, blocks = _first_grid(layer, tokens * top_k, builder.gpu.sm_count)
    builder.launch(variant(layer.w_in[0], activation.name, block), blocks, first)

    second = params(hidden, out, not on_input)
    second.parts[0] = WeightPart.of(layer.w_out, layer.tensors.get("w_out_bias"))
    panels = block_count(hidden_size, 16)
    block = second_block(layer.format, panels, tokens * top_k * width, builder.gpu.sm_count)
    builder.launch(variant(layer.w_out, None, block), block_count(panels, block.panels), second)
