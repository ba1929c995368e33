"""Lets a warm eager `grouped_gemm` without gradients skip its checks, the dispatcher and the choice of a kernel.

All of those depend only on a call's signature, so a call that has passed them vouches for later ones like it.
"""

from collections.abc import Hashable

import torch

from moe_gemm.backends import choice
from moe_gemm.backends.hopper.prepared import PreparedGemm
from moe_gemm.backends.layout import is_aligned, row_major_view
from moe_gemm.groups import Groups

Tensor = torch.Tensor
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_HINT_TYPES = (int, type(None))
_MOST_SIGNATURES = 1024
known: dict[Hashable, PreparedGemm] = {}


def signature(x: Tensor, w: Tensor, groups: Groups, bias: Tensor | None, num_sms: int | None) -> Hashable | None:
    """Everything about a call but addresses and contents, or None if torch needs to see the call."""
    if torch.compiler.is_compiling() or type(x) not in _PLAIN_TYPES or not x.is_cuda or _is_watched():
        return None
    if type(num_sms) not in _HINT_TYPES or type(groups.expected_rows) not in _HINT_TYPES:
        return None
    parts: list[Hashable] = [choice.forced(), num_sms, groups.form, groups.capacity, groups.expected_rows]
    wants_grad = torch.is_grad_enabled()
    for tensor in (x, w, groups.values, groups.starts, bias):
        if tensor is None:
            parts.append(None)
        elif type(tensor) not in _PLAIN_TYPES or (wants_grad and tensor.requires_grad):
            return None
        else:
            parts += tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device()
    return None if (x.data_ptr() | w.data_ptr()) % 16 else tuple(parts)


def _is_watched() -> bool:
    return bool(
        torch.is_autocast_enabled("cuda")
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
    )


def learn(
    key: Hashable, x: Tensor, w: Tensor, groups: Groups, bias: Tensor | None, num_sms: int | None
) -> PreparedGemm | None:
    """Prepares a call whose arguments have been checked, if the Hopper kernel can take them as they are."""
    if choice.preferred_backend(x.device) != "hopper" or x.ndim != 2 or not (x.numel() and w.numel()):
        return None
    if not (is_aligned(x) and is_aligned(row_major_view(w)) and w.shape[1] % 8 == 0):
        return None
    if len(known) >= _MOST_SIGNATURES:
        known.clear()
    prepared = known[key] = PreparedGemm(x, w, groups, bias, num_sms)
    return prepared
