"""Hands a prompt's KV from the engine that computed it to the engine that decodes."""

from tailrace.engine.handover.pieces import Piece, pieces_of
from tailrace.engine.handover.scheduler import BlockMemory, Found, LeasingScheduler, leasing

__all__ = ["BlockMemory", "Found", "LeasingScheduler", "Piece", "leasing", "pieces_of"]
