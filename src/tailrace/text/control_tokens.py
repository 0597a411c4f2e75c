"""Keeps control tokens that a request spells out, such as `<|im_end|>`, from getting those tokens' ids.

Escaping the request's strings would not do: templates join, trim and edit them, and normalizers change them,
so a spelling can arise later. Instead, the spellings that the server itself writes are marked, in the
template's source above all. In a rendered chat, only a marked spelling is a control token.
"""

import re
import secrets
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import takewhile

import tokenizers
from jinja2.lexer import Token

# The mark goes after a token's first character, so a template that splits text at the token keeps the two
# together. It is random so that no request contains it, and is all digits because those pass unchanged
# through `tojson`, `upper` and normalizers.
MARK = str(10**19 + secrets.randbelow(9 * 10**19))

# Added tokens also include words, runs of spaces and HTML tags, which are ordinary text.
_TAG = re.compile(r"(?=.*[^\W\d_]).*[<\[\]|｜]", re.DOTALL)
_CHAT_TAG = re.compile(r"^<[|｜]|think|tool|user|assistant|system", re.IGNORECASE)

_LITERALS = ("string", "data")
_JOINS = ("add", "tilde", "variable_begin")
_ENDS_OF_OPERAND = ("add", "tilde", "variable_end", "block_end")
_ROLES = ("system", "developer", "user", "assistant", "tool")
# What may be the start of a token, at the end of a literal or before a format string's field.
_UNFINISHED = r"(?P<unfinished>[<\[][^<\[\s{%]*(?=[{%]|\Z))"
_BRACKETS = ("<", "</", "[", "[/")


def marked(spelling: str) -> str:
    return spelling[0] + MARK + spelling[1:]


def unmarked(text: str) -> str:
    return text.replace(MARK, "")


def any_of(spellings: Iterable[str]) -> str:
    """Returns a regex that matches any of the strings, preferring the longest as the tokenizer does."""
    return "|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)"


def with_marks(text: str, spellings: Iterable[str]) -> str:
    present = [spelling for spelling in spellings if spelling in text]
    return re.sub(any_of(present), lambda found: marked(found[0]), text) if present else text


class ControlTokens:
    """A tokenizer's special tokens, and those of its other added tokens that give a chat its structure."""

    def __init__(
        self, backend: tokenizers.Tokenizer, in_template: Callable[[str], bool], normalizes: bool
    ) -> None:
        def is_control(token: tokenizers.AddedToken) -> bool:
            if token.special:
                return not backend.encode_special_tokens  # With that setting, they are text everywhere.
            text = token.content
            return bool(_TAG.match(text) and (_CHAT_TAG.search(text) or in_template(text)))

        self._backend = backend
        self._added: dict[int, tokenizers.AddedToken] = backend.get_added_tokens_decoder()
        control = {token_id: token for token_id, token in self._added.items() if is_control(token)}
        self._spelling_of: dict[int, str] = {token_id: token.content for token_id, token in control.items()}
        self.spellings = frozenset(self._spelling_of.values())
        self.not_special = frozenset(token.content for token in control.values() if not token.special)
        self._depend_on_context = any(
            token.single_word or (token.normalized and normalizes) for token in control.values()
        )

    def mark(self, text: str) -> str:
        """Marks every control token. Use it only on text that the server wrote, never on a request's."""
        return with_marks(text, self.spellings)

    def agree_with_marks(self, ids: list[int], text: str) -> bool:
        """Whether `ids`, the encoding of `text` without marks, has just the marked control tokens."""
        if self._depend_on_context:
            return False  # A marked spelling might be missed, and an unmarked one counted in its place.
        found = list(filter(None, map(self._spelling_of.get, ids)))
        after_marks = text.split(MARK)[1:]
        return len(found) == len(after_marks) and all(
            after.startswith(spelling[1:]) for spelling, after in zip(found, after_marks, strict=True)
        )

    def encode(self, text: str) -> list[int]:
        """Encodes marked text. An unmarked control token is split as if it were not an added token."""
        encoder, real_ids = self._encoder
        model = self._backend.model
        while True:
            [encoding] = encoder.encode_batch([text], add_special_tokens=False)
            ids, spans = [], []
            for token_id, token, span in zip(encoding.ids, encoding.tokens, encoding.offsets, strict=True):
                # The id alone is not enough: where a vocabulary has gaps, added tokens reuse its ids.
                if token_id in real_ids and token != model.id_to_token(token_id):
                    ids.append(real_ids[token_id])
                    spans += [span] if MARK in token else []
                elif token_id in self._spelling_of and self._is_spelled_out(token_id, text[slice(*span)]):
                    ids += [piece.id for character in token for piece in model.tokenize(character)]
                else:
                    ids.append(token_id)
            if len(spans) >= text.count(MARK):
                return ids
            # A mark that began no token must not reach the model as digits.
            text = _unmarked_outside(text, spans)

    def _is_spelled_out(self, token_id: int, source: str) -> bool:
        """Whether the source text spells out this control token.

        A Unigram vocabulary may contain a control token as an ordinary piece. The unknown token has the same
        kind of id, but arises from other text.
        """
        spelling = self._spelling_of[token_id]
        normalizer = self._backend.normalizer
        return spelling in (normalizer.normalize_str(source) if normalizer else source)

    @cached_property
    def _encoder(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """A tokenizer that recognises only marked control tokens, and a map from its ids to the real ones."""
        backend = self._backend
        encoder = tokenizers.Tokenizer(backend.model)  # The vocabulary is shared, not copied.
        encoder.normalizer, encoder.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        encoder.encode_special_tokens = backend.encode_special_tokens
        others = {key: token for key, token in self._added.items() if key not in self._spelling_of}
        control = {key: _with_mark(self._added[key]) for key in self._spelling_of}
        encoder.add_tokens(list(others.values()))
        encoder.add_tokens(list(control.values()))
        real_ids = {token.content: key for key, token in (others | control).items()}
        added = encoder.get_added_tokens_decoder()
        return encoder, {key: real_ids[token.content] for key, token in added.items()}

    def begins_one(self, text: str) -> bool:
        """Whether a control token starts with `text`, in any case."""
        spellings, text = self._sorted_in_lower_case, text.lower()
        at = bisect_left(spellings, text)
        return at < len(spellings) and spellings[at].startswith(text)

    @cached_property
    def _sorted_in_lower_case(self) -> list[str]:
        return sorted(map(str.lower, self.spellings))


def _with_mark(token: tokenizers.AddedToken) -> tokenizers.AddedToken:
    flags = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip", "normalized")}
    return tokenizers.AddedToken(marked(token.content), **flags)


def _unmarked_outside(text: str, spans: list[tuple[int, int]]) -> str:
    pieces, done = [], 0
    for start, end in spans:
        pieces += [unmarked(text[done:start]), text[max(start, done) : end]]
        done = end
    return "".join(pieces) + unmarked(text[done:])


def mark_literals(tokens: Sequence[Token], control: ControlTokens) -> Iterator[Token]:
    """Marks the control tokens in the string literals of a lexed Jinja template.

    Some templates build a token from pieces, as in `'<|' + role + '|>'`, so the first piece is marked. Others
    put a request's strings in brackets, as in `'<' + key + '>'`, which must stay text. A lone bracket is
    therefore marked only if it is joined to a role or a constant that continues a control token.
    """
    literals = "\n".join(token.value for token in tokens if token.type in _LITERALS)
    pattern = re.compile(f"{any_of(each for each in control.spellings if each in literals)}|{_UNFINISHED}")
    constants = _constants(tokens)

    def is_token(found: re.Match[str], at: int) -> bool:
        if not (start := found["unfinished"]):
            return True
        if found.end() < len(found.string):
            return start not in _BRACKETS and control.begins_one(start)
        following = tokens[at + 1].type if at + 1 < len(tokens) else None
        if start not in _BRACKETS:
            # As a call's argument or before `in`, the literal is searched for, not written to the prompt.
            return following not in ("rparen", "comma", "name") and control.begins_one(start)
        values = _values_of_operand(tokens, at + 2, constants) if following in _JOINS else []
        return any(value and control.begins_one(start + value.partition(">")[0]) for value in values)

    def with_marks(token: Token, at: int) -> Token:
        text = pattern.sub(lambda found: marked(found[0]) if is_token(found, at) else found[0], token.value)
        return token._replace(value=text)

    return (with_marks(token, at) if token.type in _LITERALS else token for at, token in enumerate(tokens))


def _constants(tokens: Sequence[Token]) -> dict[str, list[str]]:
    """Maps each template variable to the string literals that are assigned to it."""
    constants: dict[str, list[str]] = defaultdict(list)
    for at, token in enumerate(tokens):
        if token.type == "assign":
            value = takewhile(lambda each: each.type not in ("block_end", "variable_end"), _from(tokens, at))
            constants[tokens[at - 1].value] += [each.value for each in value if each.type == "string"]
    return constants


def _values_of_operand(tokens: Sequence[Token], at: int, constants: dict[str, list[str]]) -> list[str]:
    """Returns the values of the operand at `at` that come from the template rather than from a request."""
    values: list[str] = []
    for token in takewhile(lambda each: each.type not in _ENDS_OF_OPERAND, _from(tokens, at)):
        if token.type in ("name", "string") and "role" in token.value:
            values += _ROLES
        elif token.type == "name":
            values += constants.get(token.value, [])
        elif token.type == "string" and not values and tokens[at].type != "name":
            values.append(token.value)
    return values


def _from(tokens: Sequence[Token], start: int) -> Iterator[Token]:
    return (tokens[at] for at in range(start, len(tokens)))
