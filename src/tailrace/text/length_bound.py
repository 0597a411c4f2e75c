"""A lower bound on a text's token count, at a tiny fraction of the time and memory of tokenizing."""

from dataclasses import dataclass
from typing import Self

from tokenizers.models import BPE

from tailrace.text.pieces import BYTE_ALPHABET
from tailrace.text.pipeline import Pipeline, Stage

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
_WHITESPACE_FIRST_BYTES = b"\t\n\v\f\r \xc2\xe1\xe2\xe3"
_MOST_CHARACTERS_COMPOSED = 4  # By NFC, into one.


@dataclass(frozen=True, slots=True)
class LengthBound:
    """Counts the characters that are sure to land in a token, and divides by the most that one holds."""

    uncounted_bytes: bytes
    """Characters are counted by their first byte; these start none, or one that may be dropped."""
    characters_per_token: int

    @classmethod
    def of(cls, pipeline: Pipeline) -> Self | None:
        """None if the pipeline may drop or merge any amount of text."""
        backend, model = pipeline.backend, pipeline.backend.model
        if not isinstance(model, BPE) or model.continuing_subword_prefix or model.end_of_word_suffix:
            return None
        if not all(map(_keeps_text, pipeline.normalizers + pipeline.pre_tokenizers)):
            return None
        if any(stage["type"] == "ByteLevel" for stage in pipeline.pre_tokenizers):
            dropped = bytes(byte for byte in range(256) if model.token_to_id(BYTE_ALPHABET[byte]) is None)
            if dropped and (pipeline.normalizers or model.unk_token):
                return None
        elif model.byte_fallback and None not in (model.token_to_id(f"<0x{b:02X}>") for b in range(256)):
            dropped = b""
        else:
            return None
        added = backend.get_added_tokens_decoder().values()
        if any(token.lstrip or token.rstrip for token in added):
            dropped += _WHITESPACE_FIRST_BYTES
        # A normalized added token also matches whatever the normalizer puts in front of it.
        prefix = sum(len(stage.get("prepend", "")) for stage in pipeline.normalizers)
        longest = max(map(len, backend.get_vocab()), default=1) + prefix
        composes = any(stage["type"] == "NFC" for stage in pipeline.normalizers)
        return cls(_CONTINUATION_BYTES + dropped, longest * (_MOST_CHARACTERS_COMPOSED if composes else 1))

    def fewest_tokens(self, text: str) -> int:
        counted = text.encode(errors="ignore").translate(None, self.uncounted_bytes)
        return len(counted) // self.characters_per_token


def _keeps_text(stage: Stage) -> bool:
    match stage:
        case {"type": "NFC" | "Prepend" | "ByteLevel" | "Digits" | "Metaspace"}:
            return True
        case {"type": "Split" | "Punctuation"}:
            return stage.get("behavior") != "Removed"
        case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
            return True
    return False
