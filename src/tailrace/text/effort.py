"""The levels of reasoning effort that a chat template really has, and the variables that select them.

A template may refuse a level that it lacks, or silently take its default, which is often its highest.
"""

import re
from collections import Counter
from typing import Any, Literal, NamedTuple, get_args

from tailrace.text.probes import USER, Prober, reasoning_switch
from tailrace.text.reasoning import ReasoningStyle, thinking_after

EffortLevel = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
"""OpenAI's levels, from least to most."""
EFFORTS: tuple[str, ...] = get_args(EffortLevel)

Variables = dict[str, Any]

_ON, _OFF = reasoning_switch(True), reasoning_switch(False)
_NO_LEVEL = "probe_level"
# These are assumed of a template that prints whatever level it is given.
_USUAL = ("low", "medium", "high")
_LEVEL_VARIABLE = re.compile(r"\b(?:reasoning|thinking)_(?:effort|strength|level)\b")
_QUOTED_WORD = re.compile(r"""(?<=['"])\w+(?=['"])""")
_LEVEL_WORD = re.compile(rf"\b(?:{'|'.join(EFFORTS[1:])})\b")
# Other ways in which templates turn reasoning on and off.
_SWITCHES: tuple[tuple[Variables, Variables], ...] = (
    ({"thinking_mode": "enabled"}, {"thinking_mode": "disabled"}),
    ({"disable_reasoning": False}, {"disable_reasoning": True}),
    ({}, {"reasoning_effort": "none"}),
    ({}, {"reasoning_effort": "no_think"}),
    ({}, {"thinking_budget": 0}),
)


class Effort(NamedTuple):
    level: str
    template_variables: Variables


class Efforts(NamedTuple):
    levels: dict[str, Variables]
    """The levels at which the model reasons. A model with only one counts as `medium`."""
    on: Variables
    """Reasoning at the template's own default level."""
    off: Variables | None
    """None if the model's reasoning cannot be turned off."""
    always_opens: bool = False
    """Whether the prompt opens the reasoning even with `off`, so only closing it at once turns it off."""

    def within(self, limit: str) -> Effort | None:
        """Returns the highest level that is not above the limit, or None if the model cannot reason so
        little.
        """
        for level in reversed(EFFORTS[: EFFORTS.index(limit) + 1]):
            if level in self.levels:
                return Effort(level, self.levels[level])
        return None if self.off is None else Effort("none", self.off)


def derive_efforts(
    prober: Prober, style: ReasoningStyle | None, *, is_harmony: bool, can_close: bool
) -> Efforts:
    """`can_close` is whether a thinking budget of 0 can stand in for a switch that the template lacks."""
    levels = _levels(prober)
    on, off = _switch(prober, levels)
    if off is not None:
        closed = prober.render([USER], **off)
        levels = {name: each for name, each in levels.items() if prober.render([USER], **each) != closed}
    elif not is_harmony:
        thinking = thinking_after(style, prober.render([USER], **_OFF)) if style else None
        is_open = thinking is not None and thinking.state == "open"
        levels = levels or ({"medium": on} if style else {})
        return Efforts(levels, on, None if is_open and not can_close else _OFF, is_open)
    return Efforts(levels or {"medium": on}, on, off)


def _switch(prober: Prober, levels: dict[str, Variables]) -> tuple[Variables, Variables | None]:
    usual = prober.render([USER], **_ON)
    for on, off in ((_ON, _OFF), *_SWITCHES):
        nonsense: Variables = _OFF | dict.fromkeys(off, _NO_LEVEL)
        closed = prober.render([USER], **_OFF | off)
        unknown = prober.render([USER], **nonsense)
        if not closed or (off is not _OFF and (closed == unknown or _NO_LEVEL in unknown)):
            continue
        # Where reasoning is off by default, only a level turns it on.
        for candidate in _ON | on, *(levels.values() if closed == usual and off is not _OFF else ()):
            if prober.render([USER], **candidate) not in ("", closed):
                return candidate, _OFF | off
    return _ON, None


def _levels(prober: Prober) -> dict[str, Variables]:
    names = sorted(set(prober.tokenizer.templates.find_all(_LEVEL_VARIABLE)))
    if not names:
        return {}
    variables: dict[str, Variables] = {
        level: _ON | dict.fromkeys(names, level) for level in (*EFFORTS[1:], _NO_LEVEL)
    }
    texts = {level: prober.render([USER], **each) for level, each in variables.items()}
    fallback = texts.pop(_NO_LEVEL)
    quoted = {each.lower() for each in prober.tokenizer.templates.find_all(_QUOTED_WORD)}
    if _NO_LEVEL in fallback.lower():
        return {level: variables[level] for level in EFFORTS[1:] if level in (*_USUAL, *quoted)}

    groups: dict[str, list[str]] = {}
    for level, text in texts.items():
        if text:
            groups.setdefault(text, []).append(level)
    if len(groups) < 2:
        return {}
    words = {text: Counter(_LEVEL_WORD.findall(text.lower())) for text in groups}
    levels: dict[str, Variables] = {}
    # The fallback comes first, so that a level of the template's own takes its place.
    for text in sorted(groups, key=lambda each: each != fallback):
        # The prompt itself may say which level it is, whatever was asked for.
        said = [
            word for word, count in words[text].items() if count > min(each[word] for each in words.values())
        ]
        # A level that the template names, and that gives the same as an unknown one, is its default.
        said += quoted.intersection(groups[text]) if text == fallback and not said else ()
        level = max(said, key=EFFORTS.index, default="medium" if text == fallback else groups[text][-1])
        levels[level] = variables[level if level in groups[text] else groups[text][-1]]
    return dict(sorted(levels.items(), key=lambda each: EFFORTS.index(each[0])))
