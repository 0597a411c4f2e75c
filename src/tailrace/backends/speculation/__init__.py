"""Speculative decoding: draft tokens ride along in a step whose time goes on reading the weights.

A draw depends only on the seed and the position, so a draft token is accepted exactly when it is the token
that is drawn there. What is drafted, and how much of it, changes the speed and nothing else.

To add a proposer, meet `drafts.Proposer` and name it in `SpeculativeRunner.of`.
"""

from tailrace.backends.speculation.runner import SpeculativeRunner

__all__ = ["SpeculativeRunner"]
