"""Single GEMMs: a setup launch and a GEMM launch."""

from collections.abc import Callable

import torch

from moe_gemm.backends.fp8 import Scales
from moe_gemm.backends.hopper import tiles
from moe_gemm.backends.hopper.launch import Launcher, Rows, promotion_of
from moe_gemm.backends.hopper.prefetch import prefetch_for
from moe_gemm.backends.hopper.variant import Tile
from moe_gemm.backends.plan import new_plan, setup_launch
from moe_gemm.backends.structs import Launch
from moe_gemm.groups import Groups
from moe_gemm.runtime.device import device_of

Tensor = torch.Tensor


def launch_forward(
    emit: Callable[[Launch], None],
    x: Tensor,
    w: Tensor,
    groups: Groups,
    bias: Tensor | None,
    out: Tensor,
    zero_gaps: bool,
    num_sms: int | None,
    scales: Scales | None,
) -> tuple[Tile, Tensor]:
    """Hands `forward`'s launches to `emit`. Returns the tile and the spans."""
    device, rows, (count, n, k) = device_of(x), x.shape[0], w.shape
    sms, live_rows = device.usable_sms(num_sms), min(rows, groups.expected_rows or rows)
    tile = tiles.for_gemm(live_rows, count, n, k * w.element_size(), sms, promotion_of(scales))
    plan, spans = new_plan(x, count, tile.rows)
    emit(setup_launch(device, groups, rows, plan, prefetch=prefetch_for(w, rows, sms == device.sm_count)))
    launcher = Launcher(device, plan, sms, live_rows, emit)
    launcher.linear(tile, [Rows(x)], [w], out, bias=bias, scales=scales, zero_gaps=zero_gaps)
    return tile, spans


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
    return launch_forward(Launch.run, x, w, groups, bias, out, zero_gaps, num_sms, scales)[1]


def wgrad(dy: Tensor, x: Tensor, groups: Groups, out: Tensor, accumulate: bool, num_sms: int | None) -> Tensor:
    device, rows = device_of(x), x.shape[0]
    sms = device.usable_sms(num_sms)
    tile = tiles.for_wgrad("None", sms)
    plan, spans = new_plan(x, out.shape[0], tile.rows)
    setup_launch(device, groups, rows, plan).run()
    Launcher(device, plan, sms, rows, Launch.run).reduce(tile, Rows(dy), Rows(x), out, accumulate)
    return spans
