"""`/v1/chat/completions`."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

from tailrace.errors import InvalidRequestError
from tailrace.protocols.effort import EffortLevel, require_effort
from tailrace.protocols.openai.chat_tools import (
    CallWriter,
    ChatToolChoice,
    ChatTools,
    custom_names,
    offered_tools,
)
from tailrace.protocols.openai.messages import Messages, has_images, template_messages
from tailrace.protocols.openai.replies import OpenAiRequest, Reply
from tailrace.protocols.sampling import Sampling, token_limit
from tailrace.protocols.schemas import Json, Schema, Unchecked, between, unsupported
from tailrace.protocols.turn import field_names
from tailrace.service import (
    CallArguments,
    CallStart,
    ChatRequest,
    Delta,
    ModelService,
    OutputParser,
    Part,
    PreparedChat,
    Reasoning,
)
from tailrace.service.images.sources import take_images
from tailrace.text.output_parser import message_of
from tailrace.types import MAX_LOGPROBS


class ChatReasoning(Schema):
    effort: EffortLevel | None = None


class ChatCompletionRequest(OpenAiRequest):
    synonyms: ClassVar[dict[str, str]] = OpenAiRequest.synonyms | {
        "reasoning_budget_tokens": "thinking_token_budget",
        "thinking_budget_tokens": "thinking_token_budget",
    }

    messages: Messages = None
    prompt_token_ids: Unchecked[list[int]] = None
    max_tokens: Annotated[int | None, token_limit(1)] = None
    max_completion_tokens: Annotated[int | None, token_limit(1)] = None
    n_predict: Annotated[int | None, token_limit(1)] = None
    logprobs: bool = False
    top_logprobs: Annotated[int, between(0, MAX_LOGPROBS)] = 0
    tools: ChatTools = None
    tool_choice: ChatToolChoice = None
    parallel_tool_calls: bool = True
    reasoning_effort: EffortLevel | None = None
    reasoning: ChatReasoning | None = None
    think: bool | EffortLevel | None = None
    """Ollama's. Of the three ways to give an effort, the first that is there holds."""
    thinking_token_budget: Unchecked[int] = None
    reasoning_budget_tokens: Unchecked[int] = None
    thinking_budget_tokens: Unchecked[int] = None
    include_reasoning: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    documents: list[Json] | None = None
    chat_template_kwargs: Json | None = None
    prediction: Json | None = None
    """A guess at the output, which could only make it come sooner."""

    functions: Annotated[Any, unsupported([])] = None
    function_call: Annotated[Any, unsupported("none", "auto")] = None
    modalities: Annotated[Any, unsupported(["text"])] = None
    audio: Annotated[Any, unsupported()] = None
    moderation: Annotated[Any, unsupported()] = None
    # Unlike a hosted tool, which a model may leave unused, this asks for a search.
    web_search_options: Annotated[Any, unsupported()] = None
    verbosity: Annotated[Any, unsupported("medium")] = None
    reasoning_format: Annotated[Any, unsupported("auto", "deepseek")] = None
    reasoning_budget_message: Annotated[Any, unsupported("")] = None
    reasoning_control: Annotated[Any, unsupported(False)] = None
    # A template is a program, and one from a client could run for ever.
    chat_template: Annotated[Any, unsupported()] = None

    @property
    def has_images(self) -> bool:
        return has_images(self.messages)

    @property
    def has_grammar(self) -> bool:
        budgets = self.thinking_token_budget, self.reasoning_budget_tokens, self.thinking_budget_tokens
        return bool(self.tools) or any(each not in (None, -1) for each in budgets) or super().has_grammar


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, service: ModelService, model: str, request: ChatCompletionRequest) -> None:
        if service.tokenizer is None:
            raise InvalidRequestError("Chat needs a tokenizer, but skip_tokenizer_init is set.", "messages")
        chat, sampling = _chat_request(service, request), _sampling(service, request)
        service.check_room(sampling.params.n)
        if (token_ids := request.prompt_token_ids) is None:
            with field_names(sampling.names):
                prepared = service.chat.prepare(chat, sampling.params, request.cache_salt)
        elif chat.tools or chat.tool_choice not in ("none", "auto"):
            name = "tools" if chat.tools else "tool_choice"
            raise InvalidRequestError(f"'{name}' cannot be used with 'prompt_token_ids'.", name)
        else:
            images = service.prompts.read_images(
                take_images(chat.messages)[1], "messages", request.cache_salt
            )
            prompt = service.prompts.from_ids(token_ids, "prompt_token_ids", is_chat=True, images=images)
            prepared = PreparedChat(prompt, sampling.params, OutputParser)
        sampling.params = prepared.params
        requests = sampling.admit(service, [prepared.prompt], default_max_tokens=None)
        super().__init__(service, model, request, prepared.params, requests)
        self._parsers = list(map(prepared.parser_for, self.generation.choices))
        names = custom_names(request.tools)
        self._calls = [CallWriter(names) for _ in self._parsers]
        self._shows_reasoning = request.include_reasoning

    def _whole(self, deltas: Iterator[Delta]) -> Json:
        choices = (
            {
                "index": delta.index,
                "message": self._message(delta),
                "logprobs": self._logprobs(delta),
                **self._chat_ending(delta),
                **self._output_ids(delta),
            }
            for delta in deltas
        )
        first = self.generation.choices[0]
        return {"choices": choices, **self._prompt_logprobs(first), **self._prompt_ids(first)}

    def _message(self, delta: Delta) -> Json:
        message = message_of(self._parts(delta)) | {"refusal": None}
        if calls := message.get("tool_calls"):
            message["tool_calls"] = self._calls[delta.index].whole(calls)
        return message

    def _opening(self, delta: Delta) -> Json:
        return self._prompt_ids(delta.choice)

    def _chunks(self, delta: Delta) -> Iterator[Json]:
        """As from OpenAI, the role and the finish reason come in chunks of their own."""
        chunk = {"index": delta.index, "delta": {}, "logprobs": None, "finish_reason": None}
        if delta.is_first:
            yield chunk | {"delta": {"role": "assistant", "content": ""}}
        first, *others = [*self._changes(delta)] or [{}]
        if (ids := self._output_ids(delta)) or first or delta.scores:
            yield chunk | {"delta": first or {"content": ""}, "logprobs": self._logprobs(delta), **ids}
        for other in others:
            yield chunk | {"delta": other}
        if delta.finish_reason is not None:
            yield chunk | self._chat_ending(delta)

    def _changes(self, delta: Delta) -> Iterator[Json]:
        """The `delta` object of each chunk that adds to the message."""
        calls = self._calls[delta.index]
        for part in self._parts(delta):
            if isinstance(part, CallStart | CallArguments):
                yield from calls.deltas(part)
            else:
                yield {"reasoning_content" if isinstance(part, Reasoning) else "content": part.text}
        if delta.finish_reason is not None:
            yield from calls.finish()

    def _parts(self, delta: Delta) -> list[Part]:
        parser = self._parsers[delta.index]
        parts = parser.feed(delta.text)
        if delta.finish_reason is not None:
            parts = parts + parser.finish()
        return parts if self._shows_reasoning else [each for each in parts if not isinstance(each, Reasoning)]

    def _chat_ending(self, delta: Delta) -> Json:
        """A limit or a stop string may have cut a call short, so those keep their own reasons."""
        ended_its_turn = delta.finish_reason == "stop" and delta.choice.stop_reason is None
        has_called = ended_its_turn and self._parsers[delta.index].call_count
        return self._ending(delta) | ({"finish_reason": "tool_calls"} if has_called else {})

    def _logprobs(self, delta: Delta) -> Json | None:
        if self._params.logprobs is None:
            return None
        content = (
            self._token(token, score.logprob)
            | {"top_logprobs": list(map(self._token, score.top_ids, score.top_logprobs))}
            for token, score in zip(delta.token_ids, delta.scores, strict=True)
        )
        return {"content": content, "refusal": None}

    def _token(self, token: int, logprob: float) -> Json:
        return {"token": self._token_name(token), "logprob": logprob, "bytes": list(self._token_bytes(token))}


def _effort_limit(request: ChatCompletionRequest) -> tuple[str, str] | None:
    """The level, and the field that gave it."""
    think = request.think
    levels = {
        "reasoning_effort": request.reasoning_effort,
        "reasoning.effort": request.reasoning.effort if request.reasoning else None,
        "think": "none" if think is False else None if think is True else think,
    }
    return next(((level, name) for name, level in levels.items() if level), None)


def _chat_request(service: ModelService, request: ChatCompletionRequest) -> ChatRequest:
    variables = request.chat_template_kwargs
    if limit := _effort_limit(request):
        effort = require_effort(service, *limit)
        variables = effort.template_variables | (variables or {})
    elif request.think:
        variables = service.chat.format.efforts.on | (variables or {})
    tools, tool_choice = offered_tools(request.tools, request.tool_choice)
    return ChatRequest(
        messages=template_messages(request.messages),
        tools=tools,
        tool_choice=tool_choice,
        parallel_tool_calls=request.parallel_tool_calls,
        add_generation_prompt=request.add_generation_prompt,
        continue_final_message=request.continue_final_message,
        add_special_tokens=request.add_special_tokens,
        documents=request.documents,
        chat_template_kwargs=variables,
    )


def _sampling(service: ModelService, request: ChatCompletionRequest) -> Sampling:
    if request.top_logprobs and not request.logprobs:
        raise InvalidRequestError("'top_logprobs' needs 'logprobs' set to true.", "top_logprobs")
    return Sampling(
        request,
        service.info.vocab_size,
        logprobs=request.top_logprobs if request.logprobs else None,
        add_special_tokens=bool(request.add_special_tokens),
    )
