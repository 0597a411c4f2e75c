"""Images for a native target: what it is `given` for each row. See `models.target.IMAGE_COLUMNS`."""

import logging
import math
from collections.abc import Sequence

import numpy as np

from tailrace.backends.devices import missing_extra
from tailrace.backends.interface import Image, Step
from tailrace.checkpoint import Checkpoint
from tailrace.config import LlmArgs
from tailrace.errors import CheckpointError
from tailrace.models.target import IMAGE_COLUMNS, HasVisionTower, Model
from tailrace.ops.interface import Floats

logger = logging.getLogger(__name__)


class MultimodalInputs:
    def __init__(self, checkpoint: Checkpoint, model: Model, args: LlmArgs, place: str, dtype: str) -> None:
        self.image_token: int | None = None
        self.why_no_images: str | None = None
        """Set if the model has a vision tower that cannot be loaded."""
        self._width = model.hidden_size
        self._images: dict[int, Sequence[Image]] = {}
        self._shifts: dict[int, Floats] = {}
        """[position, axis] up to the position after the last image. Its shifts hold for all that follow."""
        self._written = 0
        module = model.vision_tower if isinstance(model, HasVisionTower) else None
        if module is None or args.skip_tokenizer_init:
            return
        try:
            if reason := missing_extra():
                raise CheckpointError(reason)
            from tailrace.backends.autodeploy.model import VisionTower

            tower = VisionTower(checkpoint, module, place, dtype)
            if tower.width != self._width:
                raise CheckpointError(f"The vision tower gives {tower.width} features, not {self._width}.")
            self.encode, self.image_token = tower.encode, tower.image_token
        except CheckpointError as error:
            self.why_no_images = f"This model's images cannot be served. {error}"
            logger.warning("%s", self.why_no_images)

    def given(self, step: Step) -> Floats | None:
        """The values for the first rows of the plan's `given` buffer, or None if it needs no change."""
        for admission in step.new_sequences:
            self._shifts.pop(admission.slot, None)
            self._images[admission.slot] = admission.images
            if admission.images:
                self._shifts[admission.slot] = _shifts_of(admission.images)
        has_images = bool(self._shifts) and not self._shifts.keys().isdisjoint(step.slots)
        if not has_images and not self._written:
            return None
        count = sum(step.counts) * has_images
        rows = np.zeros((max(count, self._written), self._width + sum(IMAGE_COLUMNS)), np.float32)
        self._written, first = count, 0
        for slot, start, length in zip(step.slots, step.starts, step.counts, strict=True):
            if slot in self._shifts:
                self._fill(rows[first : first + length], slot, start)
            first += length
        return rows

    def _fill(self, rows: Floats, slot: int, start: int) -> None:
        end = start + len(rows)
        rows[:, self._width + 1 :] = self._shifts[slot].take(np.arange(start, end), axis=0, mode="clip")
        for image in self._images[slot]:
            low, high = np.searchsorted(image.rows, [start, end])
            own = np.array(image.rows[low:high], int) - start
            # One that could not be encoded fails its own request, and no other.
            rows[own, : self._width] = np.nan if image.encoded is None else image.encoded[low:high]
            rows[own, self._width] = 1
        self._images[slot] = [image for image in self._images[slot] if image.rows[-1] >= end]


def _shifts_of(images: Sequence[Image]) -> Floats:
    """An image lies on a grid from its first token's position, and the text goes on from its far edge."""
    shifts = np.zeros((images[-1].rows[-1] + 2, 3), np.float32)
    for image in images:
        first, count = image.rows[0], len(image.rows)
        frames, height, width = map(int, image.inputs["image_grid_thw"][0])
        merged = math.isqrt(frames * height * width // count)
        grid = np.indices((frames, height // merged, width // merged)).reshape(3, count).T
        shifts[first : first + count] += grid - np.arange(count)[:, None]
        shifts[first + count :] += grid.max() + 1 - count
    return shifts
