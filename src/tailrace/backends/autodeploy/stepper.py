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

    @torch.inference_mode()
    def run(self, step: Step, wanted: Integers) -> Tensor:
        """The logits of those of the step's rows."""
        self.sequences.apply(step)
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
            if pieces and not self.path.joins(pieces[-1], piece):
                yield pieces
                pieces = []
            pieces.append(piece)
        yield pieces

    def _run(self, pieces: list[Piece], wanted: Integers) -> Tensor:
        try:
            return self.path.run(pieces, wanted)
        except Exception as error:
            if (
                not self.survives_errors
                or isinstance(error, torch.AcceleratorError)
                or self.path.joins(pieces[0], pieces[0])
            ):
                raise
            logger.error("The model failed on a sequence: %a", describe(error))
            self.path.fail(pieces, self._model.module.dtype)
            return torch.full((len(wanted), self._model.vocab_size), np.nan, device=self._model.place)
