"""What a back end is asked to do, with nothing of any GPU in it, and the three methods that it must have."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, cast

import torch

from moe_gemm.activation import Activation
from moe_gemm.checks import check_extent, check_group_count, wide_dtype
from moe_gemm.formats.base import Operand
from moe_gemm.groups import Groups
from moe_gemm.runtime.builder import Builder, Ref
from moe_gemm.runtime.layout import Array
from moe_gemm.weights import LayerWeights

SUMMED_COLUMNS = 64  # A tile can sum only the columns that it holds, so sums over a row come in parts of this many.
PADDED_COLUMNS = 64  # Beside 4-bit weights, a kernel reads rows in whole runs of this many.


@dataclass(slots=True)
class Rows:
    """A matrix of tokens, and its scales if it is quantised. With an `index`, row r is `values[index[r]]`.

    `is_private` marks the result of an `Activate` that had that field set.
    """

    values: Array
    index: Array = None
    scale: Array = None
    is_private: bool = False

    def __len__(self) -> int:
        return int((self.values if self.index is None else self.index).shape[0])


@dataclass(slots=True)
class Linear:
    """out = (product + bias) * topk_weights. With `zero_gaps`, the rows of `out` that are in no group become zero."""

    out: Array
    bias: Array = None
    topk_weights: Array = None
    zero_gaps: bool = False


@dataclass(slots=True)
class Activate:
    """out = activation(product * topk_weights + bias), computed as `dtype`.

    Given `out_scale`, which is contiguous along its rows, the result is quantised to the weights' format of rows.
    `preactivation` receives the activation's argument, with the gate half first even if the weights interleave it.

    `is_private` promises that only the next GEMM reads `out`, with 4-bit weights, and that its rows have room for a
    multiple of `PADDED_COLUMNS`. The back end may then fill those in the order that suits it.
    """

    out: Array
    activation: Activation
    interleaved: bool
    dtype: torch.dtype
    bias: Array
    preactivation: Array
    topk_weights: Array = None
    out_scale: Array = None
    is_private: bool = False


@dataclass(slots=True)
class ActivationGrad:
    """Goes back through the activation. The product is the activation's gradient, before `topk_weights`.

    Each of the last three is written if it is given: the gradient of `preactivation`, in the weights' order of gate and
    up; the activation times `topk_weights`; and [parts, rows] partial sums of the gradient of `topk_weights`.
    """

    preactivation: Array
    activation: Activation
    interleaved: bool
    topk_weights: Array
    preactivation_grad: Array = None
    weighted_activation: Array = None
    topk_weight_grads: Array = None


@dataclass(slots=True)
class Slots:
    """Contiguous [T, k] expert ids, to be sorted into the plan's rows.

    Any `topk_weights`, of FP32 or `dtype`, are sorted with them. Any `unquantized` tokens are quantised into the GEMM's
    `x` at the same time. Any `expert_map` turns the ids into the numbers of the call's own experts.
    """

    ids: Array
    topk_weights: Array
    dtype: torch.dtype
    unquantized: Array
    expert_map: Array = None


@dataclass(slots=True)
class LowRank:
    """A LoRA's term, x[rows of g] @ w[g].T. Both are 16-bit and contiguous along the rank, a multiple of 8.

    `x` has the plan's rows. `w` has those of the whole product, so with a gate it covers both parts.
    """

    x: Array
    w: Array


@dataclass(slots=True)
class Gemm:
    """For each group g, x[rows of g] @ w[g].T goes through the epilogue.

    Two parts of `w` beside one `x` are the gate and the up projection. Beside two, the two products are added.

    Attributes:
        grouping: if this is a call's first GEMM, what to write the plan from.
        follows_gemm: a GEMM on the same plan came before, and nothing since has written the weights.
        low_rank: added to the product before the epilogue. A back end that cannot do so refuses layers with a LoRA.
        is_thin: `w` is 16-bit and has few rows, unlike the layer's weights, for which the tiles were picked.
    """

    x: tuple[Rows, ...]
    w: tuple[Operand, ...]
    epilogue: Linear | Activate | ActivationGrad
    grouping: Groups | Slots | None = None
    fast_accum: bool = False
    follows_gemm: bool = False
    low_rank: LowRank | None = None
    is_thin: bool = False


@dataclass(slots=True)
class Wgrad:
    """For each group g, out[g] = left[rows of g].T @ right[rows of g]. `out` is row-major, and one side may gather."""

    left: Rows
    right: Rows
    out: Array
    accumulate: bool
    grouping: Groups | None = None


class Backend(Protocol):
    """A module with these functions. `choice.py` lists the GPUs that each one serves.

    Attributes:
        WIDENS_FP8: it multiplies FP8 weights by 16-bit rows. Otherwise the rows must be quantised to meet them.
    """

    WIDENS_FP8: bool

    def refusal(self, work: Gemm | Wgrad | LayerWeights) -> str | None:
        """Why it cannot run a GEMM, or a layer's GEMMs with their epilogues. `torch.compile` traces it for layers."""

    def tiles(
        self, work: Gemm | Wgrad | LayerWeights, live_rows: int, sms: int, fast_accum: bool, batch_invariant: bool
    ) -> Sequence[Any]:
        """The tiles that `emit` will need. The host cannot see the groups, so they follow from shapes alone.

        With `batch_invariant`, all the tiles that it may pick for these weights must give a row the same bits.
        """

    def emit(self, builder: Builder, work: Gemm | Wgrad, schedule: "Schedule") -> None:
        """Adds the steps of one GEMM, after those that write the plan if it has a `grouping`."""


def mapped_ids(ids: torch.Tensor, expert_map: torch.Tensor | None) -> torch.Tensor:
    """Each id's entry in the map, or -1 if it has none. This is kernels/expert_ids.cuh's look-up, in torch ops."""
    if expert_map is None:
        return ids
    size = expert_map.shape[0]
    return torch.cat([expert_map, expert_map.new_full((1,), -1)])[ids.where((ids >= 0) & (ids < size), size)]


def sum_of_slots(results: torch.Tensor, in_order: bool) -> torch.Tensor:
    """[T, k, H] to [T, H]. torch's `sum` picks its order from the whole shape, so `in_order` adds slot by slot."""
    if not in_order or results.shape[1] == 0:
        return results.sum(1)
    total, *others = results.unbind(1)
    for result in others:
        total = total + result
    return total


def plan_words(groups: int) -> int:
    """The number of int32 in a plan: spans, header and problems, as in kernels/plan.cuh."""
    return 2 * (groups + groups % 2) + 4 + 4 * groups


def index_shape(groups: int, slots: int = 0, dtype: torch.dtype = torch.float32) -> tuple[int, int]:
    """The int32 memory for a plan and its index arrays. Its first `groups` rows are each group's start and size."""
    return plan_words(groups) // 2 + slots + (slots + 1) // 2 * wide_dtype(dtype).itemsize // 4, 2


def empty_by_step(builder: Builder, rows: int, steps: int) -> Ref:
    """Room for [rows, steps] block scales, in which each step's are contiguous and start on a 32-byte sector."""
    return builder.empty((steps, rows + -rows % 8), torch.float32).mT.narrow(0, 0, rows)


class Schedule:
    """What the GEMMs of one call share: a back end, its tiles, and the memory that says where each group's rows lie.

    Attributes:
        live_rows: about how many of the `rows` will be in groups.
        batch_invariant: a row's result must have the same bits whatever the other rows are, and however many.
        row_tokens, slot_rows, row_weights: for `slots` routed slots, each row's token, each slot's row or -1, and each
            row's top-k weight. With `max_rows`, there may be fewer rows than slots.
    """

    def __init__(
        self,
        builder: Builder,
        backend: Backend,
        work: Gemm | Wgrad | LayerWeights,
        sizes: tuple[int, int, int],
        memory: Ref | None,
        options: dict[str, Any],
        dtype: torch.dtype = torch.float32,
    ) -> None:
        """`sizes` are the numbers of groups, rows and slots. Without `memory`, the plan lasts only for this call."""
        self.groups, self.rows, self.slots = groups, rows, slots = sizes
        check_group_count("the call", self.groups)
        check_extent("the call", self.rows, "rows")
        self.builder, self.backend = builder, backend
        self.memory = memory or builder.empty(index_shape(groups, slots, dtype), torch.int32)
        self.live_rows = min(self.rows, options["expected_rows"] or self.rows)
        self.sms = builder.gpu.usable_sms(options["num_sms"]) if builder.gpu else 1
        fast_accum, self.batch_invariant = options.get("fast_accum", False), options.get("batch_invariant", False)
        self.tiles = backend.tiles(work, self.live_rows, self.sms, fast_accum, self.batch_invariant)
        first = self.memory.address + 4 * plan_words(self.groups)
        self.row_tokens = Ref(first, (min(rows, slots),), (1,), torch.int32)
        self.slot_rows = Ref(first + 4 * slots, (slots,), (1,), torch.int32)
        self.row_weights = Ref(first + 8 * slots, self.row_tokens.shape, (1,), wide_dtype(dtype))
        self._regrouping: Groups | None = None

    @property
    def shares_sms(self) -> bool:
        """Whether an SM may get several blocks. They spread over every SM, so only their number can keep some free."""
        return self.builder.gpu is not None and self.sms == self.builder.gpu.sm_count

    def plan_again(self) -> None:
        """For a plan that was written for other tiles. The next GEMM writes one for these, from the same groups."""
        starts, sizes = (Ref(self.memory.address + 4 * i, (self.groups,), (2,), torch.int32) for i in range(2))
        self._regrouping = Groups.from_spans(cast(torch.Tensor, starts), cast(torch.Tensor, sizes))
        self.memory = self.builder.empty(index_shape(self.groups), torch.int32)

    def run(self, work: Gemm | Wgrad) -> None:
        if self._regrouping is not None:
            work.grouping, self._regrouping = self._regrouping, None
        self.backend.emit(self.builder, work, self)
