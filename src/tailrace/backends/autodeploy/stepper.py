"""A scheduled step as passes through the model."""

import logging
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from tailrace.backends.autodeploy.model import Model, describe
from tailrace.backends.autodeploy.paged import PagedPath
from tailrace.backends.autodeploy.sequences import Piece, Sequences
from tailrace.backends.autodeploy.stateful import StatefulPath
from tailrace.backends.interface import Step
from tailrace.ops.interface import Integers

logger = logging.getLogger(__name__)


class Stepper:
    def __init__(self, model: Model, sequences: Sequences, path: PagedPath | StatefulPath) -> None:
        self.sequences, self.path = sequences, path
        self.survives_errors = False
        """If so, a pass that fails for one sequence's sake gives it logits that are not finite."""
        self._model = model
        self._failed: set[int] = set()

    @torch.inference_mode()
    def run(self, step: Step, wanted: Integers) -> Tensor:
        """The logits of those of the step's rows."""
        self.sequences.apply(step)
        self._failed.difference_update(admission.slot for admission in step.new_sequences)
        if isinstance(self.path, StatefulPath):
            self.path.release(step)
        rows, places = np.unique(wanted, return_inverse=True)
        logits, first = [], 0
        # In the step's order: a sequence may read blocks that one before it has just filled.
        for pieces in self._passes(step):
            end = first + sum(piece.end - piece.start for piece in pieces)
            logits.append(self._run(pieces, rows[(rows >= first) & (rows < end)] - first))
            first = end
        joined = logits[0] if len(logits) == 1 else torch.cat(logits)
        return joined if np.array_equal(rows, wanted) else joined[self._model.tensor(places)]

    def _passes(self, step: Step) -> Iterator[list[Piece]]:
        pieces: list[Piece] = []
        for piece in self.sequences.pieces(step):
            if pieces and not (
                self.path.joins(pieces[-1], piece) and self._failed.isdisjoint((pieces[-1].slot, piece.slot))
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
            # Down to the token at fault, since other sequences may share the blocks before it.
            if self.path.joins(first, first) and (len(pieces) > 1 or first.end - first.start > 1):
                front, back = _halves(pieces)
                rows = sum(piece.end - piece.start for piece in front)
                return torch.cat(
                    [self._run(front, wanted[wanted < rows]), self._run(back, wanted[wanted >= rows] - rows)]
                )
            logger.error("The model failed on a sequence: %a", reason)
            self._failed.add(first.slot)
        self.path.fail(pieces, self._model.module.dtype)
        return torch.full((len(wanted), self._model.vocab_size), np.nan, device=self._model.place)


def _halves(pieces: list[Piece]) -> tuple[list[Piece], list[Piece]]:
    if count := len(pieces) // 2:
        return pieces[:count], pieces[count:]
    (piece,) = pieces
    middle = (piece.start + piece.end) // 2
    return [piece._replace(end=middle)], [piece._replace(start=middle)]
