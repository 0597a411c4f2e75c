"""Runs a checkpoint's MTP layer beside its model, on any device.

The layer's row for a position reads the model's states there, and the token after it. It runs on every row
of every step, so its KV lies in the same blocks as the model's, and is shared and recomputed with them.
"""

from abc import ABC, abstractmethod
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np

from tailrace.backends.interface import NO_TOKEN
from tailrace.backends.slots import StepRows
from tailrace.config import LlmArgs, MTPDecodingConfig
from tailrace.errors import ConfigError
from tailrace.layers.decoder import MtpModule
from tailrace.layers.weights import Weights
from tailrace.ops import Ops, Tensor
from tailrace.ops.graph import Node
from tailrace.ops.interface import Integers

AnyTrace = TypeVar("AnyTrace")


class Traces(NamedTuple, Generic[AnyTrace]):
    forward: AnyTrace
    logits: AnyTrace | None
    """An encoder has none."""
    predict: AnyTrace | None = None
    mtp_logits: AnyTrace | None = None

    @classmethod
    def of(cls, kind: Any, model: Any, mtp_module: MtpModule | None) -> Self:
        """`kind` is the device's `Trace`."""
        own, width = (model, model.hidden_size) if mtp_module is None else (mtp_module, mtp_module.width)
        forward = kind.of_step(lambda ops: own.forward(ops, model.embed(ops)))
        logits = kind.of_rows(own.logits, width) if hasattr(own, "logits") else None
        if mtp_module is None:
            return cls(forward, logits)

        def predict(ops: Ops) -> Tensor:
            return mtp_module.predict(ops, ops.given(width), model.embed(ops))

        return cls(forward, logits, kind.of_step(predict), kind.of_rows(mtp_module.mtp_logits, width))

    @property
    def caching_nodes(self) -> list[Node]:
        """All that may keep something of a sequence."""
        traces: Any = self.forward, self.predict
        return [node for trace in traces if trace is not None for node in trace.nodes]


def mtp_module_of(model: Any, weights: Weights, args: LlmArgs) -> MtpModule | None:
    if not isinstance(args.speculative_config, MTPDecodingConfig):
        return None
    if not hasattr(model, "mtp_module"):
        raise ConfigError(f"MTP needs an MTP layer, and {type(model).__name__} models have none.")
    mtp_module: MtpModule = model.mtp_module(weights)
    return mtp_module


class MtpRunner(ABC):
    """See `interface.MtpLayer`. States are the device's own arrays, a row for each token."""

    def follow(self, states: Any, rows: StepRows) -> None:
        """After a step's sampling, with the states of all its rows."""
        self._states = self._predict(states, rows)
        places = zip(rows.slots[rows.wanted].tolist(), rows.positions[rows.wanted].tolist(), strict=True)
        self._row_at = {place: row for row, place in enumerate(places)}

    def draft(self, slots: list[int], positions: list[int], is_first: bool) -> list[int]:
        sources = [
            self._row_at.get((slot, at - (not is_first))) for slot, at in zip(slots, positions, strict=True)
        ]
        if None in sources:  # A chunk ended just before its last token.
            return [NO_TOKEN] * len(slots)
        states, own_slots, at = self._states[sources], *np.array([slots, positions], np.int32)
        if not is_first:
            self.follow(states, _singles(own_slots, at))
            states = self._states
        return self._draw(states, _singles(own_slots, at + 1))

    @abstractmethod
    def _predict(self, states: Any, rows: StepRows) -> Any:
        """For the wanted rows."""

    @abstractmethod
    def _draw(self, states: Any, rows: StepRows) -> list[int]:
        """With the slots' own settings, as the model would after these rows. Enters them in the history."""


def _singles(slots: Integers, positions: Integers) -> StepRows:
    return StepRows(positions, slots, np.arange(len(slots), dtype=np.int32), positions, np.ones_like(slots))
