"""A conversation with tools and reasoning, whatever protocol it came by.

prepared = service.chat.prepare(ChatRequest(messages=..., tools=...), params)
request = service.admission.admit(prepared.prompt, prepared.params)
parser = prepared.new_parser()  # One for each choice.
parts = parser.feed(delta.text)  # And, with the last delta, `parser.finish()`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import msgspec

from tailrace.service.prompts import Prompt, PromptMaker
from tailrace.text.parts import Part, Text
from tailrace.types import SamplingParams


class Tool(msgspec.Struct, frozen=True):
    name: str
    description: str | None = None
    parameters: Mapping[str, Any] | None = None
    """A JSON schema of an object. None takes no arguments."""
    strict: bool = False
    """Holds the arguments to the schema even when the model is free to choose."""


class NamedTool(msgspec.Struct, frozen=True):
    """As `tool_choice`: exactly one call, of this tool."""

    name: str


class ChatRequest(msgspec.Struct, frozen=True, kw_only=True):
    messages: Sequence[Mapping[str, Any]]
    """In chat-template form. The roles are `system`, `user`, `assistant` and `tool`.

    An assistant's may have `reasoning_content`, and `tool_calls` as
    `[{"id", "type": "function", "function": {"name", "arguments": {...}}}]`. A tool's has `tool_call_id`.
    """
    tools: Sequence[Tool] = ()
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    documents: Sequence[Mapping[str, Any]] | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None


class OutputParser:
    """However the text is cut into feeds, the parts join to the same reply."""

    call_count = 0
    """Calls begun so far."""

    def feed(self, text: str) -> list[Part]:
        return [Text(text)] if text else []

    def finish(self) -> list[Part]:
        """All that was held back."""
        return []


class PreparedChat(msgspec.Struct, frozen=True):
    prompt: Prompt
    params: SamplingParams
    """The caller's, with what tools and reasoning need. Admit the prompt with these."""
    new_parser: Callable[[], OutputParser]
    """Each choice needs its own."""


class ChatService:
    def __init__(self, prompts: PromptMaker) -> None:
        self._prompts = prompts

    @property
    def has_reasoning(self) -> bool:
        """Whether this model's reasoning is split from its answer."""
        return False

    def prepare(self, chat: ChatRequest, params: SamplingParams) -> PreparedChat:
        """Raises InvalidRequestError, naming `messages`, `tools`, `tool_choice` or a template option."""
        prompt = self._prompts.from_chat(
            chat.messages,
            add_generation_prompt=chat.add_generation_prompt,
            continue_final_message=chat.continue_final_message,
            add_special_tokens=chat.add_special_tokens,
            documents=chat.documents,
            chat_template_kwargs=chat.chat_template_kwargs,
        )
        return PreparedChat(prompt, params, OutputParser)
