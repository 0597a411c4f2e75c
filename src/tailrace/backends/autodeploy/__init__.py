"""Serves any causal model that transformers has, on our kernels and under our scheduler."""

from tailrace.backends.autodeploy.backend import AutoDeployBackend

__all__ = ["AutoDeployBackend"]
