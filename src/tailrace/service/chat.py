"""Prepares chat requests with tools and reasoning, for every protocol.

prepared = service.chat.prepare(ChatRequest(messages=..., tools=...), params)
request = service.admission.admit(prepared.prompt, prepared.params)
parser = prepared.parser_for(choice)
parts = parser.feed(delta.text)  # And, with the last delta, `parser.finish()`.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import msgspec

from tailrace.config import LlmArgs
from tailrace.engine.grammars import check_given_length
from tailrace.errors import ContextLengthError, InvalidRequestError
from tailrace.service.admission import ChatParams
from tailrace.service.constraints import ReasoningTags
from tailrace.service.generation import Choice
from tailrace.service.images.sources import ProcessedImage, take_images
from tailrace.service.prompts import Prompt, PromptBuilder
from tailrace.text import Tokenizer
from tailrace.text.chat_format import ChatFormat
from tailrace.text.chat_template import prepare_messages
from tailrace.text.control_tokens import unmarked
from tailrace.text.harmony import (
    CHANNEL,
    END,
    MESSAGE,
    START,
    Harmony,
    HarmonyParser,
    Opening,
    describe_functions,
    harmony_grammar,
    harmony_messages,
    harmony_tool,
)
from tailrace.text.output_parser import ExpectedCalls, OutputParser, SplittingParser
from tailrace.text.probes import Message
from tailrace.text.reasoning import Thinking, thinking_after
from tailrace.text.roles import arranged
from tailrace.text.tools.constraint import AllowedCalls, output_grammar
from tailrace.text.tools.definitions import NamedTool, Tool, ToolChoice, check_tools
from tailrace.text.tools.formats import CallFormat, Mark
from tailrace.text.tools.history import (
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
    """In chat-template form. The roles are `system`, `developer`, `user`, `assistant` and `tool`.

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
    def __init__(
        self,
        prompts: PromptBuilder,
        tokenizer: Tokenizer | None,
        args: LlmArgs,
        end_ids: Collection[int] = (),
    ) -> None:
        self._prompts = prompts
        self._tokenizer = tokenizer
        self._args = args
        self._end_ids = end_ids
        self._has_template = tokenizer is not None and tokenizer.has_chat_template
        keeps_text = self._has_template and not args.allow_control_tokens
        self._control = tokenizer.control_tokens if tokenizer and keeps_text else None
        self._mark: Mark = self._control.mark if self._control else str

    @cached_property
    def format(self) -> ChatFormat:
        """Raises InvalidRequestError if there is no tokenizer."""
        tokenizer, args = self._tokenizer or self._prompts.require_tokenizer("messages"), self._args
        return ChatFormat(tokenizer, self._control, self._end_ids, args.tool_parser, args.reasoning_parser)

    @property
    def has_reasoning(self) -> bool:
        """Whether this model's reasoning is split from its answer."""
        return self.format.has_reasoning

    def describe(self) -> dict[str, str]:
        """The formats that were chosen, in words. Empty if the model has no chat template."""
        return self.format.describe() if self._has_template else {}

    def prepare(
        self, chat: ChatRequest, params: SamplingParams, cache_salt: str | None = None
    ) -> PreparedChat:
        """Raises InvalidRequestError, naming `messages`, `tools`, `tool_choice` or a template option."""
        check_tools(chat.tools, chat.tool_choice)
        check_given_length(params.guided_decoding)
        messages, sources = take_images(chat.messages)
        if images := self._prompts.read_images(sources, "messages", cache_salt):
            chat = msgspec.structs.replace(chat, messages=messages)
        if harmony := self.format.harmony:
            return self._prepare_harmony(harmony, chat, images, params)
        prepared = prepare_messages(chat.messages)
        if self._control:
            prepared = mark_assistant_tags(prepared, self._assistant_tags)
        if chat.tools and chat.tool_choice != "none":
            prompt, call_format = self._prompt_with_tools(chat, images, prepared)
        else:
            prompt, call_format = self._prompt(chat, images, self._history(prepared, with_tools=False)), None
        thinking = None
        if style := self.format.style:
            continued = unmarked(prepared[-1].get("content", "")) if chat.continue_final_message else ""
            thinking = thinking_after(style, prompt.text or "", continued)
        if call_format is None and thinking is None and not self.format.is_framed_by_text:
            return PreparedChat(prompt, params, OutputParser)
        return self._with_parser(chat, params, prompt, call_format, thinking)

    def _with_parser(
        self,
        chat: ChatRequest,
        params: SamplingParams,
        prompt: Prompt,
        call_format: CallFormat | None,
        thinking: Thinking | None,
    ) -> PreparedChat:
        frame = self.format.frame
        tags = (thinking.style.opener, thinking.style.closer) if thinking else ()
        patterns = frame.opening, frame.closing, *tags, *(call_format.patterns if call_format else ())
        special_ids = self.format.special_ids(patterns)
        answer = params.guided_decoding
        allowed = _allowed_calls(chat, answer) if call_format else None
        guided = answer
        if allowed or answer:
            grammar = output_grammar(thinking, frame, call_format, allowed, answer, special_ids)
            guided = GuidedDecodingParams(grammar=grammar)
        params = ChatParams.of(
            params,
            guided_decoding=guided,
            marker_ids=tuple(special_ids.values()),
            holds_calls=allowed is not None,
            answer=answer,
            reasoning=_reasoning_tags(thinking) if thinking else None,
            thinking_token_budget=_thinking_budget(chat, params, thinking),
        )
        expected = None
        if call_format:
            expected = ExpectedCalls(
                call_format,
                {tool.name: tool.parameters or {} for tool in chat.tools},
                or_constrained_answer=answer is not None and chat.tool_choice == "auto",
                enforced=allowed is not None,
                required=allowed is not None and allowed.required,
            )
        return PreparedChat(prompt, params, partial(SplittingParser, thinking, expected, frame))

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
            reasoning=_harmony_tags(opening, has_tools),
        )
        new_parser = partial(HarmonyParser, opening, has_tools=has_tools, splits_reasoning=self.has_reasoning)
        return PreparedChat(prompt, params, new_parser)

    def _harmony_prompt(self, chat: ChatRequest, images: list[ProcessedImage], has_tools: bool) -> Prompt:
        messages = harmony_messages(chat.messages)
        if has_tools:
            if prompt := self._prompt_showing(chat, images, messages, list(map(harmony_tool, chat.tools))):
                return prompt
            messages = with_preface(messages, describe_functions(chat.tools))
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
        self, chat: ChatRequest, images: list[ProcessedImage], prepared: list[Message]
    ) -> tuple[Prompt, CallFormat]:
        dialect = self.format.dialect(with_tools=True)
        if dialect.format is None:
            raise InvalidRequestError(
                "'tools' cannot be used: this model's chat template shows tools, but not the syntax of its "
                "calls. The server's `tool_parser` option can name one.",
                "tools",
            )
        if dialect.shows_tools:
            messages = self._history(prepared, with_tools=True)
            if not dialect.needs_user or any(message["role"] == "user" for message in messages):
                # Some templates fail on a tool that has no description or no parameters.
                for form in Tool.as_given, Tool.for_template:
                    if prompt := self._prompt_showing(chat, images, messages, list(map(form, chat.tools))):
                        return prompt, dialect.format
        call_format = self.format.dialect(with_tools=False).format or dialect.format
        description = describe_tools(chat.tools, call_format, self._mark)
        messages = self._history(prepared, with_tools=False, preface=description)
        return self._prompt(chat, images, messages), call_format

    def _history(self, messages: list[Message], with_tools: bool, preface: str = "") -> list[Message]:
        """Rewrites only what the template would refuse or drop. `preface` is added to the system prompt."""
        if preface:
            messages = with_preface(messages, preface)
        messages = arranged(messages, self.format.roles(with_tools))
        if has_tool_use(messages):
            return replay(messages, self.format.dialect(with_tools), self._mark)
        return messages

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


def _reasoning_tags(thinking: Thinking) -> ReasoningTags:
    style = thinking.style
    closing = "\n" * bool(style.gap) + style.closer + style.gap
    return ReasoningTags(style.opener.strip(), style.closer, thinking.state == "open", closing)


def _harmony_tags(opening: Opening, has_tools: bool) -> ReasoningTags | None:
    if opening == "final":
        return None
    header = f"{START}assistant"
    opener = header * (opening == "message") + f"{CHANNEL}analysis{MESSAGE}"
    # A call may follow on another channel, so with tools the model chooses the next one itself.
    closing = END + header + ("" if has_tools else f"{CHANNEL}final{MESSAGE}")
    return ReasoningTags(opener, END, opening == "analysis", closing)


def _thinking_budget(chat: ChatRequest, params: SamplingParams, thinking: Thinking | None) -> int | None:
    """Where the template leaves reasoning possible with its switch off, a budget of 0 turns it off."""
    variables = chat.chat_template_kwargs or {}
    # Anthropic's default turns both switches off, and a client of DeepSeek's turns only the second back on.
    is_off = variables.get("enable_thinking") is False and variables.get("thinking") is not True
    # A beam search takes no budget, and a continued message may have opened the reasoning on purpose.
    if is_off and thinking and not (params.use_beam_search or chat.continue_final_message):
        return 0
    return params.thinking_token_budget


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
