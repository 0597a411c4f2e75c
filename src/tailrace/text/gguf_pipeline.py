"""The stages of a tokenizer as llama.cpp runs them, built from GGUF metadata."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import AddedToken

from tailrace.checkpoint import Settings
from tailrace.checkpoint.gguf.vocabulary import TokenType, Vocabulary
from tailrace.errors import CheckpointError
from tailrace.text.pipeline import (
    QWEN2_WORDS,
    QWEN35_WORDS,
    SKIP_ADVICE,
    Pipeline,
    Stage,
    build_backend,
    byte_level,
    flatten,
    sentencepiece_decoders,
    split,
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
_LLAMA3_WORDS = QWEN2_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
# llama.cpp tells upper from lower case only in ASCII.
_UPPER, _LOWER = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
_TEKKEN_WORDS = tekken_words(_UPPER, _LOWER)
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT4O_WORDS = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+{_CONTRACTION}?"
    rf"|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*{_CONTRACTION}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)
_DEEPSEEK3_WORDS = (
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES
)

PRE_TOKENIZERS = {
    name: rules
    for names, rules in {
        "llama-bpe llama3 llama-v3 falcon3": PreTokenizerRules(
            (_LLAMA3_WORDS,), ignore_merges=True, adds_bos=True
        ),
        "smaug-bpe dbrx": PreTokenizerRules((_LLAMA3_WORDS,)),
        "qwen2 deepseek-r1-qwen megrez": PreTokenizerRules((QWEN2_WORDS,)),
        "qwen35": PreTokenizerRules((QWEN35_WORDS,)),
        "glm4 glm5": PreTokenizerRules((_LLAMA3_WORDS,), ignore_merges=True),
        "gpt-4o": PreTokenizerRules((_GPT4O_WORDS,)),
        "deepseek-v3": PreTokenizerRules((r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u30ff]+", _DEEPSEEK3_WORDS)),
        "tekken pixtral": PreTokenizerRules((_TEKKEN_WORDS,), ignore_merges=True, adds_bos=True),
        "smollm starcoder refact minerva-7b": PreTokenizerRules((r"\p{N}", _GPT2_WORDS)),
        "gpt-2 mpt olmo": PreTokenizerRules((_GPT2_WORDS,)),
        "deepseek-coder": PreTokenizerRules(
            (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", r"\p{N}")
        ),
    }.items()
    for name in names.split()
}


def merges_from_scores(ids: Mapping[str, int], scores: Sequence[float]) -> list[tuple[str, str]]:
    """Derives BPE merges from SentencePiece scores.

    SentencePiece joins the adjacent pair that makes the best-scoring piece, and the leftmost on a tie. A
    merge list cannot express ties, so the longest left half goes first and a run of spaces grows from its
    left.
    """
    merges = [
        (-scores[token_id], -cut, token_id, piece[:cut], piece[cut:])
        for piece, token_id in ids.items()
        for cut in range(1, len(piece))
        if piece[:cut] in ids and piece[cut:] in ids
    ]
    if len({merge[0] for merge in merges}) == 1:
        merges = [(_rank_without_score(merge[3] + merge[4], merge[2]), *merge[1:]) for merge in merges]
    return [(left, right) for *_, left, right in sorted(merges)]


def _rank_without_score(piece: str, token_id: int) -> float:
    """Ranks a piece in a file that was converted without tokenizer.model, where all scores are equal.

    Token ids follow the order of the lost scores, except that runs of spaces came last.
    """
    return token_id if piece.strip("▁") else float("inf")


def load_gguf_pipeline(metadata: Settings) -> tuple[Pipeline, dict[str, str]]:
    """Returns the pipeline, and the special tokens that have a role, such as `eos_token`."""
    kind = metadata.value("tokenizer.ggml.model", str, "none")
    if kind not in ("gpt2", "llama"):
        problem = "no tokenizer" if kind in ("none", "no_vocab") else f"a tokenizer of kind {kind!r}"
        raise CheckpointError(f"{metadata.origin} has {problem}; supported: gpt2, llama. {SKIP_ADVICE}")
    vocabulary = Vocabulary(metadata)
    ids = _ids_by_text(metadata, vocabulary)
    if vocabulary.is_sentencepiece:
        document, adds_bos = _sentencepiece(metadata, vocabulary, ids), True
    else:
        rules = _pre_tokenizer_rules(metadata)
        document, adds_bos = _byte_level(metadata, rules, ids), rules.adds_bos
    document["post_processor"] = _bos_eos_processor(
        _added_id(metadata, vocabulary, "bos", adds_bos), _added_id(metadata, vocabulary, "eos", False)
    )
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
    is_phi3 = vocabulary.is_sentencepiece and metadata.get("general.architecture") == "phi3"
    pipeline.backend.add_tokens(_added_tokens(vocabulary, is_phi3))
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


def _byte_level(metadata: Settings, rules: PreTokenizerRules, ids: dict[str, int]) -> dict[str, Any]:
    merges = metadata.value("tokenizer.ggml.merges", list[str])
    splits = [*map(split, rules.patterns), byte_level(use_regex=False)]
    return {
        "model": {"type": "BPE", "ignore_merges": rules.ignore_merges, "vocab": ids, "merges": merges},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splits},
        "decoder": byte_level(),
    }


def _sentencepiece(metadata: Settings, vocabulary: Vocabulary, ids: dict[str, int]) -> dict[str, Any]:
    adds_space = metadata.value("tokenizer.ggml.add_space_prefix", bool, True)
    # Normalizers run on each segment between special tokens, so each gets the space, as in llama.cpp.
    normalizers: list[Stage] = [{"type": "Prepend", "prepend": "▁"}] if adds_space else []
    normalizers.append({"type": "Replace", "pattern": {"String": " "}, "content": "▁"})
    unknown = vocabulary.role_id("unknown")
    return {
        "model": {
            "type": "BPE",
            "byte_fallback": True,
            "unk_token": None if unknown is None else vocabulary.tokens[unknown],
            "vocab": ids,
            "merges": merges_from_scores(ids, vocabulary.scores()),
        },
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": sentencepiece_decoders(adds_space)},
    }


def _added_id(metadata: Settings, vocabulary: Vocabulary, role: str, default: bool) -> int | None:
    if not metadata.value(f"tokenizer.ggml.add_{role}_token", bool, default):
        return None
    if (token_id := vocabulary.role_id(role)) is None:
        raise CheckpointError(
            f"{metadata.origin} adds a token to each text, but has no valid tokenizer.ggml.{role}_token_id."
        )
    return token_id


def _bos_eos_processor(bos: int | None, eos: int | None) -> Stage:
    """Returns the post-processor that adds the BOS and EOS tokens."""
    ids = {name: token_id for name, token_id in (("bos", bos), ("eos", eos)) if token_id is not None}
    first, last = ([{"SpecialToken": {"id": name, "type_id": 0}}] * (name in ids) for name in ("bos", "eos"))
    single = [*first, {"Sequence": {"id": "A", "type_id": 0}}, *last]
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {
            name: {"id": name, "ids": [index], "tokens": [name]} for name, index in ids.items()
        },
    }


def _added_tokens(vocabulary: Vocabulary, is_phi3: bool) -> list[AddedToken]:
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
            rstrip=is_phi3 and text not in _PHI3_KEEPS_SPACES,
        )
        for token_id in sorted(whole | lookalikes)
    ]
