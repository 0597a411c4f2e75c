"""Runs native targets on the CPU kernels."""

from tailrace.backends.native.backend import NativeBackend

__all__ = ["NativeBackend"]
