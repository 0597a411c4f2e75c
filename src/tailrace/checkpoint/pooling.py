"""What sentence-transformers does around an encoder, as the checkpoint's files describe it."""

import reprlib
from collections.abc import Collection, Mapping
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, NamedTuple, get_args

import msgspec

from tailrace.checkpoint.files import Settings, check_inside, read_text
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
_Size = Annotated[int, msgspec.Meta(ge=1)]

# The library takes the first of these that holds any settings.
_ENCODER_FILES = tuple(
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
# The two lengths apply only to encode_query and encode_document, and we follow encode.
_ENCODER_KEYS = {
    "max_seq_length",
    "do_lower_case",
    "unpad_inputs",
    "backend",
    "query_length",
    "document_length",
}
_POOLING_KEYS = {
    *("embedding_dimension", "word_embedding_dimension", "pooling_mode", "include_prompt"),
    *(f"pooling_mode_{name}" for name in _OLDER_NAMES),
}
# Arguments for transformers' loaders, each under its older name and its present one, with the keys that
# we read or that cannot change a result.
_LOADER_ARGUMENTS: dict[tuple[str, str], set[str]] = {
    ("model_args", "model_kwargs"): {"dtype", "torch_dtype", "attn_implementation", "add_pooling_layer"},
    ("tokenizer_args", "processor_kwargs"): {"model_max_length", "use_fast"},
    ("config_args", "config_kwargs"): set(),
}


class Pooling(NamedTuple):
    modes: tuple[Mode, ...]
    """The results of several modes are concatenated."""
    normalizes: bool
    has_sigmoid: bool
    """Applied to a reranker's score."""
    max_tokens: float
    lowers_case: bool
    prefix: str
    dimensions: int | None = None
    """An embedding is truncated to this many dimensions, after it is normalized."""


class _Module(msgspec.Struct):
    path: str
    type: str


def read_pooling(source: Source, config: Settings) -> Pooling:
    """Without the files, the library takes the mean and does not normalize."""
    is_reranker = any(str(name).endswith("Classification") for name in config.get("architectures") or ())
    modules = _read_modules(source)
    library = _read(source, "config_sentence_transformers.json") if modules else Settings({})
    # The library ignores files that were saved for another kind of model.
    if library.get("model_type", "SentenceTransformer") != (
        "CrossEncoder" if is_reranker else "SentenceTransformer"
    ):
        modules, library = [], Settings({})
    encoder = _read_encoder(source, is_reranker) if modules else Settings({})
    pooling = _read(source, _config_of(modules[1]), required=True) if len(modules) > 1 else Settings({})
    _refuse_other_keys(pooling, _POOLING_KEYS)
    if normalizes := len(modules) > 2:
        _check_normalize(source, modules[2])
    prefix = _default_prompt(library)
    if prefix and not pooling.value("include_prompt", bool, True):
        raise CheckpointError(f"{pooling.origin} leaves the default prompt out, which is not implemented.")
    tokenizer = Settings.read_if_present(source.folder / "tokenizer_config.json")
    return Pooling(
        modes=_modes(pooling),
        normalizes=normalizes,
        has_sigmoid=_has_sigmoid(library, config),
        max_tokens=_arguments(encoder, "tokenizer_args", "processor_kwargs").value(
            "model_max_length", _Length | None, None
        )
        or encoder.value("max_seq_length", _Length | None, None)
        or tokenizer.value("model_max_length", _Length | None, None)
        or float("inf"),
        lowers_case=encoder.value("do_lower_case", bool, False),
        prefix=prefix,
        dimensions=None if is_reranker else library.value("truncate_dim", _Size | None, None),
    )


def _read_modules(source: Source) -> list[_Module]:
    """Some or all of Transformer, Pooling and Normalize, in that order."""
    if not source.has_file("modules.json"):
        return []
    source.fetch(["modules.json"])
    path = source.folder / "modules.json"
    try:
        listed = msgspec.json.decode(read_text(path), type=list[_Module])
    except (msgspec.DecodeError, RecursionError) as error:
        raise CheckpointError(f"{path} is not a list of modules: {error}.") from None
    modules = [module for module in listed if _kind(module) != "Dropout"]  # It acts only in training.
    kinds = list(map(_kind, modules))
    if kinds != ["Transformer", "Pooling", "Normalize"][: len(kinds)] or (modules and modules[0].path):
        raise CheckpointError(
            f"modules.json of {source.name} lists {', '.join(kinds):.200}. Implemented: a Transformer in "
            "the top folder, then Pooling, then Normalize."
        )
    return modules


def _kind(module: _Module) -> str:
    """A class from outside the library keeps its whole name, since its code may do anything."""
    return module.type.rpartition(".")[2] if module.type.startswith("sentence_transformers.") else module.type


def _read_encoder(source: Source, is_reranker: bool) -> Settings:
    encoder = next(filter(None, (_read(source, name) for name in _ENCODER_FILES)), Settings({}))
    task, output, result = (
        ("sequence-classification", "logits", "scores")
        if is_reranker
        else ("feature-extraction", "last_hidden_state", "token_embeddings")
    )
    usual = {
        "transformer_task": task,
        "modality_config": {"text": {"method": "forward", "method_output_name": output}},
        "module_output_name": result,
    }
    _refuse_other_keys(encoder, _ENCODER_KEYS.union(*_LOADER_ARGUMENTS), usual)
    for names, known in _LOADER_ARGUMENTS.items():
        _refuse_other_keys(_arguments(encoder, *names), known | {"trust_remote_code"})
    return encoder


def _arguments(encoder: Settings, older_key: str, key: str) -> Settings:
    key = older_key if older_key in encoder else key
    return Settings(encoder.value(key, dict[str, Any] | None, None) or {}, f"{key} in {encoder.origin}")


def _check_normalize(source: Source, module: _Module) -> None:
    """Only the library's newer releases give it a file, and older caches need not ask the hub for one."""
    if (
        not module.type.startswith("sentence_transformers.models.")
        or (source.folder / _config_of(module)).exists()
    ):
        usual = dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")
        _refuse_other_keys(_read(source, _config_of(module)), (), usual)


def _refuse_other_keys(file: Settings, known: Collection[str], usual: Mapping[str, Any] = {}) -> None:
    """A key that we do not know may be a later feature, so it must be empty or have its `usual` value."""
    for key, value in file.items():
        if key not in known and value not in (None, {}, [], usual.get(key)):
            raise CheckpointError(
                f"{file.origin} sets {key!r:.100} to {reprlib.repr(value)}, which is not implemented."
            )


def _default_prompt(library: Settings) -> str:
    prompts = {"query": "", "document": ""} | library.value("prompts", dict[str, str | None], {})
    name = library.value("default_prompt_name", str | None, None)
    if name is not None and name not in prompts:
        raise CheckpointError(
            f"{library.origin}: default_prompt_name {name!r:.100} is not among its prompts."
        )
    return prompts.get(name) or ""


def _config_of(module: _Module) -> str:
    name = str(PurePosixPath(module.path, "config.json"))
    check_inside("modules.json", name)
    return name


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
    """Different releases of sentence-transformers keep this setting in three different places."""
    name = (
        library.get("activation_fn")
        or config.value("sentence_transformers", dict[str, Any], {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "torch.nn.Sigmoid"
    )
    kind = str(name).rpartition(".")[2]
    if kind not in ("Sigmoid", "Identity") or not str(name).startswith("torch."):
        raise CheckpointError(
            f"The score's activation is {name!r:.200}; Sigmoid and Identity are implemented."
        )
    return kind == "Sigmoid"
