"""Scheduling, the KV block pool and the step loop. Integers only: no text and no tensors."""

from tailrace.engine.loop import Engine
from tailrace.engine.messages import EngineStats, SequenceRequest, SequenceUpdate, StepReport
from tailrace.engine.process import EngineProcess

__all__ = ["Engine", "EngineProcess", "EngineStats", "SequenceRequest", "SequenceUpdate", "StepReport"]
