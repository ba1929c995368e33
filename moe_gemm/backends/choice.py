"""Which back end serves a call."""

import contextlib
import os
import warnings
from collections.abc import Iterator

import torch

from moe_gemm.runtime.device import stand_in

NAMES = ("hopper", "portable", "reference")


def _checked(name: str | None, source: str) -> str | None:
    if name is not None and name not in NAMES:
        raise ValueError(f"{source} is {name!r}; it must be one of {NAMES}")
    return name


_forced = _checked(os.environ.get("MOE_GEMM_BACKEND") or None, "MOE_GEMM_BACKEND")
_warned: set[str] = set()


@contextlib.contextmanager
def use_backend(name: str | None) -> Iterator[None]:
    """Forces "hopper", "portable" or "reference"; None restores the automatic choice.

    It holds for the whole process, because autograd runs backward passes on threads of its own.
    """
    global _forced
    previous, _forced = _forced, _checked(name, "the back end")
    try:
        yield
    finally:
        _forced = previous


def _for_gpu(device: torch.device, major: int, minor: int) -> tuple[str, ...]:
    if major < 8:
        raise ValueError(f"{device} is SM{major}{minor}; moe_gemm needs SM80 or later")
    return ("hopper", "portable") if major == 9 else ("portable",)


def forced() -> str | None:
    return _forced


def preferred_backend(device: torch.device) -> str:
    """The back end for aligned tensors on `device`. `torch.compile` can trace this."""
    if device.type not in ("cpu", "cuda", "meta"):
        raise ValueError(f"the tensors are on {device}; moe_gemm runs on cuda and cpu")
    usable: tuple[str, ...] = ("reference",)
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        usable = _for_gpu(device, properties.major, properties.minor)
    elif device.type == "meta" and (gpu := stand_in()) is not None:
        usable = _for_gpu(device, *gpu.capability)
    if _forced is not None and _forced not in usable:
        raise ValueError(f"the {_forced} back end is forced, but tensors on {device} need {' or '.join(usable)}")
    return _forced or usable[0]


def warn_slow_path(reason: str) -> None:
    """Says, once per reason, that a call has missed the fast path."""
    if reason not in _warned:
        _warned.add(reason)
        warnings.warn(f"moe_gemm is taking a slower path: {reason}", stacklevel=2)
