"""The bytes that each token stands for. Decoding is then a join, whole or token by token."""

import re
from collections.abc import Callable
from contextlib import suppress

from tailrace.errors import CheckpointError
from tailrace.text.pipeline import Pipeline, Stage


def _byte_alphabet() -> str:
    """Byte-level vocabularies write a visible byte as itself, and the others from U+0100 up."""
    stand_ins = map(chr, range(0x100, 0x200))
    return "".join(
        chr(byte) if chr(byte).isprintable() and byte != 0x20 else next(stand_ins) for byte in range(256)
    )


BYTE_ALPHABET = _byte_alphabet()
_BYTE_OF = {letter: byte for byte, letter in enumerate(BYTE_ALPHABET)}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class PieceTable(dict[int, bytes]):
    """Token id to bytes, filled on demand: most of a vocabulary is never used, and start-up is short."""

    def __init__(self, pipeline: Pipeline, skip_special_tokens: bool) -> None:
        self._backend = backend = pipeline.backend
        self.texts: dict[int, str] = {}
        """Of those filled on demand that are whole characters. Outputs share these strings."""
        self._to_bytes, self.at_start = _decoding_rules(pipeline)
        """`at_start` gives the form of a text's first piece: SentencePiece drops the space it added."""
        if pipeline.added_tokens_are_plain_text:
            for token_id, token in backend.get_added_tokens_decoder().items():
                self[token_id] = token.content.encode()
        if skip_special_tokens:
            for token_id in backend.get_added_tokens_decoder():
                # Asked by decoding, since a token that was special once stays so whatever its flag says.
                if backend.decode([token_id], True) != backend.decode([token_id], False):
                    self[token_id] = b""

    def __missing__(self, token_id: int) -> bytes:
        token = self._backend.id_to_token(token_id) if 0 <= token_id < 2**32 else None
        if token is None:
            return b""
        piece = self[token_id] = self._to_bytes(token)
        with suppress(UnicodeDecodeError):
            self.texts[token_id] = piece.decode()
        return piece


def _decoding_rules(pipeline: Pipeline) -> tuple[Callable[[str], bytes], Callable[[bytes], bytes]]:
    """Only decoders under which a token's text does not depend on its neighbours can be streamed."""
    match pipeline.decoders:
        case [{"type": "ByteLevel"}]:
            return _from_byte_level, bytes
        case [{"type": "WordPiece"}]:
            # The library's rule for a token that follows another.
            decode = pipeline.backend.decoder.decode
            return lambda token: decode(["", token]).encode(), _without_leading_space
        case []:
            return lambda token: b" " + token.encode(), _without_leading_space
        case [{"type": "Metaspace", "replacement": str(space)} as stage]:
            prepends = stage.get("prepend_scheme") != "never" and stage.get("add_prefix_space") is not False
            return (
                lambda token: token.replace(space, " ").encode(),
                (lambda piece: piece.replace(b" ", b"")) if prepends else bytes,
            )
        case [{"type": "Replace", "pattern": {"String": str(space)}, "content": " "}, *rest]:
            kinds = [stage["type"] for stage in rest]
            if kinds in (["ByteFallback"], ["ByteFallback", "Fuse"]):
                return _sentencepiece_rule(space), bytes
            if kinds == ["ByteFallback", "Fuse", "Strip"] and _strips_one_space(rest[-1]):
                return _sentencepiece_rule(space), _without_leading_space
    names = ", ".join(str(stage.get("type")) for stage in pipeline.decoders)
    raise CheckpointError(
        f"{pipeline.origin}: the decoder ({names}) is not implemented; byte-level, "
        "SentencePiece and WordPiece ones are."
    )


def _from_byte_level(token: str) -> bytes:
    try:
        return bytes([_BYTE_OF[letter] for letter in token])
    except KeyError:  # An added token, in plain text.
        return token.encode()


def _sentencepiece_rule(space: str) -> Callable[[str], bytes]:
    def to_bytes(token: str) -> bytes:
        byte = _BYTE_TOKEN.fullmatch(token)
        return bytes.fromhex(byte[1]) if byte else token.replace(space, " ").encode()

    return to_bytes


def _strips_one_space(stage: Stage) -> bool:
    return (stage["content"], stage["start"], stage["stop"]) == (" ", 1, 0)


def _without_leading_space(piece: bytes) -> bytes:
    return piece.removeprefix(b" ")
