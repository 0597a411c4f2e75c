"""The stop tokens and sampling settings in GGUF metadata."""

from typing import Annotated, Any

from msgspec import Meta

from tailrace.checkpoint.generation import GenerationDefaults
from tailrace.checkpoint.gguf.vocabulary import Vocabulary
from tailrace.checkpoint.settings import Settings

_SAMPLING = "general.sampling"

# Keys that change which tokens llama.cpp generates, each with the value that turns it off.
_NOT_IMPLEMENTED: dict[str, Any] = {
    f"{_SAMPLING}.mirostat": 0,
    f"{_SAMPLING}.sequence": "",
    f"{_SAMPLING}.xtc_probability": 0,
}


def read_generation(metadata: Settings) -> GenerationDefaults:
    def number(name: str, **limits: Any) -> float | None:
        value = metadata.value(f"{_SAMPLING}.{name}", Annotated[float, Meta(**limits)], None)
        # Stored as float32, in which 0.6 becomes 0.6000000238.
        return None if value is None else max(0.0, float(f"{value:.7g}"))

    unsupported = [key for key, off in _NOT_IMPLEMENTED.items() if metadata.get(key, off) != off]
    penalty = number("penalty_repeat", gt=0, le=1e30)
    # How many recent tokens the penalty looks at, where -1 is all of them.
    window = metadata.value(f"{_SAMPLING}.penalty_last_n", int, -1)
    if window > 0 and penalty not in (None, 1):
        unsupported.append(f"{_SAMPLING}.penalty_last_n")
    top_k = metadata.value(f"{_SAMPLING}.top_k", Annotated[int, Meta(le=2**31 - 1)], None)
    suppressed = metadata.value("tokenizer.ggml.suppress_tokens", list[int], [])
    return GenerationDefaults(
        eos_token_ids=Vocabulary(metadata).end_ids(),
        temperature=number("temp", le=1e30),
        top_k=None if top_k is None else max(0, top_k),
        top_p=number("top_p", ge=0, le=1),
        min_p=number("min_p", ge=0, le=1),
        repetition_penalty=penalty if window else None,
        suppressed_token_ids=frozenset(id for id in suppressed if id >= 0),
        unsupported=tuple(unsupported),
        origin=metadata.origin,
    )
