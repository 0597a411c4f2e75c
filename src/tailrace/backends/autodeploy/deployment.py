"""Chooses the fastest path on which the model gives its own answers."""

import logging
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch

from tailrace.backends.autodeploy.check import SLOTS, Probe
from tailrace.backends.autodeploy.kernels import AttentionSpec, Kernels
from tailrace.backends.autodeploy.model import Model, describe, refusing
from tailrace.backends.autodeploy.paged import PagedPath, find_attention
from tailrace.backends.autodeploy.sequences import Sequences
from tailrace.backends.autodeploy.stateful import MANNERS, Manner, StatefulPath
from tailrace.backends.autodeploy.stepper import Stepper
from tailrace.backends.sizing import step_tokens
from tailrace.checkpoint import Checkpoint
from tailrace.checkpoint.processor import Processor
from tailrace.config import LlmArgs
from tailrace.errors import CheckpointError

logger = logging.getLogger(__name__)

# In float32, rounding gives about 1e-5, and a wrong position or mask 1e-2 or more.
TOLERANCE = 1e-3


class Deployment(NamedTuple):
    way: list[AttentionSpec] | Manner
    why_not_paged: str = ""
    why_no_images: str = ""
    keeps_images_whole: bool = False

    def stepper(
        self, model: Model, kernels: Kernels, sequences: Sequences, blocks: int, max_rows: int
    ) -> Stepper:
        if isinstance(self.way, Manner):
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
    """Before the weights are packed, in float32 on the `exact` kernels. Returns the text's probe too."""
    with refusing(f"{model.name} does not run in transformers"):
        text = Probe.of_text(model, context)
    picture, type_inputs, why_no_images = _image_probe(model, checkpoint, args)
    is_whole = "token_type_ids" in type_inputs  # With these, placeholders may see those after them.
    text_only, faults = None, []

    def fault_of(way: list[AttentionSpec] | Manner, probe: Probe) -> str:
        try:
            error = float(Deployment(way, keeps_images_whole=is_whole).errors(model, exact, probe).max())
        except Exception as problem:
            logger.debug("A self-check failed", exc_info=True)
            return describe(problem)
        return "" if error <= TOLERANCE else f"its logits are out by {error:.1%} of their spread"

    def ways() -> Iterator[list[AttentionSpec] | Manner]:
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
        yield from MANNERS

    for way in ways():
        if not (fault := fault_of(way, text)):
            chosen = Deployment(way, faults[0] if faults else "", why_no_images, is_whole)
            if picture is None or not (fault := fault_of(way, picture)):
                return chosen, text
            text_only = text_only or chosen._replace(why_no_images=f"With an image, {fault}.")
            if isinstance(way, Manner):  # The slower ones could not take an image anyway.
                break
        faults.append(fault)
    if text_only is not None:
        return text_only, text
    raise CheckpointError(
        f"{model.name} cannot be served: run a part at a time, it does not give the answers that it gives "
        f"for a whole text, so it may not be a causal model. At the last try, {faults[-1]}."
    )


def _image_probe(model: Model, checkpoint: Checkpoint, args: LlmArgs) -> tuple[Probe | None, list[str], str]:
    """Also the names of the processor's outputs, or else the reason why images cannot be used."""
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
