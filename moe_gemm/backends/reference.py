"""The CPU back end, in plain torch. It reads the sizes on the host, so bad ones raise at once."""

import torch

from moe_gemm.groups import Form, Groups, describe_bad_group


def _spans(groups: Groups, rows: int) -> list[tuple[int, int]]:
    values: list[int] = groups.values.tolist()
    starts: list[int] = [] if groups.starts is None else groups.starts.tolist()
    limit = groups.capacity if groups.form == Form.PADDED else rows
    spans, taken = [], 0
    for group, value in enumerate(values):
        start = starts[group] if starts else group * limit if groups.form == Form.PADDED else taken
        size = value - taken if groups.form == Form.OFFSETS else value
        if size < 0 or size > limit or (size and not taken <= start <= rows - size):
            like_offsets = groups.form == Form.SIZES and [0, *values, rows] == sorted([0, *values, rows])
            raise ValueError(describe_bad_group(groups.form, group, start, value, limit, like_offsets))
        spans.append((start if size else taken, size))
        taken = sum(spans[-1])
    return spans


def _product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    wide = torch.promote_types(a.dtype, torch.float32)
    with torch.autocast("cpu", enabled=False):
        return a.to(wide) @ b.to(wide)


def forward(
    x: torch.Tensor,
    w: torch.Tensor,
    groups: Groups,
    bias: torch.Tensor | None,
    out: torch.Tensor,
    zero_gaps: bool,
    num_sms: int | None,
) -> torch.Tensor:
    spans, taken = _spans(groups, len(x)), 0
    for group, (start, size) in enumerate([*spans, (len(x), 0)]):
        if zero_gaps:
            out[taken:start] = 0
        taken = start + size
        if size:
            product = _product(x[start:taken], w[group].T)
            out[start:taken] = product if bias is None else product + bias[group]
    return torch.tensor(spans, dtype=torch.int32, device="cpu")


def wgrad(
    dy: torch.Tensor, x: torch.Tensor, groups: Groups, out: torch.Tensor, accumulate: bool, num_sms: int | None
) -> torch.Tensor:
    spans = _spans(groups, len(x))
    for group, (start, size) in enumerate(spans):
        if size or not accumulate:
            product = _product(dy[start : start + size].T, x[start : start + size])
            out[group] = out[group] + product if accumulate else product
    return torch.tensor(spans, dtype=torch.int32, device="cpu")
