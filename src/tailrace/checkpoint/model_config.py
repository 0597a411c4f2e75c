"""config.json, and the stop tokens and sampling defaults of generation_config.json."""

import re
import reprlib
import sys
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta

from tailrace.checkpoint.files import Settings, check_inside
from tailrace.checkpoint.source import Source
from tailrace.errors import CheckpointError

TRANSFORMERS_VERSION = (5, 27, 1)
"""The transformers release whose way of reading a folder we follow."""

_VERSIONED_FILE = re.compile(r"config\.(\d{1,9}(?:\.\d{1,9})*).*\.json")

_Whole = Annotated[int, Meta(ge=0, le=2**31 - 1)]
_Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
_Share = Annotated[float, Meta(ge=0, le=1)]
_Temperature = Annotated[float, Meta(ge=0, le=sys.float_info.max)]
_Penalty = Annotated[float, Meta(gt=0, le=sys.float_info.max)]

# Ways of decoding that transformers has and we lack, each with the value that turns it off.
# Null and empty turn any of them off. Keys that act only under beam search are covered by
# `num_beams`; `max_length` is left out because checkpoints use it to restate their context size.
_NOT_IMPLEMENTED: dict[str, Any] = {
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
    "stop_strings": None,
    "token_healing": False,
    "top_h": None,
    "typical_p": 1,
    "watermarking_config": None,
}


class ModelConfig(Settings):
    """The file as written: each model family knows its own keys and their defaults."""

    @property
    def architecture(self) -> str:
        names: list[str] = self.value("architectures", Annotated[list[str], msgspec.Meta(min_length=1)])
        return names[0]

    def with_defaults(self, **defaults: Any) -> Self:
        """A family's values for the keys that are missing or null."""
        unset = {key: value for key, value in defaults.items() if self.get(key) is None}
        return self.overridden(**unset)

    def overridden(self, **values: Any) -> Self:
        return type(self)({**self, **values}, self.origin)


def read_config(source: Source) -> ModelConfig:
    """config.json or the file that it points to, with a nested `quantization_config` moved to the top."""
    config = ModelConfig.read(source.folder / "config.json")
    if name := _versioned_file(config.value("configuration_files", list[str] | None, None) or []):
        check_inside(config.origin, name)
        source.fetch([name])
        config = ModelConfig.read(source.folder / name)
    nested = decoder_section(config).get("quantization_config")
    if nested and not config.get("quantization_config"):
        return config.overridden(quantization_config=nested)
    return config


def decoder_section(config: Settings) -> dict[str, Any]:
    """The language model's part of a composite config, under any name that transformers looks for."""
    sections = (config.get(key) for key in ("decoder", "generator", "text_config"))
    return next((section for section in sections if section and isinstance(section, dict)), {})


def _versioned_file(names: list[str]) -> str | None:
    """transformers sorts the versions as text, and takes the last before one that is newer than itself."""
    chosen = None
    for version, name in sorted(
        (found[1], name) for name in names if (found := _VERSIONED_FILE.fullmatch(name))
    ):
        if tuple(map(int, version.split("."))) > TRANSFORMERS_VERSION:
            break
        chosen = name
    return chosen


@dataclass(frozen=True, slots=True)
class GenerationDefaults:
    """None means that the checkpoint sets none. `top_k` 0 is disabled, and `temperature` 0 is greedy."""

    eos_token_ids: tuple[int, ...] = ()
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    max_new_tokens: int | None = None
    min_new_tokens: int | None = None
    suppressed_token_ids: frozenset[int] = frozenset()
    """Never generated. Like the end-of-sequence ids, they are part of the model and not a default."""
    unsupported: tuple[str, ...] = ()
    """Sampling defaults that are in force in the file and that we do not implement."""
    origin: str = field(default="generation_config.json", compare=False)
    """The file that error messages name."""

    @classmethod
    def parse(cls, generation: Settings, config: Settings) -> Self:
        """From generation_config.json. config.json gives the end-of-sequence ids if it has none."""
        generation, config = _with_decoder_keys(generation), _with_decoder_keys(config)
        eos_token_ids = _eos_token_ids(generation) or _eos_token_ids(config)
        # An encoder-decoder model is refused later, for that better reason.
        is_decoder = not config.get("is_encoder_decoder")
        temperature = generation.value("temperature", _Temperature | None, None)
        if generation.value("do_sample", bool | None, None) is False:
            temperature = 0.0
        # Files written for other servers disable top_k with -1.
        top_k = generation.value("top_k", Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None, None)
        return cls(
            eos_token_ids=eos_token_ids,
            temperature=temperature,
            top_k=0 if top_k == -1 else top_k,
            top_p=generation.value("top_p", _Share | None, None),
            min_p=generation.value("min_p", _Share | None, None),
            repetition_penalty=generation.value("repetition_penalty", _Penalty | None, None),
            max_new_tokens=generation.value("max_new_tokens", _Count | None, None),
            min_new_tokens=generation.value("min_new_tokens", _Whole | None, None),
            suppressed_token_ids=_suppressed(generation, eos_token_ids) if is_decoder else frozenset(),
            unsupported=tuple(
                key for key, off in _NOT_IMPLEMENTED.items() if generation.get(key) not in (None, [], {}, off)
            ),
        )


def _with_decoder_keys(file: Settings) -> Settings:
    """A multimodal config.json keeps some keys in `text_config`. The top level wins where it has one."""
    outer = {key: value for key, value in file.items() if value is not None}
    return Settings({**decoder_section(file), **outer}, file.origin)


def _suppressed(generation: Settings, eos_token_ids: tuple[int, ...]) -> frozenset[int]:
    """Raises for a ban that depends on the position or on earlier tokens, since no option may drop one."""
    words = generation.value("bad_words_ids", list[list[_Whole]] | None, None) or []
    # transformers leaves the end-of-sequence ids out of bad_words_ids, but not out of suppress_tokens.
    always = {word[0] for word in words if len(word) == 1}.difference(eos_token_ids)
    # A negative id matches no token there, and Whisper's files use -1.
    always.update(id for id in generation.value("suppress_tokens", list[int] | None, None) or () if id >= 0)
    at_first = generation.value("begin_suppress_tokens", list[int] | None, None) or ()
    for key, is_in_force in {
        "bad_words_ids": any(len(word) > 1 and always.isdisjoint(word[-1:]) for word in words),
        "begin_suppress_tokens": not always.issuperset(at_first),
        "sequence_bias": bool(generation.get("sequence_bias")),
    }.items():
        if is_in_force:
            raise CheckpointError(
                f"{generation.origin} sets {key} to {reprlib.repr(generation[key])}, but only single tokens "
                "can be banned, at every position. To run without it, remove the key in a copy of the model."
            )
    return frozenset(always)


def _eos_token_ids(settings: Settings) -> tuple[int, ...]:
    ids = settings.value("eos_token_id", _Whole | list[_Whole] | None, None)
    return (ids,) if isinstance(ids, int) else tuple(dict.fromkeys(ids or ()))
