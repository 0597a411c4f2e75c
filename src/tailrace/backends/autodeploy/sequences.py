"""The running sequences, and the conversion of their chunks to a transformers model's inputs."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from tailrace.backends.autodeploy.kernels import BLOCK_SIZE
from tailrace.backends.autodeploy.model import Model, describe
from tailrace.backends.interface import Image, NewSequence, Step
from tailrace.ops import Batch
from tailrace.ops.cpu.device import reserve
from tailrace.ops.interface import Integers

# These model inputs have a value for each token, which is 1 inside an image.
TYPE_INPUTS = ("token_type_ids", "mm_token_type_ids")


class Piece(NamedTuple):
    """A range of one sequence's positions that is all text, or lies within one image's placeholders."""

    slot: int
    start: int
    end: int
    image: Image | None = None


class Sequences:
    def __init__(self, model: Model, slots: int, context: int) -> None:
        self.tokens = reserve(slots, context, np.int32)
        self.block_tables = reserve(slots, -(-context // BLOCK_SIZE), np.int32)
        self._model = model
        self._images: dict[int, Sequence[Image]] = {}
        self._positions: dict[int, Any] = {}
        """By slot: the M-RoPE position ids of a prompt with images, as [axis, position]."""
        self._position_errors: dict[int, tuple[int, str]] = {}
        """By slot: where the first image starts, and why the model could not compute its position ids."""

    def apply(self, step: Step) -> None:
        for admission in step.new_sequences:
            self._admit(admission)
        for _, slot, first, blocks in step.new_blocks:
            self.block_tables[slot, first : first + len(blocks)] = blocks

    def pieces(self, step: Step) -> Iterator[Piece]:
        for slot, start, count in zip(step.slots, step.starts, step.counts, strict=True):
            end = start + count
            images = self._images[slot]
            # Drop finished images, or an idle slot would keep those of its last request.
            self._images[slot] = [image for image in images if image.rows[-1] >= end]
            for image in images:
                first, last = max(start, image.rows[0]), min(end, image.rows[-1] + 1)
                if first < last:
                    if start < first:
                        yield Piece(slot, start, first)
                    yield Piece(slot, first, last, image)
                    start = last
            if start < end:
                yield Piece(slot, start, end)

    def batch(self, pieces: Sequence[Piece]) -> tuple[Batch, Integers]:
        """Returns the batch and each piece's token count. A piece with an image must be the only one."""
        slots, starts, ends = np.array([piece[:3] for piece in pieces], np.int32).T
        counts = ends - starts
        row_slots = slots.repeat(counts)
        positions = np.arange(len(row_slots), dtype=np.int32) + (ends - counts.cumsum(dtype=np.int32)).repeat(
            counts
        )
        ids = self.tokens[row_slots, positions]
        seen = np.zeros_like(positions)
        if pieces[0].image is not None:
            # An image token attends up to the end of its run of image tokens.
            others = np.append(positions[ids != self._model.image_token], ends[0])
            seen = np.where(ids == self._model.image_token, others[np.searchsorted(others, positions)], seen)
        return Batch(ids, positions, row_slots, positions[:0], self.block_tables, ends=seen), counts

    def inputs(self, pieces: Sequence[Piece], batch: Batch) -> dict[str, Any]:
        model, positions = self._model, batch.positions[None]
        for piece in pieces if self._position_errors else ():
            first, reason = self._position_errors.get(piece.slot, (piece.end, ""))
            if piece.end > first:
                raise NotImplementedError(f"it cannot place the images: {reason}")
        if placed := [self._positions[piece.slot] for piece in pieces if piece.slot in self._positions]:
            positions = np.hstack([self._mrope_positions(piece, len(placed[0])) for piece in pieces])[:, None]
        inputs = {"input_ids": model.tensor(batch.ids[None]), "position_ids": model.tensor(positions)}
        if (image := pieces[0].image) is None:
            return inputs
        if image.encoded is None:
            raise RuntimeError("Its image was not encoded.")
        rows = np.arange(*np.searchsorted(image.rows, pieces[0][1:3]))
        types = model.tensor(batch.ids[None] == model.image_token)
        features = (
            {"mm_encoder_outputs": {"image": _rows_of(image.encoded, model.tensor(rows))}}
            if len(rows)
            else {}
        )
        return inputs | features | {name: types for name in TYPE_INPUTS if name in image.inputs}

    def _admit(self, admission: NewSequence) -> None:
        slot, images = admission.slot, admission.images
        self.tokens[slot, : len(admission.tokens)] = admission.tokens
        self._images[slot] = images
        self._positions.pop(slot, None)
        self._position_errors.pop(slot, None)
        if images and "image_grid_thw" in images[0].inputs:
            ids = self._model.tensor(self.tokens[slot : slot + 1, : admission.prompt_length])
            given = {
                "image_grid_thw": self._model.tensor(
                    np.concatenate([each.inputs["image_grid_thw"] for each in images])
                ),
                "mm_token_type_ids": ids.eq(self._model.image_token or 0).int(),
            }
            try:
                positions = self._model.module._prepare_position_ids_for_generation(ids, given)
            except Exception as error:  # It is raised in the sequence's own pass, so that only it fails.
                self._position_errors[slot] = images[0].rows[0], describe(error)
                return
            if positions.ndim == 3:
                self._positions[slot] = positions[:, 0].cpu().numpy()

    def _mrope_positions(self, piece: Piece, axes: int) -> Any:
        """Returns the M-RoPE position ids. After the prompt, each axis continues from its last position."""
        positions = np.arange(piece.start, piece.end)
        if (prompt := self._positions.get(piece.slot)) is None:
            return np.tile(positions, (axes, 1))
        known = np.minimum(positions, prompt.shape[1] - 1)
        return prompt[:, known] + (positions - known)


def _rows_of(encoded: Any, rows: torch.Tensor) -> Any:
    """Slices a vision encoder's output to some of its tokens, in the same way as `generate` does."""
    from transformers.generation.utils import _slice_mm_encoder_output

    return _slice_mm_encoder_output(encoded, rows)
