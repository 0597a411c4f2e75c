"""The sampling settings that a checkpoint recommends."""

import sys
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

from msgspec import Meta

from tailrace.checkpoint.settings import Settings

_Whole = Annotated[int, Meta(ge=0, le=2**31 - 1)]
_Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
_Share = Annotated[float, Meta(ge=0, le=1)]
_Temperature = Annotated[float, Meta(ge=0, le=sys.float_info.max)]
_Penalty = Annotated[float, Meta(gt=0, le=sys.float_info.max)]

# Keys that change which tokens transformers generates, each with the value that turns it off.
# Null and empty turn any of them off. Keys that act only under beam search are covered by
# `num_beams`; `max_length` is left out because checkpoints use it to restate their context size.
_NOT_IMPLEMENTED: dict[str, Any] = {
    "bad_words_ids": None,
    "begin_suppress_tokens": None,
    "constraints": None,
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "max_time": None,
    "min_length": 0,
    "no_repeat_ngram_size": 0,
    "num_beam_groups": 1,
    "num_beams": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "sequence_bias": None,
    "stop_strings": None,
    "suppress_tokens": None,
    "token_healing": False,
    "top_h": None,
    "typical_p": 1,
    "watermarking_config": None,
}


@dataclass(frozen=True, slots=True)
class GenerationDefaults:
    """None means that the checkpoint is silent. `top_k` 0 is no cut, and `temperature` 0 is greedy."""

    eos_token_ids: tuple[int, ...] = ()
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    max_new_tokens: int | None = None
    min_new_tokens: int | None = None
    unsupported: tuple[str, ...] = ()
    """Keys that are in force in the file and that we do not implement."""
    origin: str = field(default="generation_config.json", compare=False)
    """The file that errors name."""

    @classmethod
    def parse(cls, generation: Settings, config: Settings) -> Self:
        """From generation_config.json. config.json gives the end-of-sequence ids if it has none."""
        temperature = generation.value("temperature", _Temperature | None, None)
        if generation.value("do_sample", bool | None, None) is False:
            temperature = 0.0
        # Files written for other servers spell "no cut" as -1.
        top_k = generation.value("top_k", Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None, None)
        return cls(
            eos_token_ids=_eos_token_ids(generation) or _eos_token_ids(config),
            temperature=temperature,
            top_k=0 if top_k == -1 else top_k,
            top_p=generation.value("top_p", _Share | None, None),
            min_p=generation.value("min_p", _Share | None, None),
            repetition_penalty=generation.value("repetition_penalty", _Penalty | None, None),
            max_new_tokens=generation.value("max_new_tokens", _Count | None, None),
            min_new_tokens=generation.value("min_new_tokens", _Whole | None, None),
            unsupported=tuple(
                key for key, off in _NOT_IMPLEMENTED.items() if generation.get(key) not in (None, [], {}, off)
            ),
        )


def _eos_token_ids(settings: Settings) -> tuple[int, ...]:
    ids = settings.value("eos_token_id", _Whole | list[_Whole] | None, None)
    return (ids,) if isinstance(ids, int) else tuple(dict.fromkeys(ids or ()))
