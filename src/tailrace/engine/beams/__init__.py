"""Beam search. Each token of each beam is a short sequence, which starts from its parent's KV blocks."""

from tailrace.engine.beams.scheduler import BeamScheduler

__all__ = ["BeamScheduler"]
