"""Runs native targets on one NVIDIA GPU."""

from tailrace.backends.cuda.backend import CudaBackend

__all__ = ["CudaBackend"]
