"""A checkpoint's generation settings, as the defaults of its requests."""

from typing import Any

from tailrace.checkpoint import GenerationDefaults
from tailrace.errors import CheckpointError, InvalidRequestError
from tailrace.types import SamplingParams

_IGNORE_THE_FILE = "Set generation_config to 'trtllm' to run without the file's sampling defaults."


def sampling_defaults(file: GenerationDefaults) -> dict[str, Any]:
    if file.unsupported:
        names = ", ".join(file.unsupported)
        raise CheckpointError(f"{file.origin} sets {names}, which we lack. {_IGNORE_THE_FILE}")
    settings: dict[str, Any] = {
        "temperature": file.temperature,
        "top_k": file.top_k,
        "top_p": file.top_p,
        "min_p": file.min_p,
        "repetition_penalty": file.repetition_penalty,
        "max_tokens": file.max_new_tokens,
        "min_tokens": file.min_new_tokens,
    }
    try:
        SamplingParams(**settings)
    except InvalidRequestError as error:
        raise CheckpointError(f"{file.origin}: {error} {_IGNORE_THE_FILE}") from None
    return {name: value for name, value in settings.items() if value is not None}
