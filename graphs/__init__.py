"""Capture a module or a function in a CUDA graph once, then replay it on new inputs."""

# Imports within this package are relative, because its folder is not named as it is installed.
from .captured import Captured, capture

__all__ = ["Captured", "capture"]
