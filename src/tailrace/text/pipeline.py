"""The stages of a tokenizer as transformers 5 runs them, which is not always as tokenizer.json has them.

A named tokenizer class keeps the file's vocabulary, merges and post-processor, and brings the other
stages itself. The file is edited as JSON around its unparsed vocabulary, which is then parsed once.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import tokenizers

from tailrace.checkpoint import Settings, is_present, read_json, read_text
from tailrace.errors import CheckpointError
from tailrace.text.stages import (
    QWEN2_WORDS,
    QWEN35_WORDS,
    Stage,
    byte_level,
    flatten,
    sentencepiece_decoders,
    split,
    tekken_words,
)

if TYPE_CHECKING:
    from tailrace.text.vocabulary_files import Converted

AS_WRITTEN = "TokenizersBackend"
"""The class that uses tokenizer.json as it is written."""

_OTHER_NAMES_OF_AS_WRITTEN = ("PreTrainedTokenizer", "PythonBackend", "BloomTokenizer")


def _by_model_type(**model_types: str) -> dict[str, str]:
    return {model_type: name for name, listed in model_types.items() for model_type in listed.split()}


# These model types get their class whatever the files declare. Types with no native target are here too,
# because the mocker and the `tokenizer` option read any model's tokenizer.
FORCED_CLASSES = _by_model_type(
    GPT2Tokenizer="hyperclovax_vision_v2",
    Qwen2Tokenizer="qwen2",
    Qwen3_5Tokenizer="qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen4_exp",
    TokenizersBackend="""
        arctic aria chatlm ernie4_5 ernie4_5_moe flex_olmo fuyu glm glm4 glm4_moe glm4_moe_lite glm4v
        glm4v_moe gpt_bigcode granite granitemoe granitemoehybrid granitemoeshared h2ovl_chat hyperclovax
        hyperclovax_vlm internlm2 internlm3 iquestcoder jamba kimi_k25 kimi_linear llava llava_next
        mimo_v2_flash minicpm3 minicpmv minimax_m2 ministral ministral3 mistral mistral3 mistral_large4
        mixtral modernbert molmo molmo2 nemotron olmo2 olmo3 olmo_hybrid persimmon phi3 phi3_v phimoe
        pixtral smolvlm stablelm step3_vl vipllava
    """,
)
# These model types get their class only when the files declare none.
DEFAULT_CLASSES = FORCED_CLASSES | _by_model_type(
    BertTokenizer="bert",
    GemmaTokenizer="gemma gemma2 gemma3 gemma3_text gemma3n gemma3n_text",
    RobertaTokenizer="roberta",
    XLMRobertaTokenizer="xlm-roberta",
    GPT2Tokenizer="gpt2",
    Qwen2Tokenizer="qwen2_5_vl qwen2_moe qwen2_vl qwen3 qwen3_moe qwen3_next qwen3_vl qwen3_vl_moe",
    Qwen3_5Tokenizer="qwen3_5_text qwen4 qwen4_moe qwen4_moe_text qwen4_text",
)


def declaring_file(settings: Settings, config: Settings) -> Settings:
    """Returns the file that declares `tokenizer_class`: tokenizer_config.json, or else config.json."""
    return settings if settings.get("tokenizer_class") else config


def choose_class(settings: Settings, config: Settings, is_byte_level: Callable[[], bool]) -> str:
    """Returns the class that AutoTokenizer picks without `trust_remote_code`, less its `Fast` suffix."""
    model_type = config.value("model_type", str | None, None)
    declared: str | None = declaring_file(settings, config).value("tokenizer_class", str | None, None)
    if not declared:
        return DEFAULT_CLASSES.get(model_type, AS_WRITTEN)
    name = declared.removesuffix("Fast")
    # AutoTokenizer corrects the declared class only for a tokenizer that names no code of its own.
    if not _names_own_code(settings):
        if model_type in FORCED_CLASSES:
            return FORCED_CLASSES[model_type]
        if name == "LlamaTokenizer" and is_byte_level():
            return AS_WRITTEN
    return AS_WRITTEN if name in _OTHER_NAMES_OF_AS_WRITTEN else name


def _names_own_code(settings: Settings) -> bool:
    auto_map = settings.value("auto_map", dict[str, Any] | list[Any] | None, None)
    return (auto_map.get("AutoTokenizer") if isinstance(auto_map, dict) else auto_map) is not None


SKIP_ADVICE = "Name another tokenizer with `tokenizer`, or set `skip_tokenizer_init` and send token ids."


class _Document(msgspec.Struct):
    """tokenizer.json without its truncation and padding, which must never touch a prompt."""

    model: dict[str, msgspec.Raw]
    added_tokens: list[dict[str, Any]] = []
    normalizer: Stage | None = None
    pre_tokenizer: Stage | None = None
    post_processor: Stage | None = None
    decoder: Stage | None = None


@dataclass(frozen=True)
class Pipeline:
    backend: tokenizers.Tokenizer
    origin: Path
    class_name: str
    file_tokens: list[dict[str, Any]]
    """The `added_tokens` of tokenizer.json."""
    normalizers: list[Stage]
    decoders: list[Stage]
    default_tokens: dict[str, str]
    """The special tokens that the class assumes where the files name none."""
    added_tokens_are_plain_text: bool = False
    """Whether added tokens decode as written. In transformers they pass through the decoders."""
    adds_bos: bool | None = None
    """The default for `add_bos_token`. None if a post-processor decides."""


def load_pipeline(folder: Path, settings: Settings) -> Pipeline:
    """Loads a folder's tokenizer. `settings` is its tokenizer_config.json."""
    config = Settings.read_if_present(folder / "config.json")
    origin, document, converted = _read_document(folder, settings, config)
    file_tokens = document.added_tokens
    default_tokens = converted.roles if converted else {}
    # A vocabulary file is whole by itself. Only these two classes change how SentencePiece's is used.
    class_name = (
        choose_class(settings, config, lambda: False)
        if converted
        else _implemented_class(settings, config, document)
    )
    if converted and (
        class_name not in ("LlamaTokenizer", "GemmaTokenizer") or "byte_fallback" not in document.model
    ):
        class_name, document.added_tokens = AS_WRITTEN, []
    elif class_name in _CLASSES:
        rebuild, default_tokens = _CLASSES[class_name]
        rebuild(document, settings)
        document.added_tokens = []
    elif origin.name != "tokenizer.json":
        raise CheckpointError(
            f"{folder} has no tokenizer.json, and no tokenizer_class that says how to use vocab.json. "
            + SKIP_ADVICE
        )
    if _wants_mistral_fix(settings, config, document):
        rest = flatten(document.pre_tokenizer, "pretokenizers")[1:] or [byte_level(use_regex=False)]
        document.pre_tokenizer = {"type": "Sequence", "pretokenizers": [split(tekken_words()), *rest]}
    return Pipeline(
        build_backend(origin, document),
        origin,
        class_name,
        file_tokens,
        flatten(document.normalizer, "normalizers"),
        flatten(document.decoder, "decoders"),
        default_tokens,
        adds_bos=None
        if origin.name == "tokenizer.json" or document.post_processor
        else bool(converted and converted.adds_bos),
    )


def build_backend(origin: Path, document: object) -> tokenizers.Tokenizer:
    """Builds a `tokenizers.Tokenizer` from `document`, which has the content of a tokenizer.json."""
    try:
        return tokenizers.Tokenizer.from_str(msgspec.json.encode(document).decode())
    except Exception as error:  # The library raises plain `Exception`s.
        # The position in the message refers to our edited copy, so it is left out.
        reason = str(error).partition(" at line ")[0]
        raise CheckpointError(f"{origin} is not a valid tokenizer: {reason}.") from None


def read_merges(path: Path) -> list[str]:
    text = read_text(path)
    if not text.strip():  # An empty file would load, and split every word into letters.
        raise CheckpointError(f"{path} is empty.")
    merges = []
    for number, line in enumerate(text.split("\n"), start=1):
        merge = line.strip(" \t")
        if merge and not merge.startswith("#version"):
            if merge.count(" ") != 1:
                raise CheckpointError(f"{path}, line {number}: a merge is two tokens with one space between.")
            merges.append(merge)
    return merges


def _read_document(
    folder: Path, settings: Settings, config: Settings
) -> tuple[Path, _Document, "Converted | None"]:
    path, vocab, merges = folder / "tokenizer.json", folder / "vocab.json", folder / "merges.txt"
    if is_present(path):
        try:
            return path, msgspec.json.decode(read_text(path), type=_Document), None
        except (msgspec.DecodeError, RecursionError) as error:
            read_json(path)  # On a syntax error, this raises with the line number.
            raise CheckpointError(f"{path} is not a valid tokenizer: {error}.") from None
    if is_present(vocab) and is_present(merges):
        return vocab, _Document(_raw(vocab=read_json(vocab), merges=read_merges(merges))), None
    from tailrace.text.vocabulary_files import READERS

    for name, read in READERS.items():
        if is_present(folder / name):
            converted = read(folder / name, settings, config)
            stages: dict[str, Any] = converted.document | {"model": _raw(**converted.document["model"])}
            return folder / name, _Document(**stages), converted
    raise CheckpointError(
        f"{folder} has no tokenizer.json, nor vocab.json with merges.txt, nor {', '.join(READERS)}. "
        + SKIP_ADVICE
    )


def _implemented_class(settings: Settings, config: Settings, document: _Document) -> str:
    stages = (document.normalizer, document.pre_tokenizer, document.post_processor, document.decoder)
    name = choose_class(settings, config, lambda: b'"ByteLevel"' in msgspec.json.encode(stages))
    if name != AS_WRITTEN and name not in _CLASSES:
        declaring = declaring_file(settings, config)
        raise CheckpointError(
            f"{declaring.origin}: tokenizer_class '{declaring['tokenizer_class']}' is not implemented; "
            f"supported: {', '.join(_CLASSES)}, and {AS_WRITTEN}, which uses tokenizer.json as it is "
            f"written. {SKIP_ADVICE}"
        )
    return name


def _wants_mistral_fix(settings: Settings, config: Settings, document: _Document) -> bool:
    """Whether the files ask for the word pattern that early conversions of Tekken got wrong."""
    if not settings.value("fix_mistral_regex", bool | None, None) or document.pre_tokenizer is None:
        return False
    saved_by = config.value("transformers_version", str | None, None) or "4."
    return (
        config.get("model_type") in ("mistral", "ministral")
        and saved_by.startswith("4.")
        and len(msgspec.json.decode(document.model.get("vocab", b"{}")) or ()) + len(document.added_tokens)
        > 100_000
    )


def _rebuild_bert(document: _Document, settings: Settings) -> None:
    unknown = settings.get("unk_token")
    document.model = _raw(
        type="WordPiece",
        unk_token=(unknown.get("content") if isinstance(unknown, dict) else unknown) or "[UNK]",
        continuing_subword_prefix="##",
        max_input_chars_per_word=100,
    ) | {key: document.model[key] for key in ("vocab",) if key in document.model}
    document.normalizer = {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": settings.value("tokenize_chinese_chars", bool, True),
        "strip_accents": settings.value("strip_accents", bool | None, None),
        "lowercase": settings.value("do_lower_case", bool, True),
    }
    document.pre_tokenizer = {"type": "BertPreTokenizer"}
    document.decoder = {"type": "WordPiece", "prefix": "##", "cleanup": True}


def _rebuild_gemma(document: _Document, settings: Settings) -> None:
    _reset_model(document, byte_fallback=True)
    document.model |= _raw(unk_token="<unk>")
    document.normalizer = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    document.pre_tokenizer = None
    document.decoder = {"type": "Sequence", "decoders": sentencepiece_decoders(False)}


def _rebuild_gpt2(document: _Document, settings: Settings) -> None:
    _reset_model(document, byte_fallback=False)
    document.normalizer = None
    document.pre_tokenizer = byte_level(_adds_prefix_space(settings, default=False))
    document.decoder = byte_level()


def _rebuild_qwen(words: str, document: _Document, settings: Settings) -> None:
    _reset_model(document, byte_fallback=False)
    to_bytes = byte_level(_adds_prefix_space(settings, default=False), use_regex=False)
    document.normalizer = {"type": "NFC"}
    document.pre_tokenizer = {"type": "Sequence", "pretokenizers": [split(words), to_bytes]}
    document.decoder = byte_level()


def _rebuild_llama(document: _Document, settings: Settings) -> None:
    _reset_model(document, byte_fallback=True)
    scheme = "never"
    if _adds_prefix_space(settings, default=True):
        # The legacy form puts a space after every special token, as well as at the start.
        scheme = "always" if settings.value("legacy", bool | None, None) else "first"
    document.normalizer = None
    document.pre_tokenizer = {
        "type": "Metaspace",
        "replacement": "▁",
        "prepend_scheme": scheme,
        "split": False,
    }
    document.decoder = {"type": "Sequence", "decoders": sentencepiece_decoders(scheme != "never")}


def _rebuild_xlm_roberta(document: _Document, settings: Settings) -> None:
    document.model = _raw(type="Unigram", unk_id=3, byte_fallback=False) | {
        key: document.model[key] for key in ("vocab",) if key in document.model
    }
    stages = flatten(document.normalizer, "normalizers")
    document.normalizer = next((each for each in stages if each.get("type") == "Precompiled"), None)
    scheme = "always" if _adds_prefix_space(settings, default=True) else "never"
    document.decoder = metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme}
    document.pre_tokenizer = {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, metaspace]}


_ROBERTA_TOKENS = {
    **dict.fromkeys(("bos_token", "cls_token"), "<s>"),
    **dict.fromkeys(("eos_token", "sep_token"), "</s>"),
    **{f"{role}_token": f"<{role}>" for role in ("unk", "pad", "mask")},
}
_QWEN_TOKENS = dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>")
_CLASSES: dict[str, tuple[Callable[[_Document, Settings], None], dict[str, str]]] = {
    "BertTokenizer": (
        _rebuild_bert,
        {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")},
    ),
    "GemmaTokenizer": (
        _rebuild_gemma,
        {f"{role}_token": f"<{role}>" for role in ("unk", "bos", "eos", "pad", "mask")},
    ),
    "GPT2Tokenizer": (_rebuild_gpt2, dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")),
    "LlamaTokenizer": (_rebuild_llama, {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}),
    "Qwen2Tokenizer": (partial(_rebuild_qwen, QWEN2_WORDS), _QWEN_TOKENS),
    "Qwen3_5Tokenizer": (partial(_rebuild_qwen, QWEN35_WORDS), _QWEN_TOKENS),
    "RobertaTokenizer": (_rebuild_gpt2, _ROBERTA_TOKENS),
    "XLMRobertaTokenizer": (_rebuild_xlm_roberta, _ROBERTA_TOKENS),
}


def _reset_model(document: _Document, byte_fallback: bool) -> None:
    tables = {key: document.model[key] for key in ("vocab", "merges") if key in document.model}
    document.model = _raw(type="BPE", byte_fallback=byte_fallback, fuse_unk=byte_fallback) | tables


def _adds_prefix_space(settings: Settings, default: bool) -> bool:
    value: bool | None = settings.value("add_prefix_space", bool | None, None)
    return default if value is None else value


def _raw(**values: Any) -> dict[str, msgspec.Raw]:
    return {key: msgspec.Raw(msgspec.json.encode(value)) for key, value in values.items()}
