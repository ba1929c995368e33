"""Tells `capture` which modules it may pad with expert id -1, without its having to import them."""

from collections.abc import Callable
from typing import TypeVar

_Forward = TypeVar("_Forward", bound=Callable[..., object])

# Functions rather than classes: a subclass that replaces `forward` may take other arguments.
_forwards: set[object] = set()


def skips_negative_ids(forward: _Forward) -> _Forward:
    """Marks a `forward(x, topk_ids, topk_weights)` for which a slot with id -1 reaches no expert."""
    _forwards.add(forward)
    return forward


def is_marked(forward: object) -> bool:
    return forward in _forwards
