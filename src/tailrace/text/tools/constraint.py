"""One Lark grammar for a whole output: free reasoning, then calls or an answer."""

from collections.abc import Mapping, Sequence

import msgspec

from tailrace.text.grammar import lark_of, quoted
from tailrace.text.reasoning import AnswerFrame, Thinking
from tailrace.text.syntax import NAME, TAG
from tailrace.text.tools.argument_grammar import arguments_rule
from tailrace.text.tools.definitions import Tool
from tailrace.text.tools.formats import CallFormat
from tailrace.text.tools.rules import ANYTHING, Rules, without
from tailrace.types import GuidedDecodingParams


class AllowedCalls(msgspec.Struct, frozen=True, kw_only=True):
    tools: Sequence[Tool]
    required: bool
    parallel: bool


def output_grammar(
    thinking: Thinking | None,
    frame: AnswerFrame,
    form: CallFormat | None,
    calls: AllowedCalls | None,
    answer: GuidedDecodingParams | None,
    special_ids: Mapping[str, int],
) -> str:
    """Returns the Lark grammar. `special_ids` has the ids of the tags that are special tokens."""
    rules, options = Rules(special_ids), []
    if form and calls:
        section = _section(rules, form, calls)
        if not (form.tail + form.end).endswith(frame.closing):
            section = rules.rule(f"{section} {rules.optional(frame.closing)}")
        if form.trigger:
            spaces = {" ", "\n", *[form.bridge] * form.bridge.isspace()}
            space = f"({' | '.join(map(quoted, sorted(spaces)))})?"
            options.append(f"{space} {rules.fixed(form.trigger)} {section}")
        if form.starts_bare(beside_answer=answer is not None and not calls.required):
            options.append(section)
        if answer is None and not calls.required:
            options = [*options[bool(form.trigger) :], _amid_text(rules, frame, form, section)]
    if answer is not None and not (calls and calls.required):
        rules.lines.append(f"answer: %lark {{\n{lark_of(answer)}\n}}")
        options.append(f"{rules.optional(frame.opening)} answer {rules.optional(frame.closing)}")
    start = f"start: {_reasoning(rules, thinking) if thinking else ''} ({' | '.join(options)})"
    return "\n".join(["%llguidance {}", start, *rules.lines, ""])


def _reasoning(rules: Rules, thinking: Thinking) -> str:
    style = thinking.style
    gap = " ".join(map(rules.optional, style.gap))
    rest = f"{rules.through(style.closer)} {gap}"
    if thinking.state == "open":
        return f"{rules.optional(style.opener) if rules.has_special(style.opener) else ''} {rest}"

    def tag(text: str) -> str:
        spelled = rules.rule(quoted(text), "[lazy]")  # Lazy, or the answer's free text would match it too.
        return f"({spelled} | {rules.fixed(text)})" if rules.has_special(text) else spelled

    # Some prompts end before the whitespace ahead of the opener. It is a lexeme of its own, as ahead of a
    # trigger, since llguidance's lexer never goes back to a shorter match.
    opener = style.opener.lstrip()
    opener = f'(" " | "\\n")? {tag(opener)}' if TAG.match(opener) else tag(style.opener)
    return f"({opener} {rest} | {tag(style.closer)} {gap})?"


def _section(rules: Rules, form: CallFormat, allowed: AllowedCalls) -> str:
    """The calls that follow the trigger."""

    def call(tool: Tool) -> str:
        head, tail = (rules.fixed(each.replace(NAME, tool.name)) for each in (form.head, form.tail))
        arguments = arguments_rule(rules, form.keyed, tool, allowed.required)
        # DeepSeek's template writes a blank line where a call has no arguments.
        blank = rules.optional("\n" if form.keyed and form.tail.startswith("\n") else "")
        return f"{head} {arguments} {blank} {tail}"

    one = rules.rule(" | ".join(map(call, allowed.tools)))
    # Mistral's older tokenizers put a space before the list.
    lead = (
        f"({rules.fixed(form.lead)} | {rules.fixed(' ' + form.lead)})"
        if form.lead == "["
        else rules.fixed(form.lead)
    )
    more = f"({rules.fixed(form.separator)} {one})*" if allowed.parallel else ""
    return rules.rule(f"{lead} {one} {more} {rules.fixed(form.end)}")


def _amid_text(rules: Rules, frame: AnswerFrame, form: CallFormat, section: str) -> str:
    """Free text, which calls may follow. Wherever the parser would find a call, only a valid one can be."""
    closing = rules.optional(
        frame.closing[frame.closing.find("<") :] if rules.has_special(frame.closing) else ""
    )
    if form.unmarked and not frame.opening:
        start = rf"/\s*[^\s\x{{{ord(form.first_character):x}}}](?s:.*)/"
        prose = rules.terminal(f"{start} & {without(form.trigger)}" if form.trigger else start)
        marked = f" | {rules.fixed(form.trigger)} {section}" if form.trigger else ""
        return f"{prose} {closing}{marked}"
    triggers = [form.trigger, *[form.bridge + form.trigger] * rules.has_special(form.bridge)]
    calls = [f"{rules.through(each, ANYTHING)} {section}" for each in triggers if each]
    opening = rules.fixed(frame.opening) if form.unmarked else rules.optional(frame.opening)
    return f"{opening} ({' | '.join([f'TEXT {closing}', *calls])})"
