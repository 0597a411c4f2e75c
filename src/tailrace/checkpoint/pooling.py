"""What sentence-transformers does around an encoder, as the checkpoint's files describe it."""

from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, NamedTuple, get_args

import msgspec

from tailrace.checkpoint.files import read_text
from tailrace.checkpoint.settings import Settings
from tailrace.checkpoint.source import Source
from tailrace.errors import CheckpointError

Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]

_OLDER_NAMES = (
    "cls_token",
    "max_tokens",
    "mean_tokens",
    "mean_sqrt_len_tokens",
    "weightedmean_tokens",
    "lasttoken",
)
_Length = Annotated[float, msgspec.Meta(ge=1)]  # No limit is written as 1e30.


class Pooling(NamedTuple):
    modes: tuple[Mode, ...]
    """Their results lie side by side."""
    normalizes: bool
    has_sigmoid: bool
    """For a reranker's score."""
    max_tokens: float
    lowers_case: bool
    prefix: str


class _Module(msgspec.Struct):
    path: str
    type: str


def read_pooling(source: Source, config: Settings) -> Pooling:
    """Without the files, the library takes the mean and does not normalize."""
    modules = _read_modules(source)
    kinds = [module.type.rpartition(".")[2] for module in modules]
    if kinds != ["Transformer", "Pooling", "Normalize"][: len(kinds)] or (modules and modules[0].path):
        raise CheckpointError(
            f"modules.json of {source.name} lists {', '.join(kinds):.200}. Implemented: a Transformer in "
            "the top folder, then Pooling, then Normalize."
        )
    pooling = _read(source, _config_of(modules[1]), required=True) if len(modules) > 1 else Settings({})
    encoder, library = (
        _read(source, name) if modules else Settings({})
        for name in ("sentence_bert_config.json", "config_sentence_transformers.json")
    )
    prefix = library.value("prompts", dict[str, str | None], {}).get(library.get("default_prompt_name")) or ""
    if prefix and not pooling.value("include_prompt", bool, True):
        raise CheckpointError(f"{pooling.origin} leaves the default prompt out, which is not implemented.")
    tokenizer = Settings.read_if_present(source.folder / "tokenizer_config.json")
    return Pooling(
        modes=_modes(pooling),
        normalizes="Normalize" in kinds,
        has_sigmoid=_has_sigmoid(library, config),
        max_tokens=encoder.value("max_seq_length", _Length | None, None)
        or tokenizer.value("model_max_length", _Length | None, None)
        or float("inf"),
        lowers_case=encoder.value("do_lower_case", bool, False),
        prefix=prefix,
    )


def _read_modules(source: Source) -> list[_Module]:
    if not source.has_file("modules.json"):
        return []
    source.fetch(["modules.json"])
    path = source.folder / "modules.json"
    try:
        return msgspec.json.decode(read_text(path), type=list[_Module])
    except (msgspec.DecodeError, RecursionError) as error:
        raise CheckpointError(f"{path} is not a list of modules: {error}.") from None


def _config_of(module: _Module) -> str:
    path = PurePosixPath(module.path, "config.json")
    if path.is_absolute() or ".." in path.parts or not module.path.isprintable():
        raise CheckpointError(f"modules.json names {module.path!r}, which is not inside the model's folder.")
    return str(path)


def _read(source: Source, name: str, required: bool = False) -> Settings:
    if not required and not source.has_file(name):
        return Settings({})
    source.fetch([name])
    return Settings.read(source.folder / name)


def _modes(pooling: Settings) -> tuple[Mode, ...]:
    if "pooling_mode" in pooling:
        named = pooling.value("pooling_mode", Mode | Annotated[tuple[Mode, ...], msgspec.Meta(min_length=1)])
        return named if isinstance(named, tuple) else (named,)
    older = zip(get_args(Mode), _OLDER_NAMES, strict=True)
    return tuple(mode for mode, name in older if pooling.value(f"pooling_mode_{name}", bool, False)) or (
        "mean",
    )


def _has_sigmoid(library: Settings, config: Settings) -> bool:
    """Three generations of the library keep it in three places."""
    name = (
        library.get("activation_fn")
        or config.value("sentence_transformers", dict[str, Any], {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "Sigmoid"
    )
    kind = str(name).rpartition(".")[2]
    if kind not in ("Sigmoid", "Identity"):
        raise CheckpointError(
            f"The score's activation is {name!r:.200}; Sigmoid and Identity are implemented."
        )
    return kind == "Sigmoid"
