"""A worker reads one JSON request a line, and answers each with one line."""

import json
import os
import sys
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray


class Timing(NamedTuple):
    """Seconds since the prompts were handed over, and the tokens made by then over all prompts."""

    first_seconds: float
    first_tokens: int
    last_seconds: float
    last_tokens: int


class Engine(Protocol):
    def version(self) -> str: ...

    def generate(self, prompts: list[list[int]], new_tokens: int) -> Timing:
        """Greedy, past any end of sequence. A lone prompt that is repeated comes from the KV cache."""

    def logits(self, ids: list[int]) -> NDArray[np.float32]:
        """One row for each position."""


def serve(engine_class: Callable[..., Engine]) -> None:
    """The engine's settings are the first argument, as JSON."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever an engine prints goes to the log.
    engine = engine_class(**json.loads(sys.argv[1]))

    def save_logits(ids: list[int], path: str) -> None:
        np.save(path, engine.logits(ids))

    for line in sys.stdin:
        name, *arguments = json.loads(line)
        call = save_logits if name == "save_logits" else getattr(engine, name)
        print(json.dumps(call(*arguments)), file=replies, flush=True)
