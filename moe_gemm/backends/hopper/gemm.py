"""Single GEMMs: a setup launch and a GEMM launch."""

import torch

from moe_gemm.backends.fp8 import Scales
from moe_gemm.backends.hopper import tiles
from moe_gemm.backends.hopper.launch import Launcher, Rows, promotion_of
from moe_gemm.backends.hopper.prefetch import prefetch_for
from moe_gemm.backends.hopper.scale_layout import scales_for
from moe_gemm.backends.plan import new_plan, write_plan
from moe_gemm.groups import Groups
from moe_gemm.runtime.device import device_of

Tensor = torch.Tensor


def forward(
    x: Tensor,
    w: Tensor,
    groups: Groups,
    bias: Tensor | None,
    out: Tensor,
    zero_gaps: bool,
    num_sms: int | None,
    scales: Scales | None = None,
) -> Tensor:
    device, rows, (count, n, k) = device_of(x), x.shape[0], w.shape
    sms, live_rows = device.usable_sms(num_sms), min(rows, groups.expected_rows or rows)
    tile = tiles.for_gemm(live_rows, count, n, k * w.element_size(), sms, promotion_of(scales))
    plan, spans = new_plan(x, count, tile.rows)
    transpose = None
    if scales is not None:
        x_scale, transpose = scales_for(tile, scales.x, live_rows, count, n)
        scales = Scales(x_scale, scales.w, scales.fast_accum)
    write_plan(device, groups, rows, plan, prefetch=prefetch_for(w, rows, sms == device.sm_count), transpose=transpose)
    launcher = Launcher(device, plan, sms, live_rows)
    launcher.linear(tile, [Rows(x)], [w], out, bias=bias, scales=scales, zero_gaps=zero_gaps)
    return spans


def wgrad(dy: Tensor, x: Tensor, groups: Groups, out: Tensor, accumulate: bool, num_sms: int | None) -> Tensor:
    device, rows = device_of(x), x.shape[0]
    sms = device.usable_sms(num_sms)
    tile = tiles.for_wgrad("None", sms)
    plan, spans = new_plan(x, out.shape[0], tile.rows)
    write_plan(device, groups, rows, plan)
    Launcher(device, plan, sms, rows).reduce(tile, Rows(dy), Rows(x), out, accumulate)
    return spans
