"""How a model marks its reasoning and frames its answer, as its chat template shows or an option says."""

import re
from typing import Literal

import msgspec

from tailrace.text.parts import Cursor, Read, Sink
from tailrace.text.probes import ANSWER, Prober, calling, reasoning_switch, shared_prefix
from tailrace.text.syntax import TAG, match, readable

_THOUGHT = "probe_thought"
_OF_REASONING = re.compile("think|thought|reason|analysis|inner", re.IGNORECASE)
_OPPOSITES = {"START": "END", "BEGIN": "END", "start": "end", "begin": "end", "prefix": "suffix"}
_LAST_TAG = re.compile(rf"(?:{TAG.pattern})\s*\Z")


class ReasoningStyle(msgspec.Struct, frozen=True):
    opener: str
    """Empty if the reasoning simply begins the output."""
    closer: str
    gap: str = "\n\n"
    """The most whitespace that the model writes between the closer and its answer."""
    always: bool = False
    """Whether the output starts with reasoning even without an opener."""

    @property
    def summary(self) -> str:
        return readable(f"{self.opener}...{self.closer}")


STYLES = {
    "qwen3": ReasoningStyle("<think>", "</think>"),
    "deepseek-r1": ReasoningStyle("<think>", "</think>", always=True),
    "mistral": ReasoningStyle("[THINK]", "[/THINK]", gap=""),
}


class AnswerFrame(msgspec.Struct, frozen=True):
    """What the model writes around its answer, such as Cohere's `<|START_RESPONSE|>`. Most write nothing."""

    opening: str = ""
    closing: str = ""


class Thinking(msgspec.Struct, frozen=True):
    """Whether an output starts inside a reasoning block ("open"), or may start one ("optional")."""

    style: ReasoningStyle
    state: Literal["optional", "open"]

    def read(self, cursor: Cursor, sink: Sink) -> Read[None]:
        """Consumes the reasoning, if there is any, and leaves the cursor at the answer."""
        style = self.style
        opened = bool(style.opener) and (yield from cursor.attempt(match(cursor, style.opener)))
        if opened or self.state == "open":
            yield from cursor.literal("\n")
            yield from cursor.until(after_newlines(style.closer), sink)
        # A model that decides not to reason may say so with the closer alone.
        elif not (yield from cursor.literal(style.closer)):
            return
        for character in style.gap:
            yield from cursor.literal(character)
        cursor.release()


def after_newlines(marker: str) -> tuple[str, ...]:
    """Returns the marker with and without leading newlines, which are formatting and not content."""
    return f"\n\n{marker}", f"\n{marker}", marker


def thinking_after(style: ReasoningStyle, prompt: str, continued: str = "") -> Thinking | None:
    """Decides from the prompt whether the output starts in a reasoning block.

    Only the end of the prompt and the `continued` message count, since a user may quote a tag.
    """
    end, opener = prompt[-256:].rstrip(), style.opener.strip()
    if opener and (end.endswith(opener) or continued.rfind(opener) > continued.rfind(style.closer)):
        return Thinking(style, "open")
    if continued or _has_closed(style, end):
        return None
    # Some templates have a tag for each level of effort, such as `<think_fast>`.
    last = found[0].strip() if (found := _LAST_TAG.search(end)) else ""
    if style.closer == f"</{opener[1:]}" and last.startswith(opener[:-1]):
        return Thinking(ReasoningStyle(last, f"</{last[1:]}"), "open")
    return Thinking(style, "open" if style.always else "optional")


def _has_closed(style: ReasoningStyle, prompt: str) -> bool:
    """In some formats the closer ends any message, so alone it does not show that reasoning is over."""
    before = prompt.removesuffix(style.closer)
    is_own = _OF_REASONING.search(style.closer) is not None
    return before != prompt and (is_own or before.rstrip().endswith(style.opener.strip()))


def derive_frame(prober: Prober, style: ReasoningStyle | None) -> AnswerFrame:
    reply = prober.reply({"role": "assistant", "content": ANSWER}, **reasoning_switch(False))
    opening, answer, closing = reply.partition(ANSWER)
    if not answer:
        return AnswerFrame()
    if style:
        opening = opening.rpartition(style.closer)[2].removeprefix(style.opener)
    # A template may go on to the next turn's header, even when it is not asked to.
    closing = prober.before_end(closing)
    closing = closing if TAG.match(closing.lstrip()) else ""
    return AnswerFrame(opening.lstrip("\n") if opening.strip() else "", closing)


def derive_style(prober: Prober) -> ReasoningStyle | None:
    """Goes by how the template renders past reasoning, or else by the tags that it mentions."""
    return _rendered_style(prober) or _mentioned_style(prober)


def _rendered_style(prober: Prober) -> ReasoningStyle | None:
    # Gemma 4's template shows reasoning only beside a call.
    for message in {"role": "assistant", "content": ANSWER}, calling({"probe_key": "probe_value"}):
        text = prober.after_user(message | {"reasoning_content": _THOUGHT}, **reasoning_switch(True))
        before, thought, after = text.partition(_THOUGHT)
        if thought and ANSWER not in before and (closer := _closer(prober, after)):
            opener = _opener(prober, before)
            return ReasoningStyle(opener, closer, always=not opener)
    return None


def _opener(prober: Prober, before: str) -> str:
    units = prober.units(before)
    # A prompt that parts from the rest at once, as with GLM's `/nothink`, says nothing of the header.
    shared = (shared_prefix(units, each) for each in prober.generation_prompts)
    own = "".join(units[min((at for at in shared if "".join(units[:at]).strip()), default=0) :])
    if TAG.search(own):
        return own.strip("\n")
    # Otherwise every generation prompt contains the opener, if there is one.
    last = _LAST_TAG.search(before)
    return last[0].strip() if last and _OF_REASONING.search(last[0]) else ""


def _closer(prober: Prober, after: str) -> str:
    between, answer, _ = after.partition(ANSWER)
    if not answer:
        return tag[0] if (tag := TAG.match(after.lstrip())) else ""
    between = between.strip()
    without_frame = between.removesuffix(derive_frame(prober, None).opening.strip()).strip()
    return next((each for each in (without_frame, between) if TAG.search(each)), "")


def _mentioned_style(prober: Prober) -> ReasoningStyle | None:
    templates = prober.tokenizer.templates
    for style in STYLES["qwen3"], STYLES["mistral"]:
        if templates.mention(style.opener) or templates.mention(style.closer):
            return style
    tags = dict.fromkeys(templates.find_all(TAG))
    for opener in filter(_OF_REASONING.search, tags):
        closers = [f"{opener[0]}/{opener[1:]}", *(opener.replace(*each) for each in _OPPOSITES.items())]
        if closer := next((each for each in closers if each != opener and each in tags), None):
            return ReasoningStyle(opener, closer)
    return None
