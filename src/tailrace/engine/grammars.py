"""Grammars compiled by llguidance, and the masks that they put on a sequence's next token."""

import json
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from types import SimpleNamespace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tailrace.bounded_cache import BoundedCache
from tailrace.errors import InvalidRequestError
from tailrace.types import GuidedDecodingParams

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_SOURCE_LENGTH = 2**20
COMPILE_SECONDS = 10
# Enough for the longest chain of rules that fits in a grammar. Only the pages that are used take memory.
COMPILER_STACK_BYTES = 2**29
CACHED_GRAMMARS = 64
CACHED_CHARACTERS = 2**22
# Compiled, a schema takes about fifty times its text.
_BYTES_PER_CHARACTER = 50
# A mask that allows more tokens than this is taken to force nothing.
MOST_SPELLINGS = 64

_STACK_SIZE_LOCK = threading.Lock()

# Forcing one tokenization of fixed text would take the real tokenizer. The model chooses among them instead.
_OPTIONS = '%llguidance {"no_forcing": true}\n'


class Vocabulary(NamedTuple):
    pieces: list[bytes]
    """For each of the model's ids. An empty one is never allowed."""
    special_ids: list[int]
    """Text never matches these: a grammar must name them."""
    end_ids: list[int]


class Grammar(NamedTuple):
    source: str
    vocabulary: Vocabulary
    start: "LLMatcher"
    """Only ever copied, so that no request's masks depend on another's."""


class Grammars:
    """Compiles on threads of its own, and keeps the latest. Safe from any thread."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._compilers = _with_deep_stacks(2)
        self._cache = BoundedCache[str, Future[Grammar]](
            CACHED_CHARACTERS * _BYTES_PER_CHARACTER, CACHED_GRAMMARS
        )
        self._lock = threading.Lock()

    def compile(self, source: str, timeout: float | None = COMPILE_SECONDS) -> Grammar:
        """A compilation that runs out of time cannot be interrupted, but llguidance bounds its work."""
        _check_length(len(source))
        with self._lock:
            if (future := self._cache.get(source)) is None:
                future = self._compilers.submit(self._build, source, self._tokenizer)
                self._cache.put(source, future, len(source) * _BYTES_PER_CHARACTER)
        try:
            if error := future.exception(timeout):
                raise _refusal(str(error))
        except TimeoutError:
            raise _refusal(f"it takes over {timeout:g} s") from None
        return future.result()

    def has(self, source: str) -> bool:
        """Whether `compile` would return at once. Takes no lock: the first compilation holds it long."""
        return (future := self._cache.peek(source)) is not None and future.done()

    @cached_property
    def _tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        return LLTokenizer(TokenizerWrapper(_Pieces(self.vocabulary)), eos_token=self.vocabulary.end_ids)

    def _build(self, source: str, tokenizer: "LLTokenizer") -> Grammar:
        from llguidance import LLMatcher, LLParserLimits

        text = LLMatcher.grammar_from_lark(source + "\n" + _OPTIONS)
        matcher = LLMatcher(tokenizer, text, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()  # Some faults show only now.
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        return Grammar(source, self.vocabulary, matcher)


def _with_deep_stacks(count: int) -> ThreadPoolExecutor:
    """llguidance recurses along a chain of rules, and overflowing a stack would end the process."""
    pool, started = ThreadPoolExecutor(count, "tailrace-grammar"), threading.Barrier(count + 1)
    with _STACK_SIZE_LOCK:
        usual = threading.stack_size(COMPILER_STACK_BYTES)
        try:
            for _ in range(count):
                pool.submit(started.wait)  # Each waits, so that the next starts another thread.
        except BaseException:
            started.abort()
            raise
        finally:
            threading.stack_size(usual)
    started.wait()
    return pool


class Guide:
    """One sequence's place in its grammar."""

    is_restricting = True

    def __init__(self, grammar: Grammar, prompt_length: int) -> None:
        self._grammar = grammar
        self._consumed = prompt_length
        self.error: str | None = None

    @cached_property
    def _matcher(self) -> "LLMatcher":
        return self._grammar.start.deep_copy()

    def needs_mask(self, tokens: Sequence[int], position: int) -> bool:
        return True

    def mask_after(self, tokens: Sequence[int], drafts: Sequence[int] = ()) -> bytes:
        """Bit i is set if token i may come next. Whole 32-bit words, and all clear after an error.

        A mask follows for what may come after each of `drafts`.
        """
        masks = [self._mask_of(self._after(tokens))]
        ahead = self._matcher.deep_copy() if drafts else self._matcher
        for token in drafts:
            ahead.consume_token(token)
            masks.append(self._mask_of(ahead))
        return b"".join(masks)

    def forced_after(self, tokens: Sequence[int], most: int) -> list[int]:
        """The text that must come next, in its longest tokens.

        It is read off the masks: llguidance's own walk has no bound, and its failure spoils the grammar.
        """
        ahead, forced = self._after(tokens), list[int]()
        while len(forced) < most and (token := self._forced_by(ahead.compute_bitmask())) is not None:
            ahead = ahead if forced else ahead.deep_copy()
            ahead.consume_token(token)
            forced.append(token)
        return forced

    def _forced_by(self, mask: bytes) -> int | None:
        """The longest allowed token that every other one begins, or begins with."""
        pieces, _, end_ids = self._grammar.vocabulary
        if int.from_bytes(mask).bit_count() > MOST_SPELLINGS:
            return None
        bits = np.unpackbits(np.frombuffer(mask, np.uint8), count=len(pieces), bitorder="little")
        allowed = {pieces[token]: token for token in np.flatnonzero(bits).tolist()}
        agreed = [a for a in allowed if all(a.startswith(b) or b.startswith(a) for b in allowed)]
        token = allowed[max(agreed, key=len)] if agreed else None
        return None if token in end_ids else token

    def count_allowed(self, tokens: Sequence[int], drafts: list[int]) -> int:
        return self._after(tokens).deep_copy().validate_tokens(drafts) if drafts else 0

    def _after(self, tokens: Sequence[int]) -> "LLMatcher":
        """Draft tokens are consumed only by copies of it."""
        if self._consumed < len(tokens):
            self._matcher.consume_tokens(list(tokens[self._consumed :]))
            self._consumed = len(tokens)
        return self._matcher

    def _mask_of(self, matcher: "LLMatcher") -> bytes:
        mask, size = matcher.compute_bitmask(), -(-len(self._grammar.vocabulary.pieces) // 32) * 4
        if matcher.is_error():
            self.error = f"The grammar could not go on: {matcher.get_error():.300}"
            return bytes(size)
        return mask[:size]


class _Pieces(SimpleNamespace):
    """What llguidance asks of a tokenizer. With no forcing, any spelling of a text will do."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        pieces, special_ids, end_ids = vocabulary
        super().__init__(
            tokens=pieces, special_token_ids=special_ids, eos_token_id=end_ids[0], bos_token_id=None
        )
        self._single_bytes = {piece[0]: token for token, piece in enumerate(pieces) if len(piece) == 1}

    def __call__(self, text: bytes) -> list[int]:
        return [self._single_bytes[byte] for byte in text if byte in self._single_bytes]


def check_given_length(guided: GuidedDecodingParams | None) -> None:
    """Comes before the translation to Lark, which takes seconds for each megabyte of some kinds."""
    if guided is None:
        return
    for given in guided.json, guided.regex, guided.grammar, guided.structural_tag:
        if isinstance(given, str):
            _check_length(len(given))
    if guided.choice is not None:
        _check_length(sum(map(len, guided.choice)) + len('"",') * len(guided.choice))
    if isinstance(guided.structural_tag, dict):
        length = 0
        with suppress(TypeError, ValueError, RecursionError):  # The translation explains these.
            length = len(json.dumps(guided.structural_tag, ensure_ascii=False, separators=(",", ":")))
        _check_length(length)


def _check_length(length: int) -> None:
    if length > MAX_SOURCE_LENGTH:
        raise _refusal(f"it is over {MAX_SOURCE_LENGTH} characters long")


def _refusal(reason: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"'guided_decoding' cannot be compiled: {reason.strip():.500}", "guided_decoding"
    )
