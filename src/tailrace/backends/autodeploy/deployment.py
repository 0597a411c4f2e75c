"""Chooses the fastest path on which the model gives the logits of the untouched model."""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tailrace.backends.autodeploy.kernels import BLOCK_SIZE, AttentionSpec, Kernels
from tailrace.backends.autodeploy.model import Model, describe, refusing
from tailrace.backends.autodeploy.paged import PagedPath, find_attention
from tailrace.backends.autodeploy.sequences import Sequences
from tailrace.backends.autodeploy.stepper import RESUME_MODES, ResumeMode, StatefulPath, Stepper
from tailrace.backends.interface import Image, NewSequence, Sampling, Step
from tailrace.backends.sizing import step_tokens
from tailrace.checkpoint import Checkpoint
from tailrace.checkpoint.processor import Processor
from tailrace.config import LlmArgs
from tailrace.errors import CheckpointError

SLOTS = 2
TEXT_TOKENS = 37

MakeStepper = Callable[[Sequences, int], Stepper]
"""Makes a `Stepper` from the sequences and the number of KV blocks that they need."""

logger = logging.getLogger(__name__)

# In float32, rounding gives about 1e-5, and a wrong position or mask 1e-2 or more.
TOLERANCE = 1e-3


class Probe:
    """A self-check input, with its logits from the unmodified model.

    It runs as two sequences of the same tokens, chunked differently and batched together, which exercises
    batching, chunked prefill and decoding.
    """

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
        # Only the last rows are compared, since an image has hundreds.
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
        """Returns each row's logit error, relative to the spread of its reference logits."""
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
                    step.new_sequences.append(
                        NewSequence(slot, self.ids, length, Sampling(), images=self._images)
                    )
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


class Deployment(NamedTuple):
    way: list[AttentionSpec] | ResumeMode
    why_not_paged: str = ""
    why_no_images: str = ""
    keeps_images_whole: bool = False

    def stepper(
        self, model: Model, kernels: Kernels, sequences: Sequences, blocks: int, max_rows: int
    ) -> Stepper:
        if isinstance(self.way, ResumeMode):
            return Stepper(model, sequences, StatefulPath(model, sequences, self.way))
        slots, context = sequences.tokens.shape
        pages = kernels.pages(self.way, blocks, slots, context, max_rows)
        return Stepper(model, sequences, PagedPath(model, sequences, self.way, pages))

    def errors(self, model: Model, kernels: Kernels, probe: Probe) -> torch.Tensor:
        make = partial(self.stepper, model, kernels, max_rows=SLOTS * len(probe.ids))
        return probe.errors(make, self.keeps_images_whole)


def choose(
    model: Model, checkpoint: Checkpoint, args: LlmArgs, context: int, exact: Kernels, kernels: Kernels
) -> tuple[Deployment, Probe]:
    """Returns the fastest deployment that passes the self-check, and the text probe.

    It runs before the weights are packed, in float32 on the `exact` kernels.
    """
    with refusing(f"{model.name} does not run in transformers"):
        text = Probe.of_text(model, context)
    image_probe, type_inputs, why_no_images = _image_probe(model, checkpoint, args)
    is_whole = "token_type_ids" in type_inputs  # Image tokens then attend bidirectionally.
    text_only, faults = None, []

    def fault_of(way: list[AttentionSpec] | ResumeMode, probe: Probe) -> str:
        try:
            error = float(Deployment(way, keeps_images_whole=is_whole).errors(model, exact, probe).max())
        except Exception as problem:
            logger.debug("A self-check failed", exc_info=True)
            return describe(problem)
        return "" if error <= TOLERANCE else f"its logits are out by {error:.1%} of their spread"

    def ways() -> Iterator[list[AttentionSpec] | ResumeMode]:
        try:
            with torch.inference_mode():
                specs = find_attention(
                    model, context, step_tokens(args, kernels.device, context), type_inputs
                )
            kernels.check_pageable(specs)
        except Exception as problem:
            logger.debug("The model cannot be paged", exc_info=True)
            faults.append(describe(problem))
        else:
            yield specs
        yield from RESUME_MODES

    for way in ways():
        if not (fault := fault_of(way, text)):
            chosen = Deployment(way, faults[0] if faults else "", why_no_images, is_whole)
            if image_probe is None or not (fault := fault_of(way, image_probe)):
                return chosen, text
            text_only = text_only or chosen._replace(why_no_images=f"With an image, {fault}.")
            if isinstance(way, ResumeMode):  # The slower modes cannot take an image either.
                break
        faults.append(fault)
    if text_only is not None:
        return text_only, text
    raise CheckpointError(
        f"{model.name} cannot be served: run a part at a time, it does not give the answers that it gives "
        f"for a whole text, so it may not be a causal model. At the last try, {faults[-1]}."
    )


def _image_probe(model: Model, checkpoint: Checkpoint, args: LlmArgs) -> tuple[Probe | None, list[str], str]:
    """Returns an image probe, the names of the processor's outputs, and why images are unusable, if so."""
    if model.image_token is None or not hasattr(model.module.base_model, "get_image_features"):
        return None, [], "This model does not read images."
    if args.skip_tokenizer_init:
        return None, [], "Images need the tokenizer, but skip_tokenizer_init is set."
    try:
        if "mm_encoder_outputs" not in model.arguments:
            raise NotImplementedError("the model takes no encoded images")
        ids, inputs = Processor(checkpoint.folder, args.trust_remote_code).example()
        return Probe(model, ids, inputs), list(inputs), ""
    except Exception as problem:
        logger.debug("The model did not run on an image", exc_info=True)
        return None, [], f"This model's images cannot be served: {describe(problem)}"
