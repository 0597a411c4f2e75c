"""The stop tokens and sampling settings in GGUF metadata."""

from tailrace.checkpoint.generation import GenerationDefaults
from tailrace.checkpoint.settings import Settings


def read_generation(metadata: Settings) -> GenerationDefaults:
    eos = metadata.value("tokenizer.ggml.eos_token_id", int | None, None)
    return GenerationDefaults(() if eos is None else (eos,))
