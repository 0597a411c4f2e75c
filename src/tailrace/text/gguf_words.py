"""How each kind of byte-level GGUF tokenizer (`tokenizer.ggml.pre`) cuts a text into words."""

from typing import NamedTuple

from tailrace.text.pipeline import QWEN35_WORDS
from tailrace.text.stages import QWEN2_WORDS, tekken_words


class WordRules(NamedTuple):
    patterns: tuple[str, ...]
    """Each cuts the pieces that the one before it left."""
    ignore_merges: bool = False
    """Whether a word that is in the vocabulary is taken whole."""
    adds_bos: bool = False
    """For a file that does not say."""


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

WORD_RULES = {
    name: rules
    for names, rules in {
        "llama-bpe llama3 llama-v3 falcon3": WordRules((_LLAMA3_WORDS,), ignore_merges=True, adds_bos=True),
        "smaug-bpe dbrx": WordRules((_LLAMA3_WORDS,)),
        "qwen2 deepseek-r1-qwen megrez": WordRules((QWEN2_WORDS,)),
        "qwen35": WordRules((QWEN35_WORDS,)),
        "glm4 glm5": WordRules((_LLAMA3_WORDS,), ignore_merges=True),
        "gpt-4o": WordRules((_GPT4O_WORDS,)),
        "deepseek-v3": WordRules((r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u30ff]+", _DEEPSEEK3_WORDS)),
        "tekken pixtral": WordRules((_TEKKEN_WORDS,), ignore_merges=True, adds_bos=True),
        "smollm starcoder refact minerva-7b": WordRules((r"\p{N}", _GPT2_WORDS)),
        "gpt-2 mpt olmo": WordRules((_GPT2_WORDS,)),
        "deepseek-coder": WordRules(
            (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", r"\p{N}")
        ),
    }.items()
    for name in names.split()
}
