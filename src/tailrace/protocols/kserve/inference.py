"""From a request on either transport to its started run."""

import time
from collections.abc import Callable
from functools import partial

from tailrace.errors import InvalidRequestError
from tailrace.protocols.kserve.catalog import find_model
from tailrace.protocols.kserve.parameters import has_grammar
from tailrace.protocols.kserve.request import MAX_ID_LENGTH, InferRequest
from tailrace.protocols.kserve.runs import EchoRun, EncoderRun, Run, TextRun
from tailrace.protocols.offload import COPIES_OF_TENSORS, grammar_work, pool_for, prepare_on
from tailrace.service import ModelManager
from tailrace.types import require_neutral

# Triton's clients send these for features that we lack. 0 and false turn them off.
_SCHEDULING_PARAMETERS = ("sequence_id", "sequence_start", "sequence_end", "priority", "timeout")


async def start_run(
    models: ModelManager, decode: Callable[[], InferRequest], size: int, copies: int = COPIES_OF_TENSORS
) -> Run:
    """`size` is the bytes that `decode` reads, and `copies` how many of them are yet to be reserved.

    The caller must `stop` the run.
    """
    arrival_time = time.monotonic()
    pool = pool_for(size)
    request = await prepare_on(pool, decode, size, copies)
    pool = grammar_work if has_grammar(request.parameters) else pool
    run = await prepare_on(pool, partial(_prepare, models, request, size), size, copies)
    # On the event loop, so that a caller who has left by now starts nothing.
    run.start(arrival_time)
    return run


def _prepare(models: ModelManager, request: InferRequest, size: int) -> Run:
    if len(request.id) > MAX_ID_LENGTH:
        raise InvalidRequestError(
            f"'id' has {len(request.id)} characters; the limit is {MAX_ID_LENGTH}.", "id"
        )
    model = find_model(models, request.model_name, request.model_version)
    for name in _SCHEDULING_PARAMETERS:
        require_neutral(name, request.parameters.pop(name, None), 0)
    if model.is_echo:
        model.check_ready()
        return EchoRun(model.name, request, size)
    service = model.get()
    if service.info.task == "generate":
        return TextRun(model, request, service)
    return EncoderRun(model.name, request, service)
