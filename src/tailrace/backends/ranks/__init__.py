"""A native target split over several devices. Each has a rank: a process with a backend for its part."""

from tailrace.backends.ranks.backend import RankedBackend

__all__ = ["RankedBackend"]
