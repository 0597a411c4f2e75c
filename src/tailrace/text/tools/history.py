"""Rewrites a conversation so that its chat template shows tools, calls, results and reasoning tags."""

import hashlib
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from tailrace.errors import InvalidRequestError
from tailrace.text.chat_template import prepare_messages
from tailrace.text.control_tokens import unmarked, with_marks
from tailrace.text.probes import Message
from tailrace.text.roles import INSTRUCTIONS
from tailrace.text.tokenizer import Tokenizer
from tailrace.text.tools.definitions import Tool, to_json
from tailrace.text.tools.dialect import Dialect
from tailrace.text.tools.formats import FORMATS, HERMES, CallFormat, Mark, decoded_arguments

# Decoding arguments takes far more memory than their text.
MAX_ARGUMENT_BRACKETS = 2**18

_ROLES = ("assistant", *INSTRUCTIONS)
_CALL_MARKERS = frozenset(marker for each in FORMATS.values() for marker in each.markers)
_REASONING = re.compile("think|thought", re.IGNORECASE)
_PROBES = (("system", "user"), ("user", "assistant", "user"), ("user", "assistant", "tool"))


def has_tool_use(messages: Sequence[Any]) -> bool:
    return any(
        isinstance(message, Mapping)
        and (message.get("role") == "tool" or message.get("tool_calls") is not None)
        for message in messages
    )


def replay(messages: Sequence[Mapping[str, Any]], dialect: Dialect, mark: Mark = str) -> list[Message]:
    turns: list[tuple[Message | None, list[Message]]] = []
    """Each message, with the tool results that follow it."""
    prepared = prepare_messages(messages)
    _check_calls(prepared)
    for message in prepared:
        message.setdefault("content", "")
        if message["role"] != "tool":
            turns.append((message, []))
        elif turns:
            turns[-1][1].append(message)
        else:
            turns.append((None, [message]))
    indexes = itertools.count()
    replayed = [
        each for message, results in turns for each in _turn(message, results, dialect, mark, indexes)
    ]
    if not dialect.takes_user_after_result:
        replayed = list(_answer_results(replayed))
    if not dialect.keeps_system_after_result:
        replayed = _fold_system(replayed)
    is_rewritten = not dialect.shows_results and any(results for _, results in turns)
    return _merge_user_turns(replayed) if is_rewritten else replayed


def list_tools(tools: Sequence[Tool]) -> str:
    return "\n".join(to_json(tool.for_template()["function"], "tools") for tool in tools)


def describe_tools(tools: Sequence[Tool], call_format: CallFormat, mark: Mark) -> str:
    example = call_format.write([("tool_name", '{"parameter": "value"}')], mark)
    return (
        f"You can call these tools. Each has a JSON schema of its arguments.\n{list_tools(tools)}\n\n"
        f"To call a tool, write this with its name and arguments, and wait for the result:\n{example}\n"
        "If you need no tool, just answer."
    )


def with_preface(messages: list[Message], text: str) -> list[Message]:
    """Adds `text` to the opening system message, or as one."""
    if messages[0]["role"] not in INSTRUCTIONS:
        return [{"role": "system", "content": text}, *messages]
    return [messages[0] | {"content": f"{messages[0].get('content', '')}\n\n{text}"}, *messages[1:]]


def _answer_results(messages: list[Message]) -> Iterator[Message]:
    """Inserts an assistant turn between a tool result and a user message, as Mistral's templates require."""
    role = None
    for message in messages:
        if role == "tool" and message["role"] == "user":
            yield {"role": "assistant", "content": "OK."}
        role = message["role"]
        yield message


def _fold_system(messages: list[Message]) -> list[Message]:
    """Moves the system prompt into the last user message.

    Mistral Nemo's template does this itself only if that message ends the conversation, and otherwise drops
    it.
    """
    system, *rest = messages
    users = [at for at, message in enumerate(rest) if message["role"] == "user"]
    if system["role"] != "system" or not users or users[-1] == len(rest) - 1:
        return messages
    user = rest[users[-1]]
    rest[users[-1]] = user | {"content": f"{system['content']}\n\n{user['content']}"}
    return rest


def _merge_user_turns(messages: list[Message]) -> list[Message]:
    """Joins consecutive user messages, as rewritten tool results make. Some templates reject them."""
    merged: list[Message] = []
    for is_user, group in itertools.groupby(messages, lambda message: message["role"] == "user"):
        run = list(group)
        merged += [run[0] | {"content": "\n\n".join(each["content"] for each in run)}] if is_user else run
    return merged


def _check_calls(messages: list[Message]) -> None:
    brackets = 0
    for message in messages:
        if not isinstance(calls := message.get("tool_calls", []), list | tuple):
            raise InvalidRequestError("A message's 'tool_calls' must be a list.", "messages")
        for call in calls:
            match call:
                case {"function": {"arguments": str(text)}}:
                    brackets += text.count("[") + text.count("{")
    if brackets > MAX_ARGUMENT_BRACKETS:
        problem = f"The arguments of past calls have over {MAX_ARGUMENT_BRACKETS} opening brackets."
        raise InvalidRequestError(problem, "messages")


def _turn(
    message: Message | None, results: list[Message], dialect: Dialect, mark: Mark, indexes: Iterator[int]
) -> Iterator[Message]:
    given = message.pop("tool_calls", []) if message else []
    calls = [_call(call, dialect) for call in given]
    places = {call["id"]: place for place, call in enumerate(calls)}
    for call in calls:
        call["id"] = _id(call["id"], dialect, call["function"]["name"], next(indexes))
    answers: list[list[Message]] = [[] for _ in range(len(calls) + 1)]
    """Results grouped by call, then unmatched ones. Most templates omit ids, so the order must match."""
    for result in results:
        if (call_id := str(result.get("tool_call_id", ""))) in places:
            call = calls[places[call_id]]
            result["tool_call_id"] = call["id"]
            result.setdefault("name", call["function"]["name"])
        else:
            result["tool_call_id"] = _id(call_id, dialect, "", 0) if dialect.ids == "short" else call_id
        answers[places.get(call_id, -1)].append(result)

    if message and calls and dialect.arguments is None:
        written = (dialect.format or HERMES).write(
            [(call["function"]["name"], call["function"]["arguments"]) for call in calls], mark
        )
        yield message | {"content": f"{message['content']}\n{written}" if message["content"] else written}
    elif message and calls and not dialect.shows_parallel_calls:
        for call, answer in zip(calls, answers, strict=False):
            yield _with_calls(message, [call], dialect)
            yield from _results(answer, dialect, mark)
            message = {key: "" for key in ("content", "reasoning_content") if key in message} | {
                "role": "assistant"
            }
        answers = answers[-1:]
    elif message:
        yield _with_calls(message, calls, dialect) if calls else message
    yield from _results([result for answer in answers for result in answer], dialect, mark)


def _with_calls(message: Message, calls: list[dict[str, Any]], dialect: Dialect) -> Message:
    is_omitted = dialect.omits_empty_content and not message["content"]
    return message | {"tool_calls": calls} | ({"content": None} if is_omitted else {})


def _call(call: object, dialect: Dialect) -> dict[str, Any]:
    match call:
        case {"function": {"name": str(name), "arguments": dict() | str() as arguments}, **rest}:
            arguments = decoded_arguments(arguments) if isinstance(arguments, str) else arguments
            if (
                isinstance(arguments, str)
                and dialect.arguments == "object"
                and dialect.format
                and dialect.format.keyed
            ):
                arguments = {"arguments": arguments}  # These templates go through the keys of an object.
            elif dialect.arguments != "object" and not isinstance(arguments, str):
                arguments = to_json(arguments, "messages")
            function = {"name": name, "arguments": arguments}
            return {"id": str(rest.get("id") or ""), "type": "function", "function": function}
    form = '{"id": ..., "function": {"name": ..., "arguments": {...}}}'
    raise InvalidRequestError(f"Each of a message's 'tool_calls' must have the form {form}.", "messages")


def _id(text: str, dialect: Dialect, name: str, index: int) -> str:
    if dialect.ids == "named":
        return f"functions.{name}:{index}"
    if dialect.ids == "any" or (len(text) == 9 and text.isascii() and text.isalnum()):
        return text
    # A hash keeps the prompt the same on the next turn, which the prefix cache needs.
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:9]


def _results(results: list[Message], dialect: Dialect, mark: Mark) -> list[Message]:
    if dialect.shows_results or not results:
        return results
    opening, closing = mark("<tool_response>\n"), mark("\n</tool_response>")
    content = "\n".join(opening + result["content"] + closing for result in results)
    return [{"role": "user", "content": content}]


def find_assistant_tags(tokenizer: Tokenizer) -> list[str]:
    """Returns the control tokens that a message may contain: the tags of reasoning and tool calls.

    Clients send past reasoning and calls back as content, which templates split at these tags, and system
    prompts show the model how to write them. Tokens that open or end a turn or a tool result are left out.
    """
    control, mention = tokenizer.control_tokens, tokenizer.templates.mention
    splits = tokenizer.templates.separators()
    tags = {each for each in control.spellings if _REASONING.search(each)}
    tags |= control.spellings & (_CALL_MARKERS | splits)
    # Tags such as GLM's `<arg_key>` are not special tokens, so they appear as text in the model's replies.
    others = {each for each in control.not_special - tags if mention(each) and each[1:2] not in "|｜"}
    turns = _plain_turns(tokenizer) if others else ""
    return sorted(tags | {each for each in others if each not in turns})


def mark_assistant_tags(prepared: list[Message], tags: Sequence[str]) -> list[Message]:
    for message in prepared:
        if message["role"] in _ROLES and "content" in message:
            message["content"] = with_marks(message["content"], tags)
    return prepared


def _plain_turns(tokenizer: Tokenizer) -> str:
    """Renders sample conversations, to learn which tags the template itself writes around each role."""
    text = ""
    for roles in _PROBES:
        with suppress(InvalidRequestError):
            messages = [{"role": role, "content": "Hello"} for role in roles]
            text += unmarked(tokenizer.render_chat(messages, tokenizer.control_tokens))
    return text
