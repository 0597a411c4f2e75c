"""Speculative decoding: guessed tokens ride along in a step whose time goes on reading the weights.

A draw depends only on the seed and the position, so a guess stands exactly when it is the token drawn
there. What is guessed, and how much of it, changes the speed and nothing else.
"""

from tailrace.engine.speculation.scheduler import SpeculatingScheduler
from tailrace.engine.speculation.speculator import Speculator

__all__ = ["SpeculatingScheduler", "Speculator"]
