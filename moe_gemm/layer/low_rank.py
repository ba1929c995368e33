"""A LoRA's share of the layer. A thin GEMM takes the rows down to the rank, and the main GEMM goes on through the rest.

Forward, x @ a.T meets b. Backward, a gradient times b meets a.T. So no matrix of a weight's size is ever formed. Each
pass rounds the factors for itself, with the scale in the thin GEMM's, so no copy of them is saved.
"""

from typing import cast

from moe_gemm.backends import factors
from moe_gemm.backends.base import Gemm, Linear, LowRank, Rows, Schedule, Slots, Wgrad
from moe_gemm.checks import wide_dtype
from moe_gemm.formats.base import PLAIN, Operand
from moe_gemm.groups import Groups
from moe_gemm.lora import LoRA
from moe_gemm.runtime.builder import Ref
from moe_gemm.runtime.layout import is_aligned


def forward_term(
    schedule: Schedule, x: Rows, lora: LoRA, saved: Ref | None = None, grouping: Groups | Slots | None = None
) -> LowRank:
    """`saved` receives scale * x @ a.T, which is all that backward needs besides the factors."""
    builder, dtype = schedule.builder, x.values.dtype
    a = factors.pack(builder, cast(Ref, lora.a), 1, dtype, lora.scale)
    b = factors.pack(builder, cast(Ref, lora.b), 2, dtype)
    reduced = saved or builder.empty((len(x), a.shape[1]), dtype)
    schedule.run(Gemm((x,), (Operand(PLAIN.name, a),), Linear(reduced), grouping, is_thin=True))
    return LowRank(reduced, b)


def backward_term(schedule: Schedule, grad: Rows, lora: LoRA) -> LowRank:
    """For the GEMM that takes a projection's gradient back to its input. The term's `x` also gives a's gradient."""
    return forward_term(schedule, grad, LoRA(lora.b.mT, lora.a.mT, lora.scale))


def factor_grad(schedule: Schedule, reduced: Ref, rows: Rows, out: Ref) -> None:
    """Writes each group's reduced.T @ rows to `out`, which is [E, r, columns]: a's gradient, or b's transposed."""
    builder, wide = schedule.builder, wide_dtype(reduced.dtype)
    is_direct = out.dtype in (reduced.dtype, wide) and is_aligned(out)
    target = out if is_direct else builder.empty(out.shape, wide)
    schedule.run(Wgrad(Rows(reduced.narrow(1, 0, out.shape[1])), rows, target, accumulate=False))
    if not is_direct:
        factors.unpack(builder, target, out)
