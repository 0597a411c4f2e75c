"""The parts of a tokenizer.json that several kinds of tokenizer share: word patterns, merges and stages."""

import base64
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Stage = dict[str, Any]

QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# This is Qwen2's regex, except that a combining mark stays with its letter.
QWEN35_WORDS = QWEN2_WORDS.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
LLAMA3_WORDS = QWEN2_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_ANY_UPPER, _ANY_LOWER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", r"\p{Ll}\p{Lm}\p{Lo}\p{M}"


def gpt4o_words(upper: str, lower: str, after_symbols: str = r"\r\n/") -> str:
    """Returns GPT-4o's pre-tokenizer regex: Tekken's, with contractions, and digits in threes."""
    start, contraction = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    return (
        rf"{start}{upper}*{lower}+{contraction}|{start}{upper}+{lower}*{contraction}"
        rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[{after_symbols}]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


# Kimi keeps Chinese characters apart from other letters.
KIMI_WORDS = r"\p{Han}+|" + gpt4o_words(
    rf"[{_ANY_UPPER}&&[^\p{{Han}}]]", rf"[{_ANY_LOWER}&&[^\p{{Han}}]]", r"\r\n"
)


def _byte_alphabet() -> str:
    """Byte-level vocabularies write a visible byte as itself, and the others from U+0100 up."""
    stand_ins = map(chr, range(0x100, 0x200))
    return "".join(
        chr(byte) if chr(byte).isprintable() and byte != 0x20 else next(stand_ins) for byte in range(256)
    )


BYTE_ALPHABET = _byte_alphabet()


def tekken_words(upper: str = f"[{_ANY_UPPER}]", lower: str = f"[{_ANY_LOWER}]") -> str:
    """Returns Tekken's pre-tokenizer regex, in which a word ends where lower case turns to upper case."""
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


def byte_level_bpe(
    ids: Mapping[str, int], merges: Sequence[object], patterns: Sequence[str], ignore_merges: bool
) -> Stage:
    """Each pattern splits what the one before it left. `ignore_merges` takes a known word whole."""
    return {
        "model": {"type": "BPE", "ignore_merges": ignore_merges, "vocab": ids, "merges": merges},
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [*map(split, patterns), byte_level(use_regex=False)],
        },
        "decoder": byte_level(),
    }


def sentencepiece_stages(*, adds_space: bool, charsmap: bytes = b"", squeezes_spaces: bool = False) -> Stage:
    """Normalizers run on each segment between special tokens, so each gets the space, as in llama.cpp."""

    def replace(regex: str, content: str) -> Stage:
        return {"type": "Replace", "pattern": {"Regex": regex}, "content": content}

    normalizers: list[Stage] = []
    if charsmap:
        normalizers.append(
            {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(charsmap).decode()}
        )
    if squeezes_spaces:
        normalizers += [replace(r"\A +| +\z", ""), replace(" {2,}", " ")]
    normalizers += [{"type": "Prepend", "prepend": "▁"}] if adds_space else []
    normalizers.append({"type": "Replace", "pattern": {"String": " "}, "content": "▁"})
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": sentencepiece_decoders(adds_space)},
    }


def merges_from_ranks(ids: Mapping[str, int]) -> list[tuple[str, str]]:
    """Derives BPE merges from tiktoken's ranks: it joins the adjacent pair that makes the lowest id."""
    merges = [
        (token_id, ids[left], left, right)
        for piece, token_id in ids.items()
        for cut in range(1, len(piece))
        if (left := piece[:cut]) in ids and (right := piece[cut:]) in ids
    ]
    return [(left, right) for *_, left, right in sorted(merges)]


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
