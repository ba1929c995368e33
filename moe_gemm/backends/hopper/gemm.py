"""Single GEMMs: a setup launch and a GEMM launch."""

import torch

from moe_gemm.backends.fp8 import Scales
from moe_gemm.backends.hopper import tiles
from moe_gemm.backends.hopper.launch import Launcher, Rows, promotion_of
from moe_gemm.backends.hopper.prefetch import prefetch_for
from moe_gemm.backends.plan import new_plan, run_setup
from moe_gemm.groups import Groups
from moe_gemm.runtime.device import device_of


def forward(
    x: torch.Tensor,
    w: torch.Tensor,
    groups: Groups,
    bias: torch.Tensor | None,
    out: torch.Tensor,
    zero_gaps: bool,
    num_sms: int | None,
    scales: Scales | None = None,
) -> torch.Tensor:
    device, rows, (count, n, _) = device_of(x), x.shape[0], w.shape
    sms = device.usable_sms(num_sms)
    tile = tiles.for_gemm(rows, count, n, sms, promotion_of(scales))
    plan, spans = new_plan(x, count, tile.rows)
    run_setup(device, groups, rows, plan, prefetch=prefetch_for(w, rows, sms == device.sm_count))
    Launcher(device, plan, sms).linear(tile, [Rows(x)], [w], out, bias=bias, scales=scales, zero_gaps=zero_gaps)
    return spans


def wgrad(
    dy: torch.Tensor, x: torch.Tensor, groups: Groups, out: torch.Tensor, accumulate: bool, num_sms: int | None
) -> torch.Tensor:
    device, rows, count = device_of(x), x.shape[0], out.shape[0]
    sms = device.usable_sms(num_sms)
    tile = tiles.for_wgrad("None", sms)
    plan, spans = new_plan(x, count, tile.rows)
    run_setup(device, groups, rows, plan)
    Launcher(device, plan, sms).reduce(tile, Rows(dy), Rows(x), out, accumulate)
    return spans
