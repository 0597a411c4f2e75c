"""Harmony's control tokens, the conversion of messages to it, and the grammar of its output.

The grammar stops before `<|call|>` and `<|return|>`. They end the sequence, so a turn has at most one tool
call.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import msgspec

from tailrace.errors import ConfigError
from tailrace.text.chat_template import Verbatim
from tailrace.text.grammar import lark_of, quoted
from tailrace.text.tokenizer import Tokenizer
from tailrace.text.tools.constraint import AllowedCalls, arguments_schema
from tailrace.text.tools.definitions import Tool, to_json
from tailrace.text.tools.formats import HERMES, Dialect
from tailrace.text.tools.history import Message, list_tools, replay
from tailrace.types import GuidedDecodingParams

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"
MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN)
NAMESPACE = "functions."
EFFORTS = ("low", "medium", "high")


Opening = Literal["message", "header", "analysis", "final"]
"""Where the prompt ends: before a new message, in the assistant's header, or in a channel's text."""

# The template shows only a message's first call, and names each result after the call before it.
# It writes the calls itself, so the format is never used.
_DIALECT = Dialect(
    format=HERMES, arguments="string", shows_parallel_calls=False, shows_results=True, shows_system=True
)
_INSTRUCTIONS = ("system", "developer")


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
        if message["role"] in _INSTRUCTIONS:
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
