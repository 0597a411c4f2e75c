"""The tags around a model's reasoning, and whether a prompt leaves them open."""

from typing import Literal

import msgspec

from tailrace.text.cursor import Cursor, Read, Sink
from tailrace.text.tokenizer import Tokenizer


class ReasoningStyle(msgspec.Struct, frozen=True):
    opener: str
    closer: str
    gap: str
    """What the model writes between the closer and its answer."""
    always: bool = False
    """The model reasons first even if nobody writes the opener."""


STYLES = {
    "qwen3": ReasoningStyle("<think>", "</think>", "\n\n"),
    "deepseek-r1": ReasoningStyle("<think>", "</think>", "\n\n", always=True),
    "mistral": ReasoningStyle("[THINK]", "[/THINK]", ""),
}


class Thinking(msgspec.Struct, frozen=True):
    """How one output begins."""

    style: ReasoningStyle
    state: Literal["optional", "open"]

    def read(self, cursor: Cursor, sink: Sink) -> Read[None]:
        """Takes the reasoning, if there is any, and leaves the cursor at the answer."""
        style = self.style
        opened = yield from cursor.literal(style.opener, f"\n{style.opener}")
        if not opened and self.state == "optional":
            return
        yield from cursor.literal("\n")
        yield from cursor.until(after_newlines(style.closer), sink)
        for character in style.gap:
            yield from cursor.literal(character)
        cursor.release()


def after_newlines(marker: str) -> tuple[str, ...]:
    """The line breaks before a tag are layout, which the template puts back."""
    return f"\n\n{marker}", f"\n{marker}", marker


def choose_style(name: str, tokenizer: Tokenizer) -> ReasoningStyle | None:
    if name != "auto":
        return STYLES.get(name)
    for style in STYLES["qwen3"], STYLES["mistral"]:
        if tokenizer.templates.mention(style.opener) or tokenizer.templates.mention(style.closer):
            return style
    return None


def thinking_after(style: ReasoningStyle, prompt: str, continued: str) -> Thinking | None:
    """Only the prompt's end and the message being `continued` count: a user may well quote a tag."""
    end = prompt.rstrip()
    if end.endswith(style.opener) or continued.rfind(style.opener) > continued.rfind(style.closer):
        return Thinking(style, "open")
    if end.endswith(style.closer) or continued:
        return None
    return Thinking(style, "open" if style.always else "optional")
