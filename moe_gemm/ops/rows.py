"""Views of rows and of the groups that an op reports."""

import torch

from moe_gemm.groups import Groups

Tensor = torch.Tensor


def as_matrix(rows: Tensor) -> Tensor:
    """[G, capacity, columns] as [G * capacity, columns]; a matrix as it is."""
    return rows.flatten(0, 1) if rows.ndim == 3 else rows


def shaped_like(matrix: Tensor, rows: Tensor) -> Tensor:
    """Undoes `as_matrix` for a result that has a row for each of `rows`."""
    return matrix.unflatten(0, rows.shape[:2]) if rows.ndim == 3 else matrix


def write_back(matrix: Tensor, out: Tensor) -> Tensor:
    """Completes a write to `as_matrix(out)`, which is a copy when the groups are not evenly spaced rows."""
    if out.ndim == 3 and out.shape[0] > 1 and out.shape[1] > 1 and out.stride(0) != out.shape[1] * out.stride(1):
        out.copy_(shaped_like(matrix, out))
    return out


def groups_of(spans: Tensor, expected_rows: int | None) -> Groups:
    """The groups as an op used them, from its [G, 2] report. They are valid, and private to that call."""
    return Groups.from_spans(spans[:, 0], spans[:, 1]).expecting(expected_rows)


def live_rows(spans: Tensor, rows: int) -> Tensor:
    """Bool [rows, 1]: whether each row is in a group."""
    ends, row = spans.sum(1), torch.arange(rows, device=spans.device)
    group = torch.searchsorted(ends, row, right=True).clamp(max=spans.shape[0] - 1)
    return ((row >= spans[:, 0][group]) & (row < ends[group]))[:, None]
