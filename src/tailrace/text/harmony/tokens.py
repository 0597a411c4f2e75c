"""Whether a model speaks Harmony, its control tokens, and where a prompt leaves off."""

from collections.abc import Iterable, Sequence
from typing import Literal

import msgspec

from tailrace.errors import ConfigError
from tailrace.text.tokenizer import Tokenizer

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"
MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN)
NAMESPACE = "functions."
EFFORTS = ("low", "medium", "high")

TOOL_PARSERS = ("harmony", "gpt_oss", "openai")
REASONING_PARSERS = ("harmony", "gpt_oss", "openai_gptoss")

Opening = Literal["message", "header", "analysis", "final"]
"""An output begins a message, or goes on with the assistant's header or with the text of a channel."""


class Harmony(msgspec.Struct, frozen=True):
    ids: dict[str, int]
    """Of each marker."""

    def end_ids(self, given: Iterable[int]) -> tuple[int, ...]:
        """Early checkpoints leave out `<|call|>`. GGUF's rules take `<|end|>`, which ends only a message."""
        ids = dict.fromkeys([*given, self.ids[RETURN], self.ids[CALL]])
        return tuple(token for token in ids if token != self.ids[END])

    def opening_after(self, prompt: Sequence[int], tokenizer: Tokenizer) -> Opening:
        markers = {token: marker for marker, token in self.ids.items()}
        places = (at for at in reversed(range(len(prompt))) if prompt[at] in markers)
        last = next(places, None)
        if last is None or markers[prompt[last]] == START:
            return "header"
        if markers[prompt[last]] != MESSAGE:
            return "message"
        header = tokenizer.decode(prompt[next(places, 0) : last])
        return "analysis" if "analysis" in header else "final"


def choose_harmony(tokenizer: Tokenizer, tool_parser: str, reasoning_parser: str) -> Harmony | None:
    """One format holds both calls and reasoning, so either option decides for both."""
    is_named = tool_parser in TOOL_PARSERS or reasoning_parser in REASONING_PARSERS
    if tool_parser not in ("auto", *TOOL_PARSERS) or reasoning_parser not in (
        "auto",
        "none",
        *REASONING_PARSERS,
    ):
        if is_named:
            raise ConfigError(
                f"tool_parser {tool_parser!r} cannot be used with reasoning_parser {reasoning_parser!r}: "
                "Harmony is a format of both calls and reasoning."
            )
        return None
    if not (is_named or (tokenizer.templates.mention(CHANNEL) and tokenizer.templates.mention(MESSAGE))):
        return None
    ids = {}
    for marker, encoded in zip(MARKERS, tokenizer.encode_many(MARKERS), strict=True):
        if len(encoded) == 1 and tokenizer.token_bytes(encoded[0]) == marker.encode():
            ids[marker] = encoded[0]
        elif is_named:
            raise ConfigError(f"The Harmony parser needs the token {marker}, which this tokenizer lacks.")
        else:
            return None
    return Harmony(ids)
