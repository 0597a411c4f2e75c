"""Stages of a tokenizer, in the JSON form that the tokenizers library reads."""

from collections.abc import Iterator
from typing import Any

Stage = dict[str, Any]

QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def tekken_words(
    upper: str = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", lower: str = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
) -> str:
    """A word ends where its case rises again."""
    return (
        rf"[^\r\n\p{{L}}\p{{N}}]?{upper}*{lower}+|[^\r\n\p{{L}}\p{{N}}]?{upper}+{lower}*"
        r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


def byte_level(add_prefix_space: bool = False, use_regex: bool = True) -> Stage:
    return {
        "type": "ByteLevel",
        "add_prefix_space": add_prefix_space,
        "trim_offsets": True,
        "use_regex": use_regex,
    }


def split(pattern: str) -> Stage:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def sentencepiece_decoders(has_prefix_space: bool) -> list[Stage]:
    decoders: list[Stage] = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if has_prefix_space:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return decoders


def flatten(stage: Stage | None, members: str) -> list[Stage]:
    def leaves(stage: Stage) -> Iterator[Stage]:
        if members not in stage:
            yield stage
        for member in stage.get(members, ()):
            yield from leaves(member)

    return list(leaves(stage)) if stage else []
