"""Turns a GEMM's description into a launch of the Hopper kernel. Every operand is already aligned."""

from collections.abc import Sequence

from moe_gemm.backends import rows, segments
from moe_gemm.backends.base import Activate, ActivationGrad, Gemm, Linear, Rows, Schedule, Slots, Wgrad
from moe_gemm.backends.decoding import decoding
from moe_gemm.backends.hopper import packed, tile_choice
from moe_gemm.backends.hopper import params as maps
from moe_gemm.backends.hopper.params import GemmParams, RowScales
from moe_gemm.backends.hopper.prefetch import prefetch_for
from moe_gemm.backends.hopper.scale_layout import scales_for
from moe_gemm.backends.hopper.variant import LINE_BYTES, Job, Side, Tile, kernel, promotion, store_lines
from moe_gemm.backends.structs import (
    ActivationParams,
    Bias,
    LowRankTerm,
    Matrix,
    PackedScales,
    PermuteJob,
    TopkWeights,
    WeightScales,
    address,
)
from moe_gemm.formats.base import Operand, block_count
from moe_gemm.formats.table import FORMATS
from moe_gemm.runtime.builder import Builder
from moe_gemm.runtime.layout import is_row_major, row_major_view

# Some rows of a weight tensor: the first one, and the step to the next. If a gate's two parts share a tensor, each has
# half its rows.
Part = tuple[Operand, tuple[int, int]]
_ALL_ROWS = (0, 1)


def emit(builder: Builder, work: Gemm | Wgrad, schedule: Schedule) -> None:
    params = GemmParams(plan=rows.plan_of(schedule))
    if isinstance(work, Wgrad):
        job, tile = _wgrad(params, work, schedule)
        row_tiles = block_count(params.rows, tile.rows)
        params.segments = segments.cut(schedule, work, row_tiles * block_count(params.cols, tile.cols) * tile.cluster)
        most_row_tiles = (params.segments.count + schedule.groups) * row_tiles
    else:
        job, tile = _gemm(params, work, schedule)
        params.evicts_a = tile_choice.reads_weights_once(schedule.live_rows, schedule.groups)
        most_row_tiles = min(params.rows, schedule.groups + params.rows // params.plan.tile_rows)
    params.col_tiles = block_count(params.cols, tile.cols // 2 if job.gate == "Split" else tile.cols)
    most_tiles = most_row_tiles * params.col_tiles * (2 if job.halves_last_wave(tile) else 1)
    builder.launch(kernel(job, tile), min(schedule.sms // tile.cluster, most_tiles) * tile.cluster, params)
    if isinstance(work, Wgrad):
        segments.add(schedule, work, params.segments)


def _gather(params: GemmParams, x: Rows) -> None:
    params.gathered, params.gather_index = Matrix.of(x.values), address(x.index)


def _wgrad(params: GemmParams, work: Wgrad, schedule: Schedule) -> tuple[Job, Tile]:
    if work.grouping is not None:
        rows.setup(schedule, work.grouping)
    for descriptors, x in ((params.a, work.right), (params.b, work.left)):
        if x.index is None:
            descriptors[0] = maps.reduced_rows_map(x.values)
        else:
            _gather(params, x)
    gathered: Side = "A" if work.right.index is not None else "None" if work.left.index is None else "B"
    job = Job(work.left.values.dtype, work.out.dtype, "PlainEpilogue", "Depth", "MN", gathered)
    tile = tile_choice.for_wgrad(gathered, work.out.shape[1], schedule.sms)
    params.out = maps.stacked_map(work.out, store_lines(job, tile) * 2 // work.out.dtype.itemsize)
    _, params.rows, params.cols = work.out.shape
    params.accumulate = work.accumulate
    return job, tile


def _prepare(work: Gemm, tile: Tile, schedule: Schedule) -> tuple[Rows, ...]:
    """Launches what must come before a GEMM, such as the plan's writer. Returns the rows as it should read them."""
    x, permute = work.x[0], PermuteJob()
    if x.is_private:  # The first GEMM permuted them.
        x = Rows(packed.with_padding(x.values))
    elif tile.decodes:
        x, permute = packed.permuted(schedule.builder, x)
    if work.grouping is None:
        if permute.blocks:
            schedule.builder.launch(packed.PERMUTE, permute.blocks, permute)
        return x, *work.x[1:]
    prefetch = prefetch_for(work.w[0].values, schedule.rows, schedule.shares_sms)
    if isinstance(work.grouping, Slots):
        rows.sort(schedule, work.grouping, work, prefetch=prefetch, permute=permute)
    else:
        scale, transpose = scales_for(schedule, tile, x.scale, len(work.w) * work.w[0].values.shape[1])
        rows.setup(schedule, work.grouping, prefetch=prefetch, transpose=transpose, permute=permute)
        x = Rows(x.values, x.index, scale)
    return x, *work.x[1:]


def _gemm(params: GemmParams, work: Gemm, schedule: Schedule) -> tuple[Job, Tile]:
    e, gathers = work.epilogue, work.x[0].index is not None
    tile: Tile = schedule.tiles[-1 if isinstance(e, Linear) and not gathers else 0]
    tile = tile_choice.for_thin_gemm(params.plan.tile_rows) if work.is_thin else tile
    x, parts = _prepare(work, tile, schedule), [(w, _ALL_ROWS) for w in work.w]
    dtype, sums = x[0].values.dtype, promotion(FORMATS[work.w[0].format], work.fast_accum)
    job = Job(dtype, dtype, "LinearEpilogue", gathered="B" if gathers else "None", promotion=sums)
    job = job if is_row_major(work.w[0].values) else job._replace(major_a="MN")
    if isinstance(e, Linear):
        job = job._replace(output=e.out.dtype)
        params.out = maps.ragged_store_map(e.out, store_lines(job, tile))
        params.bias, params.output_topk_weights = Bias.of(e.bias), TopkWeights.of(e.topk_weights)
        params.zeroed, params.plan_is_old = Matrix.of(e.out if e.zero_gaps else None), work.follows_gemm
    else:
        params.activation = ActivationParams.of(e.activation, e.interleaved)
        job = job._replace(activation=e.activation.name)
        if isinstance(e, Activate):
            job, parts = _activate(params, e, parts, job, tile)
        else:
            job = _differentiate(params, e, job)
    if work.low_rank is not None:
        params.low_rank = LowRankTerm.of(work.low_rank, job.gate == "Split", isinstance(e, Activate) and e.interleaved)
        job = job._replace(adds_low_rank=True)
    _operands(params, tile, parts, x)
    return _scales(params, job, tile, parts, x[0]), tile


def _operands(params: GemmParams, tile: Tile, parts: Sequence[Part], x: Sequence[Rows]) -> None:
    """Fills in A, which is the weights, and B, which is the tokens."""
    params.cols = parts[0][0].values.shape[1] // (2 if parts[-1][1] != _ALL_ROWS else 1)
    for i, (w, (first_row, row_step)) in enumerate(parts):
        matrices = row_major_view(w.values.narrow(1, first_row, params.cols, row_step))
        params.a[i] = maps.stacked_map(matrices, box_bytes=tile.row_bytes_a)
    for i, each in enumerate(x):
        if each.index is None:
            params.b[i] = maps.rows_map(each.values, tile.box_rows)
        else:
            _gather(params, each)
    params.rows, params.depth = len(x[0]), x[0].values.shape[1]
    params.part_steps = block_count(params.depth * x[0].values.dtype.itemsize, tile.lines * LINE_BYTES)
    params.steps = params.part_steps * len(x)


def _scales(params: GemmParams, job: Job, tile: Tile, parts: Sequence[Part], x: Rows) -> Job:
    if x.scale is not None:
        params.x_scale = RowScales.of(x.scale)
        for i, (w, taken) in enumerate(parts):
            params.w_scale[i] = WeightScales.of(w.scale, *taken)
    if tile.decodes:
        for i, (w, taken) in enumerate(parts):
            params.packed[i] = PackedScales.of(w, *taken)
        job = job._replace(decoding=decoding(parts[0][0], list(params.packed)))
    return job


def _activate(params: GemmParams, e: Activate, parts: list[Part], job: Job, tile: Tile) -> tuple[Job, list[Part]]:
    """Also returns the weights as the kernel reads them, which for most gates is in two parts."""
    width = e.out.shape[1]
    job = job._replace(output=e.dtype, epilogue="ActivationEpilogue" if e.out_scale is None else "QuantizingEpilogue")
    params.bias, params.input_topk_weights = Bias.of(e.bias), TopkWeights.of(e.topk_weights)
    if e.interleaved and job.major_a == "MN":
        job = job._replace(gate="Interleaved")  # TMA cannot take every other element of the contiguous axis.
    elif e.activation.gated:
        job = job._replace(gate="Split")
        first_up_row, row_step = (1, 2) if e.interleaved else (width, 1)
        params.bias.part_stride = params.bias.stride * first_up_row
        params.bias.stride *= row_step
        if len(parts) == 1:
            parts = [(parts[0][0], (first, row_step)) for first in (0, first_up_row)]
    params.out = maps.ragged_store_map(packed.with_padding(e.out) if e.is_private else e.out, store_lines(job, tile))
    if e.out_scale is not None:
        params.quantized, params.quantized_scales = Matrix.of(e.out), Matrix.of(e.out_scale.mT)
    if e.preactivation is not None:
        params.saves_preactivation = True
        for i, part in enumerate(e.preactivation.chunk(1 + e.activation.gated, 1)):
            params.saved[i] = maps.ragged_store_map(part, store_lines(job, tile))
    return job._replace(permutes=e.is_private), parts


def _differentiate(params: GemmParams, e: ActivationGrad, job: Job) -> Job:
    params.output_topk_weights, params.topk_weight_grads = TopkWeights.of(e.topk_weights), address(e.topk_weight_grads)
    params.preactivation, params.preactivation_grad = Matrix.of(e.preactivation), Matrix.of(e.preactivation_grad)
    params.weighted_activation = Matrix.of(e.weighted_activation)
    return job._replace(epilogue="BackwardEpilogue")
