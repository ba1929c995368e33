"""Which back end serves a call. No module outside this package names one."""

import contextlib
import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from moe_gemm.backends import hopper, mma, portable, reference
from moe_gemm.backends.base import Backend, Gemm, Wgrad
from moe_gemm.runtime.device import Device, check_device, supported_capability
from moe_gemm.runtime.kernel import Kernel
from moe_gemm.runtime.layout import is_traced
from moe_gemm.weights import LayerWeights

BACKENDS: dict[str, Backend] = {"hopper": hopper, "mma": mma, "portable": portable, "reference": reference}
NAMES = tuple(BACKENDS)


def _checked(name: str | None, source: str) -> str | None:
    if name is not None and name not in NAMES:
        raise ValueError(f"{source} is {name!r}; it must be one of {NAMES}")
    return name


forced = _checked(os.environ.get("MOE_GEMM_BACKEND") or None, "MOE_GEMM_BACKEND")
_warned: set[str] = set()


@contextlib.contextmanager
def use_backend(name: str | None) -> Iterator[None]:
    """Forces "hopper", "mma", "portable" or "reference"; None restores the automatic choice.

    It holds for the whole process, because autograd runs backward passes on threads of its own.
    """
    global forced
    previous, forced = forced, _checked(name, "the back end")
    try:
        yield
    finally:
        forced = previous


def _usable(place: torch.device | Device | None) -> tuple[str, ...]:
    """The back ends for a device, fastest first. None is the CPU."""
    if isinstance(place, Device):
        capability = place.capability
    elif place is not None and place.type == "cuda":
        capability = supported_capability(place)
    else:
        return ("reference",)
    return ("hopper", "mma", "portable") if capability[0] == 9 else ("mma", "portable")


def _in_turn(usable: tuple[str, ...], first: str | None) -> tuple[str, ...]:
    return usable if first is None else usable[usable.index(first) :]


def candidates(place: torch.device | Device | None) -> tuple[str, ...]:
    """The back ends to ask in turn. Forcing one skips those before it. `torch.compile` can trace this."""
    if isinstance(place, torch.device):
        check_device(place)
    usable = _usable(place)
    if forced is not None and forced not in usable:
        where = place.arch if isinstance(place, Device) else place or "cpu"
        raise ValueError(f"the {forced} back end is forced, but tensors on {where} need {' or '.join(usable)}")
    return _in_turn(usable, forced)


def widens_fp8(gpu: Device | None) -> bool:
    """Whether the first back end to be asked wants 16-bit rows beside FP8 weights."""
    return BACKENDS[candidates(gpu)[0]].WIDENS_FP8


def choose(place: torch.device | Device | None, work: Gemm | Wgrad | LayerWeights) -> Backend | None:
    """The first back end that does not refuse the work. Having to pass over one is worth a warning."""
    names = candidates(place)
    for name in names:
        if (reason := BACKENDS[name].refusal(work)) is None:
            return BACKENDS[name]
        # An empty reason says that nothing is lost.
        if reason and name != names[-1] and not (isinstance(work, LayerWeights) and is_traced(work.w_out.values)):
            warn_slow_path(reason)
    return None


def layer_refusal(place: torch.device | Device | None, layer: LayerWeights) -> str | None:
    """If every back end refuses to fuse the layer, the fastest one's reason. It gives no warning."""
    reasons = {name: BACKENDS[name].refusal(layer) for name in candidates(place)}
    name, reason = next(iter(reasons.items()))
    return None if None in reasons.values() else f"on the {name} back end, {reason}"


def fusing(gpu: Device | None, layer: LayerWeights, options: Mapping[str, Any]) -> Backend:
    """The back end for a layer that was fused when it was traced or run forward, whatever has been forced since.

    The option "forced" says what was forced then. Backward must follow it, since each back end has its own tiles in the
    plan that it saves.
    """
    usable = _usable(gpu)
    for name in _in_turn(usable, options["forced"] if options["forced"] in usable else None):
        if BACKENDS[name].refusal(layer) is None:
            return BACKENDS[name]
    raise ValueError("this layer was traced for another GPU or other weights; compile or export it again")


def most_demanding_kernel() -> Kernel:
    """The kernel that includes the most of CUTLASS and CCCL, and so shows whether their versions go together."""
    return portable.kernel(torch.bfloat16, torch.bfloat16, a_row_major=True, b_row_major=False, aligned=True)


def warn_slow_path(reason: str) -> None:
    """Says, once per reason, that a call has missed the fast path."""
    if reason not in _warned:
        _warned.add(reason)
        warnings.warn(f"moe_gemm is taking a slower path: {reason}", stacklevel=2)
