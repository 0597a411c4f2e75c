"""A backend with no weights, for testing routers and front ends and for measuring our own overhead."""

from tailrace.backends.mocker.backend import MockerBackend
from tailrace.backends.mocker.checkpoint import WeightlessCheckpoint

__all__ = ["MockerBackend", "WeightlessCheckpoint"]
