"""The text of every token, and the tables that grammars, bad words and thinking budgets make from it."""

import threading
from functools import cached_property

from tailrace.engine.grammars import Grammars, Vocabulary
from tailrace.engine.thinking_budget import is_continuation
from tailrace.service.loading import LoadedModel
from tailrace.text.tokenizer import special_among


class VocabularyIndex:
    """Each table is made when a request first needs it, and needs a tokenizer. Safe from any thread."""

    def __init__(self, model: LoadedModel, end_ids: list[int]) -> None:
        self.size = model.backend.info.vocab_size
        self._tokenizer, self._harmony, self._end_ids = model.tokenizer, model.harmony, end_ids
        self._suppressed = model.suppressed_token_ids
        self._grammars: Grammars | None = None
        self._making_grammars = threading.Lock()

    @property
    def grammars(self) -> Grammars:
        with self._making_grammars:
            self._grammars = self._grammars or Grammars(self._read_vocabulary())
            return self._grammars

    @property
    def vocabulary(self) -> Vocabulary:
        return self.grammars.vocabulary

    @cached_property
    def ids_by_piece(self) -> dict[bytes, tuple[int, ...]]:
        ids: dict[bytes, tuple[int, ...]] = {}
        for token, piece in enumerate(self.vocabulary.pieces):
            if piece:
                ids[piece] = (*ids.get(piece, ()), token)
        return ids

    @cached_property
    def continuations(self) -> tuple[tuple[int, ...], ...]:
        """At index n - 1, the tokens that consist of at most n UTF-8 continuation bytes."""
        lengths = {
            token: len(piece)
            for token, piece in enumerate(self.vocabulary.pieces)
            if piece and is_continuation(piece[0]) and all(map(is_continuation, piece))
        }
        return tuple(tuple(token for token in lengths if lengths[token] <= most) for most in (1, 2, 3))

    def spell(self, text: str) -> tuple[int, ...] | None:
        """Returns tokens that have exactly this text, or None if the model cannot generate it."""
        assert self._tokenizer is not None
        pieces, rest = self.vocabulary.pieces, text.encode()
        ids = [token for token in self._tokenizer.encode(text, add_special_tokens=False) if token < self.size]
        if b"".join(pieces[token] for token in ids) == rest:
            return tuple(token for token in ids if pieces[token])
        # The tokenizer has added or stripped a space, or used a suppressed token. Take the longest pieces.
        ids = []
        while rest:
            length = next((end for end in range(len(rest), 0, -1) if rest[:end] in self.ids_by_piece), 0)
            if not length:
                return None
            ids.append(self.ids_by_piece[rest[:length]][-1])  # Byte fallback tokens have the lowest ids.
            rest = rest[length:]
        return tuple(ids)

    def _read_vocabulary(self) -> Vocabulary:
        assert self._tokenizer is not None
        ids = range(self.size)
        pieces = list(map(self._tokenizer.token_bytes, ids))
        # A grammar never allows a token without text, which suppresses it. EOS tokens must stay allowed.
        for token in self._suppressed.difference(self._end_ids):
            if token < self.size:
                pieces[token] = b""
        # A GGUF file may have Harmony's markers as ordinary text, which a grammar's free text would match.
        special = {
            *special_among(self._tokenizer, ids),
            *(self._harmony.ids.values() if self._harmony else ()),
        }
        return Vocabulary(pieces, sorted(special), self._end_ids)
