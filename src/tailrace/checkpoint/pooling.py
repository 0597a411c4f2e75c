"""What sentence-transformers does around an encoder, as the checkpoint's files describe it."""

import reprlib
from collections.abc import Collection, Mapping
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, NamedTuple, get_args

import msgspec

from tailrace.checkpoint.files import Settings, check_inside, read_text
from tailrace.checkpoint.model_config import ModelConfig
from tailrace.checkpoint.source import Source
from tailrace.errors import CheckpointError

Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]

POOLED_BECAUSE = "pooled_because"
"""A key that we add to a causal LM's config: what declares it to be an embedding model or a reranker."""
SCORED_ROWS = "scored_rows"
"""A key that we add to a config: the head's row for "yes", and then its row for "no" if there is one."""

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
    """The results of several modes are concatenated. Empty if the checkpoint names none."""
    normalizes: bool
    has_sigmoid: bool
    """Applied to a reranker's score."""
    max_tokens: float
    lowers_case: bool
    prefix: str
    dimensions: int | None = None
    """An embedding is truncated to this many dimensions, after it is normalized."""
    prompts: Mapping[str, str] = {}
    """By name, the prefixes that a request may choose in place of `prefix`."""
    has_messages: bool | None = None
    """Whether a reranker's pair goes through its chat template. None if the checkpoint does not say."""
    gguf_template: str | None = None
    """A reranker's prompt, with the placeholders {query} and {document}."""
    padding_id: int | None = None
    """transformers scores a decoder by its last token other than this one."""


class _Module(msgspec.Struct):
    path: str
    type: str


def with_pooled_architecture(source: Source, config: ModelConfig) -> ModelConfig:
    """Renames the architecture of a causal LM that its files declare to be an embedding model or a reranker.

    Nothing is guessed from the model's name or its tensors.
    """
    names = config.get("architectures")
    architecture = str(names[0]) if names and isinstance(names, list) else ""
    family, is_causal_lm, _ = architecture.partition("ForCausalLM")
    # `has_file` could ask the hub, which a chat model that is cached must not wait for.
    modules = _list_modules(source) if is_causal_lm and "modules.json" in source.file_names() else []
    by_kind = {_kind(module): module for module in modules}
    if "LogitScore" in by_kind:
        cause, rows = "modules.json", _logit_score_rows(source, by_kind["LogitScore"])
    elif config.get("classifier_from_token") and (is_causal_lm or config.get("is_original_qwen3_reranker")):
        cause, rows = "classifier_from_token in config.json", _rows_of_tokens(source, config)
    elif "Pooling" in by_kind:
        cause, rows = "modules.json", []
    else:
        return config
    served_as = family.partition("For")[0] + ("ForSequenceClassification" if rows else "Model")
    head = {SCORED_ROWS: rows, "id2label": None, "num_labels": 1} if rows else {}
    return config.overridden(architectures=[served_as], **{POOLED_BECAUSE: cause}, **head)


def _logit_score_rows(source: Source, module: _Module) -> list[int]:
    file = _read(source, _config_of(module), required=True)
    _refuse_other_keys(file, ("true_token_id", "false_token_id"), {"module_input_name": "causal_logits"})
    ids = file.value("true_token_id", int), file.value("false_token_id", int | None, None)
    return [each for each in ids if each is not None]


def _rows_of_tokens(source: Source, config: Settings) -> list[int]:
    """vLLM's key, which lists the token for "no" first."""
    tokens = config.value("classifier_from_token", tuple[str, str])
    vocabulary = _read(source, "tokenizer.json", required=True).value("model", dict[str, Any]).get("vocab")
    if not isinstance(vocabulary, dict) or not vocabulary.keys() >= set(tokens):
        raise CheckpointError(
            f"{config.origin} sets classifier_from_token to {reprlib.repr(list(tokens))}, "
            "which are not both tokens in tokenizer.json."
        )
    return [vocabulary[token] for token in reversed(tokens)]


def gguf_pooling(metadata: Settings, config: Settings) -> Pooling:
    """As llama-server does: embeddings are normalized, and only a yes-or-no score is a probability."""
    template = metadata.value("tokenizer.chat_template.rerank", str | None, None)
    return Pooling(
        modes=(config["pooling_mode"],) if config.get("pooling_mode") else (),
        normalizes=True,
        has_sigmoid=SCORED_ROWS in config,
        max_tokens=float("inf"),
        lowers_case=False,
        prefix="",
        has_messages=SCORED_ROWS in config or None,
        gguf_template=template,
    )


def read_pooling(source: Source, config: Settings) -> Pooling:
    """Without the files, the library does not normalize."""
    is_reranker = any(str(name).endswith("Classification") for name in config.get("architectures") or ())
    is_causal_lm = SCORED_ROWS in config
    modules = _read_modules(source, is_causal_lm)
    library = _read(source, "config_sentence_transformers.json") if modules else Settings({})
    # The library ignores files that were saved for another kind of model.
    if library.get("model_type", "SentenceTransformer") != (
        "CrossEncoder" if is_reranker else "SentenceTransformer"
    ):
        modules, library = [], Settings({})
    encoder = _read_encoder(source, is_reranker, is_causal_lm) if modules else Settings({})
    is_pooled = len(modules) > 1 and not is_causal_lm
    pooling = _read(source, _config_of(modules[1]), required=True) if is_pooled else Settings({})
    _refuse_other_keys(pooling, _POOLING_KEYS)
    if normalizes := len(modules) > 2:
        _check_normalize(source, modules[2])
    prompts, prefix = _read_prompts(library)
    if not pooling.value("include_prompt", bool, True):
        if prefix:
            message = f"{pooling.origin} leaves the default prompt out, which is not implemented."
            raise CheckpointError(message)
        prompts = {name: text for name, text in prompts.items() if not text}
    # Without its prompt, a causal LM's "yes" and "no" mean nothing.
    has_messages = "message" in (encoder.get("modality_config") or ()) if modules else is_causal_lm or None
    tokenizer = Settings.read_if_present(source.folder / "tokenizer_config.json")
    return Pooling(
        modes=_modes(pooling) if is_pooled else (),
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
        prompts=prompts,
        has_messages=has_messages,
        padding_id=config.value("pad_token_id", int | None, None)
        if is_reranker and not is_causal_lm
        else None,
    )


def _list_modules(source: Source) -> list[_Module]:
    source.fetch(["modules.json"])
    path = source.folder / "modules.json"
    try:
        listed = msgspec.json.decode(read_text(path), type=list[_Module])
    except (msgspec.DecodeError, RecursionError) as error:
        raise CheckpointError(f"{path} is not a list of modules: {error}.") from None
    return [module for module in listed if _kind(module) != "Dropout"]  # It acts only in training.


def _read_modules(source: Source, is_causal_lm: bool) -> list[_Module]:
    modules = _list_modules(source) if source.has_file("modules.json") else []
    kinds = list(map(_kind, modules))
    order = ["Transformer", "LogitScore"] if is_causal_lm else ["Transformer", "Pooling", "Normalize"]
    if kinds != order[: len(kinds)] or (modules and modules[0].path):
        raise CheckpointError(
            f"modules.json of {source.name} lists {', '.join(kinds):.200}. Implemented: a Transformer in "
            f"the top folder, then {', then '.join(order[1:])}."
        )
    return modules


def _kind(module: _Module) -> str:
    """A class from outside the library keeps its whole name, since its code may do anything."""
    return module.type.rpartition(".")[2] if module.type.startswith("sentence_transformers.") else module.type


def _read_encoder(source: Source, is_reranker: bool, is_causal_lm: bool) -> Settings:
    encoder = next(filter(None, (_read(source, name) for name in _ENCODER_FILES)), Settings({}))
    if is_causal_lm:
        task, output, result = "text-generation", "logits", "causal_logits"
    elif is_reranker:
        task, output, result = "sequence-classification", "logits", "scores"
    else:
        task, output, result = "feature-extraction", "last_hidden_state", "token_embeddings"
    call = {"method": "forward", "method_output_name": output}
    modalities = {"text": call}
    if is_reranker and "message" in (encoder.value("modality_config", dict[str, Any] | None, None) or ()):
        modalities["message"] = call | {"format": "flat"}
    usual = {"transformer_task": task, "modality_config": modalities, "module_output_name": result}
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


def _read_prompts(library: Settings) -> tuple[dict[str, str], str]:
    """Returns the prompts by name, and the default one."""
    saved = library.value("prompts", dict[str, str | None], {})
    prompts = {"query": "", "document": ""} | {name: text or "" for name, text in saved.items()}
    name = library.value("default_prompt_name", str | None, None)
    if name is not None and name not in prompts:
        raise CheckpointError(
            f"{library.origin}: default_prompt_name {name!r:.100} is not among its prompts."
        )
    return prompts, prompts.get(name, "")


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
