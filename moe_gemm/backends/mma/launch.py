"""Turns a GEMM's description into a launch of the mma kernel. Every operand is already aligned."""

import ctypes
from ctypes import c_int, c_int64, c_void_p

from moe_gemm.backends import rows, segments
from moe_gemm.backends.base import Activate, ActivationGrad, Gemm, Linear, Rows, Schedule, Slots, Wgrad
from moe_gemm.backends.decoding import decoding
from moe_gemm.backends.mma import tile_choice
from moe_gemm.backends.mma.tile_choice import tiles_for
from moe_gemm.backends.mma.variant import Job, fit, kernel
from moe_gemm.backends.structs import ActivationParams, LowRankTerm, Matrix, Plan, TopkWeights, WeightPart, address
from moe_gemm.formats.base import PLAIN, block_count
from moe_gemm.formats.table import FORMATS
from moe_gemm.runtime.builder import Builder
from moe_gemm.runtime.layout import is_row_major


class MmaParams(ctypes.Structure):
    _fields_ = (
        ("plan", Plan),
        ("a", WeightPart * 2),
        ("b", Matrix * 2),
        *((name, c_void_p) for name in ("a_index", "b_index")),
        ("low_rank", LowRankTerm),
        ("segments", segments.Segments),
        ("out", Matrix),
        ("out_group_bytes", c_int64),
        ("zeroed", Matrix),
        ("topk_weights", TopkWeights),
        ("activation", ActivationParams),
        *((name, Matrix) for name in ("preactivation", "preactivation_grad", "weighted_activation")),
        ("topk_weight_grads", c_void_p),
        *((name, c_int) for name in ("rows", "cols", "depth", "col_tiles", "accumulate", "takes_turns")),
    )


def emit(builder: Builder, work: Gemm | Wgrad, schedule: Schedule) -> None:
    assert builder.gpu is not None
    if isinstance(work.grouping, Slots):
        rows.sort(schedule, work.grouping)
    elif work.grouping is not None:
        rows.setup(schedule, work.grouping)
    params = MmaParams(plan=rows.plan_of(schedule))
    if isinstance(work, Wgrad):
        job = _wgrad(params, work)
        tile = tiles_for(PLAIN).square
        params.segments = segments.cut(schedule, work, tile_choice.sms_per_group(params.rows, params.cols))
        most_row_tiles = (params.segments.count + schedule.groups) * block_count(params.rows, tile.rows)
    else:
        job = _gemm(params, work)
        tile = tile_choice.for_thin_gemm(schedule.tiles[0]) if work.is_thin else schedule.tiles[0]
        params.takes_turns = tile_choice.takes_turns(tile, job.format)
        most_row_tiles = min(params.rows, schedule.groups + params.rows // params.plan.tile_rows)
    rows_of_a = params.cols * (1 if job.gate == "None" else 2)
    if tile == tiles_for(job.format).square:
        tile = tile_choice.square_or_wide(job, most_row_tiles, rows_of_a, builder.gpu, schedule.sms)
    params.col_tiles = block_count(rows_of_a, tile.cols)
    tile, stages = fit(job, tile, builder.gpu, schedule.shares_sms)
    blocks = min(schedule.sms * tile.blocks, most_row_tiles * params.col_tiles)
    builder.launch(kernel(job, tile, stages), blocks, params)
    if isinstance(work, Wgrad):
        segments.add(schedule, work, params.segments)


def _tokens(x: Rows) -> Matrix:
    """One row may have any stride, but the copies that fill in for absent rows need aligned addresses too."""
    return Matrix.of(x.values) if x.values.shape[0] > 1 else Matrix(x.values.address, 0)


def _wgrad(params: MmaParams, work: Wgrad) -> Job:
    right, out = _tokens(work.right), work.out
    params.a[0], params.b[0] = WeightPart(right.data, 0, right.row_bytes), _tokens(work.left)
    params.a_index, params.b_index = address(work.right.index), address(work.left.index)
    params.out_group_bytes, row_bytes = (stride * out.dtype.itemsize for stride in out.strides[:2])
    params.out, params.accumulate = Matrix(out.address, row_bytes), work.accumulate
    _, params.rows, params.cols = out.shape
    return Job(work.left.values.dtype, out.dtype, "Plain", "MN")


def _gemm(params: MmaParams, work: Gemm) -> Job:
    e, x, w = work.epilogue, work.x[0], work.w[0]
    job = Job(x.values.dtype, x.values.dtype, "Linear", parts_of_k=len(work.x), format=FORMATS[w.format])
    job = job if is_row_major(w.values) else job._replace(major_a="MN")
    params.rows, params.depth, params.b_index = len(x), x.values.shape[1], address(x.index)
    params.topk_weights = TopkWeights.of(e.topk_weights)
    for i, part in enumerate(work.x):
        params.b[i] = _tokens(part)
    if isinstance(e, Linear):
        job = _linear(params, e, work, job)
    else:
        params.activation = ActivationParams.of(e.activation, e.interleaved)
        params.preactivation, job = Matrix.of(e.preactivation), job._replace(activation=e.activation.name)
        job = _activate(params, e, work, job) if isinstance(e, Activate) else _differentiate(params, e, work, job)
    if work.low_rank is not None:
        params.low_rank = LowRankTerm.of(work.low_rank, job.gate != "None", isinstance(e, Activate) and e.interleaved)
    if job.format.bits == 4:
        stored = decoding(w, [part.scales for part in params.a])
        job = job._replace(decoding=stored._replace(straddles=False))  # One variant serves every alignment.
    return job


def _linear(params: MmaParams, e: Linear, work: Gemm, job: Job) -> Job:
    for i, w in enumerate(work.w):
        params.a[i] = WeightPart.of(w, e.bias)
    params.out, params.zeroed, params.cols = Matrix.of(e.out), Matrix.of(e.out if e.zero_gaps else None), e.out.shape[1]
    return job._replace(output=e.out.dtype)


def _activate(params: MmaParams, e: Activate, work: Gemm, job: Job) -> Job:
    biases = () if e.bias is None else (e.bias,)
    for i, part in enumerate(WeightPart.of_first_gemm(work.w, biases, e.activation.gated, e.interleaved)):
        params.a[i] = part
    params.out, params.cols = Matrix.of(e.out), e.out.shape[1]
    job = job._replace(output=e.dtype, epilogue="Activation")
    if e.interleaved and job.major_a == "MN":  # A copy cannot take every other element of the contiguous axis.
        return job._replace(gate="Interleaved")
    return job._replace(gate="Split") if e.activation.gated else job


def _differentiate(params: MmaParams, e: ActivationGrad, work: Gemm, job: Job) -> Job:
    params.a[0], params.cols = WeightPart.of(work.w[0], None), work.w[0].values.shape[1]
    params.preactivation_grad = Matrix.of(e.preactivation_grad)
    params.weighted_activation = Matrix.of(e.weighted_activation)
    params.topk_weight_grads = address(e.topk_weight_grads)
    return job._replace(epilogue="Backward")
