"""Adds the three things that torchtitan's experts need and torch 2.11 lacks. Import it before their modules."""

import functools
import importlib.util
import inspect
import sys
import types

import torch

if "recompile_limit" not in inspect.signature(torch.compile).parameters:
    _compile = torch.compile

    @functools.wraps(_compile)
    def _compile_without_limit(*arguments, recompile_limit=None, **options):
        """torchtitan passes it for its attention, which no test calls."""
        return _compile(*arguments, **options)

    torch.compile = _compile_without_limit

if importlib.util.find_spec(_ANNOTATIONS := "torch.cuda._graph_annotations") is None:
    sys.modules[_ANNOTATIONS] = types.ModuleType(_ANNOTATIONS)
    sys.modules[_ANNOTATIONS].get_kernel_annotations = None  # Only its trainer's CUDA graphs call it.

if not hasattr(torch.compiler, "_is_non_strict_tracing"):
    torch.compiler._is_non_strict_tracing = lambda: False  # Its dispatcher asks, and no test traces that.
