"""Runs native targets on the CPU kernels."""

from tailrace.backends.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
