"""Runs a scheduled step as forward passes: on the paged path, or with the model's own cache."""

import logging
import weakref
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from tailrace.backends.autodeploy.lora import Overrides
from tailrace.backends.autodeploy.model import Model, describe
from tailrace.backends.autodeploy.paged import PagedPath
from tailrace.backends.autodeploy.sequences import TYPE_INPUTS, Piece, Sequences
from tailrace.backends.interface import Step
from tailrace.ops.interface import Integers

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")

logger = logging.getLogger(__name__)


class ResumeMode(NamedTuple):
    """How a model that keeps its own cache can continue a sequence."""

    resumes: Literal["in chunks", "a token at a time", "from the start"]
    takes_positions: bool


# These are tried in order, from the fastest.
RESUME_MODES = [
    ResumeMode("in chunks", True),
    ResumeMode("in chunks", False),
    ResumeMode("a token at a time", True),
    ResumeMode("a token at a time", False),
    ResumeMode("from the start", False),
]


class StatefulPath:
    def __init__(self, model: Model, sequences: Sequences, mode: ResumeMode) -> None:
        self._model, self._sequences, self._mode = model, sequences, mode
        self.states: dict[int, dict[str, Any]] = {}
        """By slot: the model's cache, under the name of its argument."""
        self._owners: dict[int, int] = {}

    def release(self, step: Step) -> None:
        """Frees stale caches. Blocks only account for memory here, so reusing one frees its last owner."""
        for admission in step.new_sequences:
            self.states.pop(admission.slot, None)
            self._owners = {block: slot for block, slot in self._owners.items() if slot != admission.slot}
        for _, slot, _, blocks in step.new_blocks:
            for block in blocks:
                if (owner := self._owners.get(block, slot)) != slot:
                    self.states.pop(owner, None)
                self._owners[block] = slot

    def joins(self, before: Piece, piece: Piece) -> bool:
        return False

    def run(self, pieces: Sequence[Piece], wanted: Integers) -> Tensor:
        (piece,) = pieces
        if self._mode.resumes == "from the start":
            return self._forward(piece._replace(start=0), wanted + piece.start, {"use_cache": False})
        if self._mode.resumes == "in chunks" or not piece.start:
            return self._resume(piece, wanted)
        singles = (piece._replace(start=at, end=at + 1) for at in range(piece.start, piece.end))
        return torch.cat(
            [self._resume(single, wanted[wanted == row] - row) for row, single in enumerate(singles)]
        )

    def fail(self, pieces: Sequence[Piece], dtype: torch.dtype) -> None:
        self.states.pop(pieces[0].slot, None)

    def _resume(self, piece: Piece, wanted: Integers) -> Tensor:
        state = self.states[piece.slot] if piece.start else self._new_state()
        return self._forward(piece, wanted, {"use_cache": True, **state})

    def _new_state(self) -> dict[str, Any]:
        """Makes a cache as `generate` does. The models that cannot use it make their own."""
        model = self._model
        if "cache" in model.arguments and model.module._supports_default_dynamic_cache():
            return {"cache": DynamicCache(config=model.config)}
        return {}

    def _forward(self, piece: Piece, wanted: Integers, caching: dict[str, Any]) -> Tensor:
        inputs = self._sequences.inputs([piece], self._sequences.batch([piece])[0])
        if not self._mode.takes_positions:
            del inputs["position_ids"]
        for types in inputs.keys() & TYPE_INPUTS:  # The model builds its mask from all the keys' types.
            inputs[types] = self._model.tensor(
                self._sequences.tokens[piece.slot, None, : piece.end] == self._model.image_token
            )
        logits, output = self._model.run(inputs | caching, wanted)
        if caching["use_cache"]:
            given = {**caching, **output}
            name = next((name for name in _CACHE_NAMES if name in given), None)
            if name is None:
                raise NotImplementedError("it returns no cache")
            self.states[piece.slot] = {name: given[name]}
        return logits


def state_bytes(state: object, seen: set[int] | None = None) -> int:
    """Returns the total size of the tensors that are reachable from `state`."""
    seen = set() if seen is None else seen
    if id(state) in seen or isinstance(state, torch.nn.Module | type | np.ndarray):
        return 0
    seen.add(id(state))
    if isinstance(state, Tensor):
        return state.nbytes
    if isinstance(state, dict):
        state = list(state.values())
    inner = state if isinstance(state, list | tuple) else getattr(state, "__dict__", {}).values()
    return sum(state_bytes(each, seen) for each in inner)


class Stepper:
    def __init__(self, model: Model, sequences: Sequences, path: PagedPath | StatefulPath) -> None:
        self.sequences, self.path = sequences, path
        self.survives_errors = False
        """If true, a sequence on which the model raises gets NaN logits, and the others continue."""
        self._model = model
        self._failed: set[int] = set()
        # By slot. Its requests keep an adapter alive, and a slot that one of them once had must not.
        self._adapters: weakref.WeakValueDictionary[int, Overrides] = weakref.WeakValueDictionary()

    @torch.inference_mode()
    def run(self, step: Step, wanted: Integers) -> Tensor:
        """Runs the step, and returns the logits of the `wanted` rows."""
        self.sequences.apply(step)
        self._failed.difference_update(admission.slot for admission in step.new_sequences)
        for admission in step.new_sequences:
            self._adapters.pop(admission.slot, None)
            if admission.adapter is not None:
                self._adapters[admission.slot] = admission.adapter.weights
        if isinstance(self.path, StatefulPath):
            self.path.release(step)
        rows, places = np.unique(wanted, return_inverse=True)
        logits, first = [], 0
        # Keep the step's order: a sequence may read shared blocks that an earlier one has just filled.
        for pieces in self._passes(step):
            end = first + sum(piece.end - piece.start for piece in pieces)
            adapter = self._adapters.get(pieces[0].slot)
            with adapter.applied() if adapter else nullcontext():
                logits.append(self._run(pieces, rows[(rows >= first) & (rows < end)] - first))
            first = end
        joined = logits[0] if len(logits) == 1 else torch.cat(logits)
        return joined if np.array_equal(rows, wanted) else joined[self._model.tensor(places)]

    def _passes(self, step: Step) -> Iterator[list[Piece]]:
        pieces: list[Piece] = []
        for piece in self.sequences.pieces(step):
            if pieces and not (
                self.path.joins(pieces[-1], piece)
                and self._failed.isdisjoint((pieces[-1].slot, piece.slot))
                and self._adapters.get(pieces[-1].slot) is self._adapters.get(piece.slot)
            ):
                yield pieces
                pieces = []
            pieces.append(piece)
        yield pieces

    def _run(self, pieces: list[Piece], wanted: Integers) -> Tensor:
        first = pieces[0]
        if len(pieces) > 1 or first.slot not in self._failed:
            try:
                return self.path.run(pieces, wanted)
            except Exception as error:
                if not self.survives_errors or isinstance(error, torch.AcceleratorError):
                    raise
                reason = describe(error)
            # Bisect down to the failing token, since other sequences may share the blocks before it.
            if self.path.joins(first, first) and (len(pieces) > 1 or first.end - first.start > 1):
                front, back = _bisect(pieces)
                rows = sum(piece.end - piece.start for piece in front)
                return torch.cat(
                    [self._run(front, wanted[wanted < rows]), self._run(back, wanted[wanted >= rows] - rows)]
                )
            logger.error("The model failed on a sequence: %a", reason)
            self._failed.add(first.slot)
        self.path.fail(pieces, self._model.module.dtype)
        return torch.full((len(wanted), self._model.vocab_size), np.nan, device=self._model.place)


def _bisect(pieces: list[Piece]) -> tuple[list[Piece], list[Piece]]:
    if count := len(pieces) // 2:
        return pieces[:count], pieces[count:]
    (piece,) = pieces
    middle = (piece.start + piece.end) // 2
    return [piece._replace(end=middle)], [piece._replace(start=middle)]
