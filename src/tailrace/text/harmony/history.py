"""Puts a conversation and its tools in the form that gpt-oss's template shows whole."""

from collections.abc import Mapping, Sequence
from typing import Any

from tailrace.text.harmony.tokens import NAMESPACE
from tailrace.text.messages import Verbatim
from tailrace.text.tools.definitions import Tool, to_json
from tailrace.text.tools.dialect import Dialect
from tailrace.text.tools.formats import HERMES
from tailrace.text.tools.history import Message, list_tools, replay

# The template shows only a message's first call, and names each result after the call before it.
# It writes the calls itself, so the format is never used.
_DIALECT = Dialect(
    format=HERMES, arguments="string", shows_parallel_calls=False, shows_results=True, shows_system=True
)
_INSTRUCTIONS = ("system", "developer")


def harmony_messages(messages: Sequence[Mapping[str, Any]]) -> list[Message]:
    shown: list[Message] = []
    for message in replay(messages, _DIALECT):
        if message["role"] in _INSTRUCTIONS:
            # The template drops any but the first.
            if len(shown) == 1 and shown[0]["role"] == "system":
                shown[0]["content"] += f"\n\n{message['content']}"
                continue
            message["role"] = "user" if shown else "system"
        elif message["role"] == "tool":
            message["content"] = Verbatim(message["content"])
        elif "tool_calls" in message:
            function = message["tool_calls"][0]["function"]
            function["arguments"] = Verbatim(function["arguments"])
            # The template shows either as analysis, and refuses the two together.
            texts = (str(message.get(key, "")) for key in ("reasoning_content", "content"))
            thought = "\n\n".join(filter(None, texts))
            message |= {"content": "", "thinking": thought, "reasoning_content": thought}
        shown.append(message)
    return shown


def harmony_tool(tool: Tool) -> dict[str, Any]:
    """The template fails on the default of an `enum` or a `oneOf`, unless that is a string."""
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
