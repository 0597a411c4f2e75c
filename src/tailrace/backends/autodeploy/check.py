"""The self-check: the untouched model's logits for a short text, and a run of steps that must give them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tailrace.backends.autodeploy.kernels import BLOCK_SIZE
from tailrace.backends.autodeploy.model import Model
from tailrace.backends.autodeploy.sequences import Sequences
from tailrace.backends.autodeploy.stepper import Stepper
from tailrace.backends.interface import Admission, Image, Sampling, Step

SLOTS = 2
TEXT_TOKENS = 37

MakeStepper = Callable[[Sequences, int], Stepper]
"""Of the sequences, and the number of blocks that they need."""


class Probe:
    """Two sequences of the same tokens, one behind the other and cut in other places, in the same steps."""

    def __init__(self, model: Model, ids: list[int], image_inputs: dict[str, Any] | None = None) -> None:
        self.ids = ids
        self._model = model
        tensors = {name: torch.as_tensor(array) for name, array in (image_inputs or {}).items()}
        with torch.inference_mode():
            logits = model.module(
                input_ids=model.tensor([ids]), **tensors, use_cache=False, return_dict=True
            ).logits
        if logits.shape[:2] != (1, len(ids)):
            raise NotImplementedError("it does not give one row of logits for each token")
        model.vocab_size = min(model.vocab_size, logits.shape[2])
        # Only some rows, since an image has hundreds.
        self._first = max(0, len(ids) - TEXT_TOKENS)
        self._truth: Tensor = logits[0, self._first :, : model.vocab_size].float().clone()
        if self._truth.isnan().any():
            raise NotImplementedError("its logits are NaN")
        self._images: tuple[Image, ...] = ()
        if image_inputs is not None:
            rows = [at for at, token in enumerate(ids) if token == model.image_token]
            self._images = (Image(b"", rows, image_inputs, model.encode_image(image_inputs)),)

    @classmethod
    def of_text(cls, model: Model, context: int) -> "Probe":
        special = {
            value
            for config in (model.module.config, model.config)
            for key, value in config.to_dict().items()
            if "token" in key and isinstance(value, int)
        }
        plain = [
            token
            for token in range(model.vocab_size // 20, min(model.vocab_size, 8000 + model.vocab_size // 20))
            if token not in special
        ]
        return cls(model, np.random.default_rng(0).choice(plain, min(TEXT_TOKENS, context)).tolist())

    def errors(self, make: MakeStepper, keeps_images_whole: bool = True) -> Tensor:
        """Of each row, as a share of the spread of its true logits."""
        length = len(self.ids)
        width = -(-length // BLOCK_SIZE)
        stepper = make(Sequences(self._model, SLOTS, length), SLOTS * width)
        ends = [self._cut(end, keeps_images_whole) for end in (length // 3, length - 3, length // 2)]
        ahead, behind = [0, ends[0], ends[1], ends[1] + 1, length], [0, 0, ends[2], length - 1, length]
        errors = []
        for turn in range(len(ahead) - 1):
            step, wanted, positions = Step(), [], []
            for slot, cuts in (1, behind), (0, ahead):
                start, end = cuts[turn], min(cuts[turn + 1], length)
                if start >= end:
                    continue
                if not start:
                    step.admissions.append(Admission(slot, self.ids, length, Sampling(), images=self._images))
                    step.new_blocks.append((0, slot, 0, list(range(slot, SLOTS * width, SLOTS))))
                checked = range(max(start, self._first), end)
                wanted += [sum(step.counts) + at - start for at in checked]
                positions += [at - self._first for at in checked]
                step.slots.append(slot)
                step.starts.append(start)
                step.counts.append(end - start)
            if step.slots:
                errors.append(
                    _errors(stepper.run(step, np.array(wanted, np.int32)).cpu(), self._truth[positions])
                )
        return torch.cat(errors)

    def _cut(self, end: int, keeps_images_whole: bool) -> int:
        is_inside = any(image.rows[0] < end <= image.rows[-1] for image in self._images)
        return self._images[0].rows[-1] + 1 if is_inside and keeps_images_whole else max(end, 1)


def _errors(logits: Tensor, truth: Tensor) -> Tensor:
    # Some models rule tokens out with a huge negative logit.
    usable = truth > -1e4
    logits, truth = logits.where(usable, 0), truth.where(usable, 0)
    spread = (truth - truth.mean(dim=1, keepdim=True)).norm(dim=1)
    errors: Tensor = (logits - truth).norm(dim=1) / spread
    return errors.nan_to_num(torch.inf)
