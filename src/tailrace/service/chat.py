"""Prepares chat requests with tools and reasoning, for every protocol.

prepared = service.chat.prepare(ChatRequest(messages=..., tools=...), params)
request = service.admission.admit(prepared.prompt, prepared.params)
parser = prepared.parser_for(choice)
parts = parser.feed(delta.text)  # And, with the last delta, `parser.finish()`.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import msgspec

from tailrace.config import LlmArgs
from tailrace.engine.grammars import check_given_length
from tailrace.errors import ContextLengthError, InvalidRequestError
from tailrace.service.admission import ChatParams
from tailrace.service.generation import Choice
from tailrace.service.images.sources import ProcessedImage, take_images
from tailrace.service.prompts import Prompt, PromptBuilder
from tailrace.text import Tokenizer
from tailrace.text.chat_template import prepare_messages
from tailrace.text.control_tokens import unmarked
from tailrace.text.harmony import (
    EFFORTS,
    Harmony,
    HarmonyParser,
    choose_harmony,
    describe_functions,
    harmony_grammar,
    harmony_messages,
    harmony_tool,
)
from tailrace.text.output_parser import (
    ExpectedCalls,
    OutputParser,
    SplittingParser,
    Thinking,
    choose_style,
    thinking_after,
)
from tailrace.text.tokenizer import special_markers
from tailrace.text.tools.constraint import AllowedCalls, output_grammar
from tailrace.text.tools.definitions import NamedTool, Tool, ToolChoice, check_tools
from tailrace.text.tools.formats import CallFormat, Dialect, find_dialect
from tailrace.text.tools.history import (
    Mark,
    describe_tools,
    find_assistant_tags,
    has_tool_use,
    mark_assistant_tags,
    replay,
    with_preface,
)
from tailrace.types import GuidedDecodingParams, SamplingParams

__all__ = ["ChatRequest", "ChatService", "NamedTool", "OutputParser", "PreparedChat", "Tool"]


class ChatRequest(msgspec.Struct, frozen=True, kw_only=True):
    messages: Sequence[Mapping[str, Any]]
    """In chat-template form. The roles are `system`, `user`, `assistant` and `tool`.

    An assistant's may have `reasoning_content`, and `tool_calls` as
    `[{"id", "type": "function", "function": {"name", "arguments": {...}}}]`. A tool's has `tool_call_id`.
    Arguments may also be given as their text, which need not be valid JSON.
    Content is a string, or a list of text parts and `ImageSource`s. With images, preparing is slow.
    """
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool | None = None
    documents: Sequence[Mapping[str, Any]] | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None


class PreparedChat(msgspec.Struct, frozen=True):
    prompt: Prompt
    params: SamplingParams
    """The caller's parameters, extended for tools and reasoning. Admit the prompt with these."""
    new_parser: Callable[[], OutputParser]

    def parser_for(self, choice: Choice) -> OutputParser:
        return self.new_parser().watching(choice.markers)


class ChatService:
    def __init__(self, prompts: PromptBuilder, tokenizer: Tokenizer | None, args: LlmArgs) -> None:
        self._prompts = prompts
        self._tool_parser = args.tool_parser
        self._harmony = (
            choose_harmony(tokenizer, args.tool_parser, args.reasoning_parser) if tokenizer else None
        )
        self._style = None if tokenizer is None else choose_style(args.reasoning_parser, tokenizer)
        self.has_reasoning = args.reasoning_parser != "none" if self._harmony else self._style is not None
        """Whether this model's reasoning is split from its answer."""
        self.effort_levels = EFFORTS if self._harmony else None
        """The only values of `reasoning_effort` that the model knows, if its format says."""
        self._dialects: dict[bool, Dialect] = {}
        keeps_text = tokenizer is not None and tokenizer.has_chat_template and not args.allow_control_tokens
        self._control = tokenizer.control_tokens if tokenizer and keeps_text else None
        self._mark: Mark = self._control.mark if self._control else str

    def prepare(
        self, chat: ChatRequest, params: SamplingParams, cache_salt: str | None = None
    ) -> PreparedChat:
        """Raises InvalidRequestError, naming `messages`, `tools`, `tool_choice` or a template option."""
        check_tools(chat.tools, chat.tool_choice)
        check_given_length(params.guided_decoding)
        messages, sources = take_images(chat.messages)
        if images := self._prompts.read_images(sources, "messages", cache_salt):
            chat = msgspec.structs.replace(chat, messages=messages)
        if self._harmony:
            return self._prepare_harmony(self._harmony, chat, images, params)
        if self._control and self._assistant_tags:
            marked = mark_assistant_tags(chat.messages, self._assistant_tags)
            chat = msgspec.structs.replace(chat, messages=marked)
        call_format = None
        if chat.tools and chat.tool_choice != "none":
            prompt, call_format = self._prompt_with_tools(chat, images)
        elif has_tool_use(chat.messages):
            messages = replay(chat.messages, self._dialect(with_tools=False), self._mark)
            prompt = self._prompt(chat, images, messages)
        else:
            prompt = self._prompt(chat, images, chat.messages)
        thinking = self._thinking(chat, prompt)
        if call_format is None and thinking is None:
            return PreparedChat(prompt, params, OutputParser)

        markers = [*(call_format.markers if call_format else ())]
        markers += (thinking.style.opener, thinking.style.closer) if thinking else ()
        special_ids = special_markers(self._prompts.require_tokenizer("messages"), markers)
        answer = params.guided_decoding
        allowed = _allowed_calls(chat, answer) if call_format else None
        guided = answer
        if allowed or (answer and thinking):
            grammar = output_grammar(thinking, call_format, allowed, answer, special_ids)
            guided = GuidedDecodingParams(grammar=grammar)
        params = ChatParams.of(
            params,
            guided_decoding=guided,
            marker_ids=tuple(special_ids.values()),
            holds_calls=allowed is not None,
            answer=answer,
        )
        expected = None
        if call_format:
            expected = ExpectedCalls(
                call_format,
                {tool.name for tool in chat.tools},
                or_constrained_answer=answer is not None and chat.tool_choice == "auto",
                enforced=allowed is not None,
                required=allowed is not None and allowed.required,
            )
        return PreparedChat(prompt, params, partial(SplittingParser, thinking, expected))

    def _prepare_harmony(
        self, harmony: Harmony, chat: ChatRequest, images: list[ProcessedImage], params: SamplingParams
    ) -> PreparedChat:
        has_tools = bool(chat.tools) and chat.tool_choice != "none"
        prompt = self._harmony_prompt(chat, images, has_tools)
        opening = harmony.opening_after(prompt.token_ids, self._prompts.require_tokenizer("messages"))
        guided = answer = params.guided_decoding
        allowed = _allowed_calls(chat, answer) if has_tools else None
        # With `tool_choice` "none", a grammar is still needed: earlier calls would lead the model to another.
        if allowed or answer or (chat.tools and not has_tools):
            grammar = harmony_grammar(harmony, opening, allowed, answer, self.has_reasoning)
            guided = GuidedDecodingParams(grammar=grammar)
        params = ChatParams.of(
            params,
            guided_decoding=guided,
            marker_ids=tuple(harmony.ids.values()),
            holds_calls=allowed is not None,
            answer=answer,
        )
        new_parser = partial(HarmonyParser, opening, has_tools=has_tools, splits_reasoning=self.has_reasoning)
        return PreparedChat(prompt, params, new_parser)

    def _harmony_prompt(self, chat: ChatRequest, images: list[ProcessedImage], has_tools: bool) -> Prompt:
        messages = harmony_messages(chat.messages)
        if has_tools:
            if prompt := self._prompt_showing(chat, images, messages, list(map(harmony_tool, chat.tools))):
                return prompt
            messages = with_preface(messages, describe_functions(chat.tools), "system")
        return self._prompt(chat, images, messages)

    def _prompt_showing(
        self,
        chat: ChatRequest,
        images: list[ProcessedImage],
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]],
    ) -> Prompt | None:
        """Renders the prompt with the tools, or returns None if the template does not show them."""
        try:
            prompt = self._prompt(chat, images, messages, tools)
        except ContextLengthError:
            raise
        except InvalidRequestError:
            return None  # Some templates fail on some schemas. An error in the messages recurs without tools.
        # `chat_template_kwargs` may hide the tools too.
        return prompt if chat.tools[-1].name in (prompt.text or "") else None

    def _prompt_with_tools(
        self, chat: ChatRequest, images: list[ProcessedImage]
    ) -> tuple[Prompt, CallFormat]:
        dialect = self._dialect(with_tools=True)
        if dialect.shows_tools:
            tools = [tool.for_template() for tool in chat.tools]
            messages = replay(chat.messages, dialect, self._mark)
            # Llama's and Mistral's templates put the tools in a user's message.
            has_user = any(message["role"] == "user" for message in messages)
            if has_user and (prompt := self._prompt_showing(chat, images, messages, tools)):
                return prompt, dialect.format
        dialect = self._dialect(with_tools=False)
        messages = replay(chat.messages, dialect, self._mark)
        description = describe_tools(chat.tools, dialect.format, self._mark)
        if dialect.shows_system:
            prompt = self._prompt(chat, images, with_preface(messages, description, "system"))
            # DeepSeek R1's template shows only the last system message.
            if unmarked(description) in (prompt.text or ""):
                return prompt, dialect.format
        return self._prompt(chat, images, with_preface(messages, description, "user")), dialect.format

    def _prompt(
        self,
        chat: ChatRequest,
        images: list[ProcessedImage],
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
    ) -> Prompt:
        return self._prompts.from_chat(
            messages,
            tools=tools,
            add_generation_prompt=chat.add_generation_prompt,
            continue_final_message=chat.continue_final_message,
            add_special_tokens=chat.add_special_tokens,
            documents=chat.documents,
            chat_template_kwargs=chat.chat_template_kwargs,
            images=images,
            control=self._control,
        )

    @cached_property
    def _assistant_tags(self) -> list[str]:
        return find_assistant_tags(self._prompts.require_tokenizer("messages"))

    def _dialect(self, with_tools: bool) -> Dialect:
        """A checkpoint may have a second template for chats with tools."""
        if with_tools not in self._dialects:
            tokenizer = self._prompts.require_tokenizer("messages")
            self._dialects[with_tools] = find_dialect(tokenizer, self._tool_parser, with_tools)
        return self._dialects[with_tools]

    def _thinking(self, chat: ChatRequest, prompt: Prompt) -> Thinking | None:
        if self._style is None:
            return None
        continued = prepare_messages([chat.messages[-1]])[0] if chat.continue_final_message else {}
        return thinking_after(self._style, prompt.text or "", unmarked(continued.get("content", "")))


def _allowed_calls(chat: ChatRequest, answer: GuidedDecodingParams | None) -> AllowedCalls | None:
    """Returns the tool calls that a grammar must enforce, or None if the output is unconstrained."""
    choice = chat.tool_choice
    if isinstance(choice, NamedTool):
        named = [tool for tool in chat.tools if tool.name == choice.name]
        return AllowedCalls(tools=named, required=True, parallel=False)
    required, parallel = choice == "required", chat.parallel_tool_calls
    if not required and parallel and answer is None and not any(tool.strict for tool in chat.tools):
        return None
    return AllowedCalls(tools=chat.tools, required=required, parallel=parallel)
