"""Launches of the Hopper kernel over one plan. Every tensor is already aligned."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from moe_gemm.activation import Activation, split_gate
from moe_gemm.backends.hopper import params as maps
from moe_gemm.backends.hopper.params import ActivationParams, Bias, GemmParams
from moe_gemm.backends.hopper.tiles import reads_weights_once
from moe_gemm.backends.hopper.variant import LINE_BYTES, Job, Operand, Tile, kernel
from moe_gemm.backends.layout import is_row_major, row_major_view
from moe_gemm.backends.structs import Matrix, Plan, Reals
from moe_gemm.runtime.device import Device
from moe_gemm.runtime.kernel import address

Tensor = torch.Tensor


@dataclass(frozen=True)
class Rows:
    """A token matrix. With an `index`, row r of the plan is `matrix[index[r]]`."""

    matrix: Tensor
    index: Tensor | None = None

    def __len__(self) -> int:
        return (self.matrix if self.index is None else self.index).shape[0]

    @property
    def gathered(self) -> Operand:
        return "None" if self.index is None else "B"


def _major(w: Tensor) -> Literal["K", "MN"]:
    return "K" if is_row_major(w) else "MN"


def _bias(bias: Tensor | None) -> Bias:
    return Bias() if bias is None else Bias(bias.data_ptr(), bias.stride(0), 0, bias.stride(1))


def _activation(activation: Activation, interleaved: bool) -> ActivationParams:
    return ActivationParams(activation.alpha, activation.limit or math.inf, activation.up_offset, interleaved)


def _gather(params: GemmParams, rows: Rows) -> None:
    params.gathered, params.gather_index = Matrix.of(rows.matrix), address(rows.index)


def _operands(tile: Tile, weights: Sequence[Tensor], parts: Sequence[Rows]) -> GemmParams:
    """Parameters with A and B filled in. Two `parts` are multiplied with one weight each, and summed."""
    params = GemmParams()
    for i, w in enumerate(weights):
        params.a[i] = maps.stacked_map(row_major_view(w))
    for i, rows in enumerate(parts):
        if rows.index is None:
            params.b[i] = maps.rows_map(rows.matrix, tile.box_rows)
        else:
            _gather(params, rows)
    _, params.cols, params.depth = weights[0].shape
    params.rows = len(parts[0])
    params.part_steps = -(-params.depth * weights[0].element_size() // LINE_BYTES)
    params.steps = params.part_steps * len(parts)
    return params


@dataclass(frozen=True)
class Launcher:
    """Runs GEMMs on at most `sms` SMs. The tile of one that follows the plan's token tiles must have room for them."""

    device: Device
    plan: Plan
    sms: int

    def linear(
        self,
        tile: Tile,
        parts: Sequence[Rows],
        weights: Sequence[Tensor],
        out: Tensor,
        *,
        bias: Tensor | None = None,
        row_scale: Tensor | None = None,
        zero_gaps: bool = False,
        follows_gemm: bool = False,
    ) -> None:
        """out = (the sum of part @ weight.T, plus bias) * row_scale.

        `follows_gemm` promises that the previous launch was a GEMM on the same plan, which did not write the weights.
        """
        params = _operands(tile, weights, parts)
        params.out = maps.ragged_store_map(out, tile.store_lines)
        params.bias, params.output_scale, params.plan_is_old = (
            _bias(bias),
            Reals.of(row_scale),
            follows_gemm,
        )
        if zero_gaps:
            params.zeroed = Matrix.of(out)
        job = Job(weights[0].dtype, out.dtype, "LinearEpilogue", "Rows", _major(weights[0]), parts[0].gathered)
        self._launch(job, tile, params)

    def activate(
        self,
        tile: Tile,
        x: Rows,
        weights: Sequence[Tensor],
        out: Tensor,
        activation: Activation,
        *,
        interleaved: bool,
        bias: Tensor | None,
        row_scale: Tensor | None,
        preactivation: Tensor | None,
    ) -> None:
        """out = activation(x @ w.T * row_scale + bias), where `weights` is (w,) or w's (gate, up) parts.

        `preactivation` receives the activation's argument, always with the gate half first.
        """
        gate: Literal["None", "Split", "Interleaved"] = "Split" if activation.gated else "None"
        if activation.gated and len(weights) == 1:
            if interleaved and _major(weights[0]) == "MN":
                gate = "Interleaved"  # TMA cannot take every other element of the contiguous axis
            else:
                weights = split_gate(weights[0], 1, interleaved)
        params = _operands(tile, weights, [x])
        params.out = maps.ragged_store_map(out, tile.store_lines)
        params.bias, params.input_scale = _bias(bias), Reals.of(row_scale)
        if gate == "Split":
            params.bias.part_stride = params.bias.stride * (1 if interleaved else params.cols)
            params.bias.stride *= 2 if interleaved else 1
        params.activation = _activation(activation, interleaved)
        if preactivation is not None:
            params.saves_preactivation = True
            for i, part in enumerate(preactivation.split(out.shape[1], dim=1)):
                params.saved[i] = maps.ragged_store_map(part, tile.store_lines)
        job = Job(
            out.dtype, out.dtype, "ActivationEpilogue", "Rows", _major(weights[0]), x.gathered, gate, activation.name
        )
        self._launch(job, tile, params)

    def differentiate(
        self,
        tile: Tile,
        dy: Rows,
        w_out: Tensor,
        preactivation: Tensor,
        activation: Activation,
        *,
        interleaved: bool,
        row_scale: Tensor | None,
        preactivation_grad: Tensor | None,
        scaled_activation: Tensor | None,
        scale_grad: Tensor | None,
    ) -> None:
        """Multiplies `dy` by `w_out` and goes back through the activation; see backward_epilogue.cuh."""
        w = w_out.mT
        params = _operands(tile, [w], [dy])
        params.activation, params.output_scale = _activation(activation, interleaved), Reals.of(row_scale)
        params.preactivation, params.preactivation_grad = Matrix.of(preactivation), Matrix.of(preactivation_grad)
        params.scaled_activation, params.scale_grad = Matrix.of(scaled_activation), address(scale_grad)
        job = Job(w.dtype, w.dtype, "BackwardEpilogue", "Rows", _major(w), dy.gathered, activation=activation.name)
        self._launch(job, tile, params)

    def reduce(self, tile: Tile, left: Rows, right: Rows, out: Tensor, accumulate: bool) -> None:
        """out[g] = left[rows of g].T @ right[rows of g], for a row-major `out`. At most one side is gathered."""
        params = GemmParams()
        for slots, rows in ((params.a, right), (params.b, left)):
            if rows.index is None:
                slots[0] = maps.reduced_rows_map(rows.matrix)
            else:
                _gather(params, rows)
        params.out = maps.stacked_map(out, tile.store_lines * 2 // out.element_size())
        _, params.rows, params.cols = out.shape
        params.accumulate = accumulate
        gathered: Operand = "A" if right.index is not None else left.gathered
        self._launch(Job(left.matrix.dtype, out.dtype, "PlainEpilogue", "Depth", "MN", gathered), tile, params)

    def _launch(self, job: Job, tile: Tile, params: GemmParams) -> None:
        groups = self.plan.groups
        params.plan = self.plan
        params.col_tiles = -(-params.cols // (tile.cols // 2 if job.gate == "Split" else tile.cols))
        if job.ragged == "Rows":
            params.evicts_a = reads_weights_once(params.rows, groups)
            most_row_tiles = min(params.rows, groups + params.rows // self.plan.tile_rows)
        else:
            most_row_tiles = groups * -(-params.rows // tile.rows)
        clusters = min(self.sms // tile.cluster, most_row_tiles * params.col_tiles)
        kernel(job, tile).launch(self.device, clusters * tile.cluster, params)
