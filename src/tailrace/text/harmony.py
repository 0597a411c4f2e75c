"""Harmony, the chat format of gpt-oss: its control tokens, prompts, output grammar and output parser.

The grammar stops before `<|call|>` and `<|return|>`. They end the sequence, so a turn has at most one tool
call.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Self

import msgspec

from tailrace.errors import ConfigError
from tailrace.text.control_tokens import Verbatim
from tailrace.text.grammar import lark_of, quoted
from tailrace.text.output_parser import OutputParser, joined
from tailrace.text.parts import CallArguments, CallStart, Part, Reasoning, Text, new_call_id
from tailrace.text.probes import Message
from tailrace.text.roles import INSTRUCTIONS
from tailrace.text.stream import Marker
from tailrace.text.syntax import NAME_CHARACTER
from tailrace.text.tokenizer import Tokenizer
from tailrace.text.tools.argument_grammar import arguments_schema
from tailrace.text.tools.constraint import AllowedCalls
from tailrace.text.tools.definitions import Tool, to_json
from tailrace.text.tools.dialect import Dialect
from tailrace.text.tools.history import list_tools, replay
from tailrace.types import GuidedDecodingParams

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"
MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN)
NAMESPACE = "functions."


Opening = Literal["message", "header", "analysis", "final"]
"""Where the prompt ends: before a new message, in the assistant's header, or in a channel's text."""

# The template shows only a message's first call, and names each result after the call before it.
_DIALECT = Dialect(format=None, arguments="string", shows_parallel_calls=False, shows_results=True)


class Harmony(msgspec.Struct, frozen=True):
    ids: dict[str, int]
    """The token id of each marker."""

    def end_ids(self, given: Iterable[int]) -> tuple[int, ...]:
        """Returns the EOS ids, corrected for Harmony.

        Early checkpoints omit `<|call|>`, and GGUF's rules include `<|end|>`, which ends only a message.
        """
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
    """Returns the model's Harmony tokens, or None if it does not use Harmony.

    Harmony covers both tool calls and reasoning, so either parser option selects it for both.
    """
    is_named = "harmony" in (tool_parser, reasoning_parser)
    if tool_parser not in ("auto", "harmony") or reasoning_parser not in ("auto", "none", "harmony"):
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


def harmony_messages(messages: Sequence[Mapping[str, Any]]) -> list[Message]:
    shown: list[Message] = []
    for message in replay(messages, _DIALECT):
        if message["role"] in INSTRUCTIONS:
            # The template drops every system message but the first.
            if len(shown) == 1 and shown[0]["role"] == "system":
                shown[0]["content"] += f"\n\n{message['content']}"
                continue
            message["role"] = "user" if shown else "system"
        elif message["role"] == "tool":
            message["content"] = Verbatim(message["content"])
        elif "tool_calls" in message:
            function = message["tool_calls"][0]["function"]
            function["arguments"] = Verbatim(function["arguments"])
            # The template renders both reasoning and content as analysis, and raises if it gets both.
            texts = (str(message.get(key, "")) for key in ("reasoning_content", "content"))
            thought = "\n\n".join(filter(None, texts))
            message |= {"content": "", "thinking": thought, "reasoning_content": thought}
        shown.append(message)
    return shown


def harmony_tool(tool: Tool) -> dict[str, Any]:
    """Returns the tool for the template, which fails on a non-string default of an `enum` or `oneOf`."""
    shown = tool.for_template()
    parameters = shown["function"]["parameters"]
    if isinstance(properties := parameters.get("properties"), Mapping):
        parameters["properties"] = {name: _with_text_default(each) for name, each in properties.items()}
    return shown


def describe_functions(tools: Sequence[Tool]) -> str:
    return (
        f"You can call these functions. Each has a JSON schema of its arguments.\n{list_tools(tools)}\n\n"
        f"To call one, send its arguments to {NAMESPACE}NAME on the commentary channel."
    )


def _with_text_default(schema: Any) -> Any:
    is_choice = isinstance(schema, Mapping) and (schema.get("enum") or schema.get("oneOf"))
    if not is_choice or isinstance(schema.get("default", ""), str):
        return schema
    return {**schema, "default": to_json(schema["default"], "tools")}


def harmony_grammar(
    harmony: Harmony,
    opening: Opening,
    calls: AllowedCalls | None,
    answer: GuidedDecodingParams | None,
    splits_reasoning: bool,
) -> str:
    start, channel, constrain, message, end = (
        f"<[{harmony.ids[marker]}]>" for marker in (START, CHANNEL, CONSTRAIN, MESSAGE, END)
    )
    must_call = calls is not None and calls.required
    rules = [
        f'next: {end} {start} "assistant"',
        f'body: (" json" | " "? {constrain} ("json" | "JSON"))? {message}',
        "answer: TEXT?" if answer is None else f"answer: %lark {{\n{lark_of(answer)}\n}}",
    ]
    # All content must satisfy the constraint, and a required tool call allows no content.
    is_content_free = answer is None and not must_call
    asides = ['"analysis"'] if splits_reasoning or is_content_free else []
    asides += ['"commentary"'] if is_content_free and calls else []
    endings = [] if must_call else [f'{channel} "final" body answer']
    if calls:
        rules.append(f'call_channel: {channel} ("commentary" | "analysis")')
        for number, tool in enumerate(calls.tools):
            recipient = quoted(f" to={NAMESPACE}{tool.name}")
            rules.append(f"arguments_{number}: %json {json.dumps(arguments_schema(tool, must_call))}")
            endings.append(f"({recipient} call_channel | call_channel {recipient}) body arguments_{number}")
    lead = f"({channel} ({' | '.join(asides)}) {message} TEXT? next)*" if asides else ""
    rules.append(f"turn: {lead} ({' | '.join(endings)})")
    first = {
        "message": f'{start} "assistant" turn',
        "header": "turn",
        "analysis": "TEXT? next turn" if asides else "next turn",
        "final": "next turn" if must_call else "answer",
    }[opening]
    return "\n".join(["%llguidance {}", f"start: {first}", *rules, "TEXT: /(?s:.+)/\n"])


_RECIPIENT = re.compile(rf"\bto=({NAME_CHARACTER}+)")
_ROLE = re.compile(rf"{re.escape(START)}\s*(?!to=)({NAME_CHARACTER}+)")
_ANALYSIS = re.compile(rf"{re.escape(CHANNEL)}\s*analysis")
_NOT_TOOLS = ("assistant", "user", "all")
_BETWEEN_MESSAGES = "\n\n"

_Kind = type[Text] | type[Reasoning] | type[CallArguments]


class HarmonyParser(OutputParser):
    def __init__(self, opening: Opening, *, has_tools: bool, splits_reasoning: bool) -> None:
        self._has_tools = has_tools
        self._reasoning_kind: _Kind = Reasoning if splits_reasoning else Text
        self._markers: Sequence[Marker] = ()
        self._markers_read = 0
        self._fed = 0
        self._read = 0
        """Characters consumed. This is ahead of `_fed` while a stop string holds back part of a marker."""
        self._header: list[str] = []
        self._header_has_markers = False
        self._kind: _Kind | None = {"analysis": self._reasoning_kind, "final": Text}.get(opening)
        """The kind of the current message, or None while its header is being read."""
        self._is_empty = True
        self._kinds_emitted: set[_Kind] = set()
        self._calls = 0
        self._parts: list[Part] = []

    @property
    def call_count(self) -> int:
        return self._calls

    def watching(self, markers: Sequence[Marker]) -> Self:
        self._markers = markers
        return self

    def feed(self, text: str) -> list[Part]:
        offset, self._fed = self._fed, self._fed + len(text)
        while self._markers_read < len(self._markers):
            start, marker = self._markers[self._markers_read]
            if start >= self._fed:
                break
            self._add(text[self._read - offset : start - offset])
            self._mark(marker)
            self._markers_read += 1
            self._read = start + len(marker)
        self._add(text[self._read - offset :])
        self._read = max(self._read, self._fed)
        return self._take_parts()

    def finish(self) -> list[Part]:
        self._close()
        return self._take_parts()

    def _take_parts(self) -> list[Part]:
        parts, self._parts = self._parts, []
        return joined(parts)

    def _add(self, text: str) -> None:
        if not text:
            return
        if self._kind is None:
            self._header.append(text)
        elif self._kind is CallArguments:
            self._parts.append(CallArguments(self._calls - 1, text))
        else:
            text = _BETWEEN_MESSAGES + text if self._is_empty and self._kind in self._kinds_emitted else text
            self._parts.append(Text(text) if self._kind is Text else Reasoning(text))
            self._kinds_emitted.add(self._kind)
        self._is_empty = False

    def _mark(self, marker: str) -> None:
        in_header = self._kind is None
        if marker == MESSAGE:
            if in_header:
                self._open()
        elif marker == CONSTRAIN and not in_header:
            pass
        elif marker in (START, CHANNEL, CONSTRAIN):
            # A model may go on to its next header without ending the message.
            if marker == START or not in_header:
                self._close()
            self._header.append(marker)
            self._header_has_markers = True
        else:
            self._close()

    def _open(self) -> None:
        header = "".join(self._header)
        role, recipient = _ROLE.match(header), _RECIPIENT.search(header)
        name = recipient[1].removeprefix(NAMESPACE) if recipient and recipient[1] not in _NOT_TOOLS else ""
        if (role and role[1] != "assistant") or (name and not self._has_tools):
            # A message in another role, or a call when the request has no tools, counts as reasoning.
            self._kind = self._reasoning_kind
        elif name:
            self._parts.append(CallStart(self._calls, new_call_id(), name))
            self._calls += 1
            self._kind = CallArguments
        else:
            self._kind = self._reasoning_kind if _ANALYSIS.search(header) else Text
        self._is_empty = True

    def _close(self) -> None:
        if self._kind is CallArguments and self._is_empty:
            self._add("{}")
        elif self._kind is None and not self._header_has_markers:
            # If the model wrote no header at all, its text is the answer.
            text = "".join(self._header)
            if not "to=".startswith(text.lstrip()[:3]):
                self._kind, self._is_empty = Text, True
                self._add(text)
        self._kind, self._header, self._header_has_markers = None, [], False
