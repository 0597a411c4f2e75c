"""A backend with no weights, for testing routers and front ends and for measuring our own overhead."""

from tailrace.backends.mocker.backend import MockerBackend, WeightlessCheckpoint

__all__ = ["MockerBackend", "WeightlessCheckpoint"]
