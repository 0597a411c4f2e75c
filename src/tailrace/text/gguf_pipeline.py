"""The stages of a tokenizer as llama.cpp runs them, built from GGUF metadata."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tokenizers import AddedToken

from tailrace.checkpoint import Settings
from tailrace.checkpoint.gguf.vocabulary import TokenType, Vocabulary
from tailrace.errors import CheckpointError
from tailrace.text.pipeline import SKIP_ADVICE, Pipeline, build_backend
from tailrace.text.stages import (
    KIMI_WORDS,
    LLAMA3_WORDS,
    QWEN2_WORDS,
    QWEN35_WORDS,
    Stage,
    byte_level_bpe,
    flatten,
    gpt4o_words,
    merges_from_ranks,
    merges_from_scores,
    sentencepiece_stages,
    tekken_words,
)

_TEMPLATE_VARIABLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
# Phi-3's other special tokens strip the whitespace that follows them, which no GGUF key records.
_PHI3_KEEPS_SPACES = ("<unk>", "<s>", "<|endoftext|>")


class PreTokenizerRules(NamedTuple):
    patterns: tuple[str, ...]
    """The pre-tokenizer's regexes. Each one splits the pieces that the previous one left."""
    ignore_merges: bool = False
    """Whether a word that is in the vocabulary is taken whole."""
    adds_bos: bool = False
    """The default for a file that does not set `add_bos_token`."""


_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# llama.cpp tells upper from lower case only in ASCII.
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
_TEKKEN_WORDS = tekken_words(_UPPER, _LOWER)
_GPT4O_WORDS = gpt4o_words(_UPPER, _LOWER)
_DEEPSEEK3_WORDS = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_DEEPSEEK_SYMBOLS = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"

PRE_TOKENIZERS = {
    name: rules
    for names, rules in {
        "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano": PreTokenizerRules(
            (LLAMA3_WORDS,), ignore_merges=True, adds_bos=True
        ),
        "smaug-bpe dbrx chatglm-bpe": PreTokenizerRules((LLAMA3_WORDS,)),
        "qwen2 deepseek-r1-qwen megrez kormo f2llmv2 stablelm2 hunyuan solar-open grok-2": PreTokenizerRules(
            (QWEN2_WORDS,)
        ),
        "qwen35": PreTokenizerRules((QWEN35_WORDS,)),
        "glm4 glm5": PreTokenizerRules((LLAMA3_WORDS,), ignore_merges=True),
        "gpt-4o llama4 minimax-m2 kanana2": PreTokenizerRules((_GPT4O_WORDS,)),
        "granite-embed-multi-97m": PreTokenizerRules((_GPT4O_WORDS,), ignore_merges=True),
        "kimi-k2": PreTokenizerRules((KIMI_WORDS,)),
        "deepseek-v3 hunyuan-dense joyai-llm": PreTokenizerRules(
            (r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u30ff]+", _DEEPSEEK3_WORDS)
        ),
        "tekken pixtral nemotron-3.5-embed": PreTokenizerRules(
            (_TEKKEN_WORDS,), ignore_merges=True, adds_bos=True
        ),
        "smollm starcoder refact minerva-7b command-r codeshell exaone": PreTokenizerRules(
            (r"\p{N}", _GPT2_WORDS)
        ),
        "gpt-2 mpt olmo phi-2 gigachat modern-bert roberta-bpe jina-v1-en jina-v2-code": PreTokenizerRules(
            (_GPT2_WORDS,)
        ),
        "falcon": PreTokenizerRules((r"[\p{P}$+<=>^~|`]+", _GPT2_WORDS, "[0-9]{3}")),
        "deepseek-coder": PreTokenizerRules((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}")),
        "deepseek-llm": PreTokenizerRules(
            (r"[\r\n]", r"\s?[\p{Lu}\p{Ll}\p{Lt}]+", _DEEPSEEK_SYMBOLS, r"\s+\z", _CJK, r"\p{N}+")
        ),
    }.items()
    for name in names.split()
}
# With these names, merges work on characters and not on bytes, as in SentencePiece.
_OF_CHARACTERS = ("gemma4", "granite-embed-multi-311m", "mmbert")
_KINDS = ("gpt2", "llama", "gemma4", "bert", "t5")


def load_gguf_pipeline(metadata: Settings) -> tuple[Pipeline, dict[str, str]]:
    """Returns the pipeline, and the special tokens that have a role, such as `eos_token`."""
    kind = metadata.value("tokenizer.ggml.model", str, "none")
    if kind not in _KINDS:
        problem = "no tokenizer" if kind in ("none", "no_vocab") else f"a tokenizer of kind {kind!r}"
        raise CheckpointError(
            f"{metadata.origin} has {problem}; supported: {', '.join(_KINDS)}. {SKIP_ADVICE}"
        )
    vocabulary = Vocabulary(metadata)
    ids = _ids_by_text(metadata, vocabulary)
    document, adds_bos = _stages(kind, metadata, vocabulary, ids)
    document["post_processor"] = _post_processor(kind, metadata, vocabulary, adds_bos)
    origin = Path(metadata.origin)
    pipeline = Pipeline(
        backend=build_backend(origin, document),
        origin=origin,
        class_name="GGUF",
        file_tokens=[],
        normalizers=flatten(document.get("normalizer"), "normalizers"),
        decoders=flatten(document["decoder"], "decoders"),
        default_tokens={},
        added_tokens_are_plain_text=True,
    )
    is_phi3 = kind == "llama" and metadata.get("general.architecture") == "phi3"
    # The mask tokens of these encoders take the space before them.
    masks = {"modern-bert": ["[MASK]"], "mmbert": ["<mask>"]}.get(str(metadata.get("tokenizer.ggml.pre")), [])
    pipeline.backend.add_tokens(_added_tokens(vocabulary, is_phi3, ["<mask>"] if kind == "t5" else masks))
    roles = {name: vocabulary.role_id(role) for role, name in _TEMPLATE_VARIABLES.items()}
    return pipeline, {name: vocabulary.tokens[index] for name, index in roles.items() if index is not None}


def _ids_by_text(metadata: Settings, vocabulary: Vocabulary) -> dict[str, int]:
    """Maps each token's text to its id, leaving out the tokens that only pad the vocabulary."""
    tokens = vocabulary.tokens
    ids = dict(zip(tokens, range(len(tokens)), strict=True))
    ids.pop("", None)
    if not ids:
        raise CheckpointError(f"{metadata.origin} has no tokenizer.ggml.tokens. {SKIP_ADVICE}")
    if len(ids) + tokens.count("") < len(tokens):
        [(repeated, _)] = Counter(filter(None, tokens)).most_common(1)
        raise CheckpointError(f"{metadata.origin} lists the token {repeated!r} twice. {SKIP_ADVICE}")
    if TokenType.UNUSED in vocabulary.types:
        for token, kind in zip(tokens, vocabulary.types, strict=True):
            if token.startswith("[PAD") and kind == TokenType.UNUSED:
                del ids[token]
    return ids


def _pre_tokenizer_rules(metadata: Settings) -> PreTokenizerRules:
    name = metadata.value("tokenizer.ggml.pre", str, None)
    if name not in PRE_TOKENIZERS:
        problem = "lacks tokenizer.ggml.pre" if name is None else f"sets tokenizer.ggml.pre to {name!r}"
        raise CheckpointError(
            f"{metadata.origin} {problem}, so we cannot tell how it splits words; "
            f"supported: {', '.join(PRE_TOKENIZERS)}. {SKIP_ADVICE}"
        )
    return PRE_TOKENIZERS[name]


def _stages(kind: str, metadata: Settings, vocabulary: Vocabulary, ids: dict[str, int]) -> tuple[Stage, bool]:
    """Returns the stages, and the default for `add_bos_token`."""
    unknown = vocabulary.role_id("unknown")
    unknown_text = None if unknown is None else vocabulary.tokens[unknown]
    of_characters = {"type": "BPE", "byte_fallback": True, "unk_token": unknown_text, "vocab": ids}
    adds_space = metadata.value("tokenizer.ggml.add_space_prefix", bool, kind == "llama")
    name = "gemma4" if kind == "gemma4" else metadata.get("tokenizer.ggml.pre")
    if kind == "llama":
        model = of_characters | {"merges": merges_from_scores(ids, vocabulary.scores())}
        return sentencepiece_stages(adds_space=adds_space) | {"model": model}, True
    if kind == "t5":
        return _unigram(metadata, vocabulary, adds_space), False
    if kind == "bert":
        return _word_pieces(metadata, ids, unknown_text), True
    if name in _OF_CHARACTERS:
        model = of_characters | {"merges": metadata.value("tokenizer.ggml.merges", list[str])}
        words = (
            {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}
            if name == "mmbert"
            else None
        )
        return sentencepiece_stages(adds_space=False) | {
            "model": model,
            "pre_tokenizer": words,
        }, kind == "gemma4"
    rules = _pre_tokenizer_rules(metadata)
    # Kimi's vocabulary is tiktoken's, in which the ids are the order of the merges.
    has_merges = name != "kimi-k2" or "tokenizer.ggml.merges" in metadata
    merges = metadata.value("tokenizer.ggml.merges", list[str]) if has_merges else merges_from_ranks(ids)
    stages = byte_level_bpe(ids, merges, rules.patterns, rules.ignore_merges)
    if metadata.value("tokenizer.ggml.normalizer.nfc", bool, False):
        stages["normalizer"] = {"type": "NFC"}
    return stages, rules.adds_bos


def _unigram(metadata: Settings, vocabulary: Vocabulary, adds_space: bool) -> Stage:
    charsmap = bytes(
        each % 256 for each in metadata.value("tokenizer.ggml.precompiled_charsmap", list[int], [])
    )
    squeezes = metadata.value("tokenizer.ggml.remove_extra_whitespaces", bool, False)
    pieces = list(zip(vocabulary.tokens, vocabulary.scores(), strict=True))
    model = {"type": "Unigram", "vocab": pieces, "unk_id": vocabulary.role_id("unknown")}
    return sentencepiece_stages(adds_space=adds_space, charsmap=charsmap, squeezes_spaces=squeezes) | {
        "model": model
    }


def _word_pieces(metadata: Settings, ids: dict[str, int], unknown: str | None) -> Stage:
    lowers = metadata.value("tokenizer.ggml.normalizer.lowercase", bool, True)
    strips = metadata.value("tokenizer.ggml.normalizer.strip_accents", bool, lowers)
    model = {"unk_token": unknown, "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    cleans = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": strips, "lowercase": lowers}
    return {
        "model": {"type": "WordPiece", "vocab": ids, **model},
        "normalizer": {"type": "BertNormalizer", **cleans},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }


def _added_id(metadata: Settings, vocabulary: Vocabulary, role: str, default: bool) -> int | None:
    if not metadata.value(f"tokenizer.ggml.add_{role}_token", bool, default):
        return None
    if (token_id := vocabulary.role_id(role)) is None:
        raise CheckpointError(
            f"{metadata.origin} adds a token to each text, but has no valid tokenizer.ggml.{role}_token_id."
        )
    return token_id


def _post_processor(kind: str, metadata: Settings, vocabulary: Vocabulary, adds_bos: bool) -> Stage:
    """Adds the BOS and EOS tokens to a text, or to the pair of texts that a reranker takes."""
    bos = _added_id(metadata, vocabulary, "bos", adds_bos)
    eos = (
        vocabulary.role_id("seperator")
        if kind == "bert"
        else _added_id(metadata, vocabulary, "eos", kind == "t5")
    )
    ids = {name: token_id for name, token_id in (("bos", bos), ("eos", eos)) if token_id is not None}

    def token(name: str, type_id: int = 0) -> list[Stage]:
        return [{"SpecialToken": {"id": name, "type_id": type_id}}] * (name in ids)

    single = [*token("bos"), {"Sequence": {"id": "A", "type_id": 0}}, *token("eos")]
    # RoBERTa has its end token twice between the texts, and only BERT gives the second a type of its own.
    between = token("eos") if eos is not None and vocabulary.tokens[eos] == "</s>" else []
    second = int(kind == "bert")
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, *between, {"Sequence": {"id": "B", "type_id": second}}, *token("eos", second)],
        "special_tokens": {
            name: {"id": name, "ids": [index], "tokens": [name]} for name, index in ids.items()
        },
    }


def _added_tokens(vocabulary: Vocabulary, is_phi3: bool, stripping: Sequence[str]) -> list[AddedToken]:
    """Returns the added tokens, which are matched before pre-tokenization. Output hides the special ones."""
    whole_types = {TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED}
    whole = {token_id for token_id, kind in enumerate(vocabulary.types) if kind in whole_types}
    lookalikes = set(vocabulary.end_lookalikes())
    special = {token_id for token_id in whole if vocabulary.types[token_id] != TokenType.USER_DEFINED}
    special |= lookalikes.intersection(vocabulary.end_ids())
    return [
        AddedToken(
            text := vocabulary.tokens[token_id],
            normalized=False,
            special=token_id in special,
            lstrip=text in stripping,
            rstrip=is_phi3 and text not in _PHI3_KEEPS_SPACES,
        )
        for token_id in sorted(whole | lookalikes)
    ]
