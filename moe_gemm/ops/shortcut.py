"""Lets a warm eager `grouped_gemm` or `grouped_mm` without gradients skip checks, dispatcher and choice of kernel.

All of those depend only on a call's signature, so a call that has passed them vouches for later ones like it.
"""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch.autograd import forward_ad

from moe_gemm.backends import choice
from moe_gemm.backends.hopper.prepared import PreparedGemm
from moe_gemm.backends.layout import is_aligned, row_major_view
from moe_gemm.groups import Groups
from moe_gemm.ops.library import mark_written

Tensor = torch.Tensor
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_HINT_TYPES = (int, type(None))
_MOST_SIGNATURES = 1024
known: dict[Hashable, PreparedGemm] = {}


class Call(NamedTuple):
    x: Tensor
    w: Tensor
    groups: Groups
    bias: Tensor | None = None
    out: Tensor | None = None
    num_sms: int | None = None


def run_if_known(call: Call) -> Tensor | None:
    """The result, if a call like this one has been through `run_and_learn`. The arguments may be anything."""
    key = _signature(call)
    prepared = None if key is None else known.get(key)
    return None if prepared is None else _run(prepared, call)


def run_and_learn(call: Call) -> Tensor | None:
    """The result of a call whose arguments have been checked, if the Hopper kernel can take them as they are."""
    x, w, _, _, out, _ = call
    if (key := _signature(call)) is None or choice.preferred_backend(x.device) != "hopper":
        return None
    if x.ndim != 2 or x.numel() == 0 or w.numel() == 0 or w.shape[1] % 8:
        return None
    if not (is_aligned(x) and is_aligned(row_major_view(w)) and (out is None or is_aligned(out))):
        return None
    if len(known) >= _MOST_SIGNATURES:
        known.clear()
    prepared = known[key] = PreparedGemm(*call)
    return _run(prepared, call)


def _run(prepared: PreparedGemm, call: Call) -> Tensor:
    y = prepared(*call[:5])
    if call.out is not None:
        mark_written(y)
    return y


def _signature(call: Call) -> Hashable | None:
    """Everything about a call but addresses and contents, or None if it must go the whole way."""
    x, w, groups, bias, out, num_sms = call
    if torch.compiler.is_compiling() or type(x) not in _PLAIN_TYPES or not x.is_cuda or _is_watched():
        return None
    if type(num_sms) not in _HINT_TYPES or type(groups.expected_rows) not in _HINT_TYPES:
        return None
    parts: list[Hashable] = [choice.forced(), num_sms, groups.form, groups.capacity, groups.expected_rows]
    wants_grad, inputs = torch.is_grad_enabled(), (x, w, groups.values, groups.starts, bias)
    for tensor in (*inputs, out):
        if tensor is None:
            parts.append(None)
        elif type(tensor) not in _PLAIN_TYPES or (wants_grad and tensor.requires_grad):
            return None
        else:
            parts += tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device()
    if w is None or (x.data_ptr() | w.data_ptr()) % 16 or (out is not None and not _is_apart(out, inputs)):
        return None
    return tuple(parts)


def _is_apart(out: Tensor, inputs: tuple[Tensor | None, ...]) -> bool:
    """Whether `out` is aligned and in an allocation of its own. Within one, overlap takes a closer look."""
    storage = out.untyped_storage()
    start = storage.data_ptr()
    end = start + storage.nbytes()
    for tensor in inputs:
        if tensor is not None and start <= tensor.data_ptr() < end:
            return False
    return out.data_ptr() % 16 == 0


def _is_watched() -> bool:
    return bool(
        torch.is_autocast_enabled("cuda")
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
        or forward_ad._current_level >= 0
    )
