"""`/v1/chat/completions`."""

from collections.abc import Iterator
from typing import Any, Literal

from tailrace.errors import InvalidRequestError
from tailrace.protocols.conversation import MAX_MESSAGES, counted
from tailrace.protocols.effort import EFFORTS, require_effort
from tailrace.protocols.json_fields import JsonFields
from tailrace.protocols.json_object import JsonObject
from tailrace.protocols.openai.replies import CommonFields, Json, Reply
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
from tailrace.service.images.sources import DETAILS, ImageSource, take_images
from tailrace.text.output_parser import message_of
from tailrace.text.tools.definitions import MAX_TOOLS, function_of, read_tool_choice, read_tools
from tailrace.types import MAX_COUNT, MAX_LOGPROBS, checked_integer, checked_text, invalid, require_neutral

# Templates know "developer" by its older name, and some drop a role that they do not know.
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_TEXT_FOR_THE_TEMPLATE = ("name", "reasoning_content", "reasoning")
_NOT_SUPPORTED = ("audio", "refusal", "annotations", "function_call")
# The prefix cache needs no marks.
_CACHE_HINTS = ("cache_control", "prompt_cache_breakpoint")

# Features that we lack, each with the values that turn it off.
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "audio": (),
    "prediction": (),
    "web_search_options": (),
    "verbosity": ("medium",),
    "echo": (False,),
    # A template is a program, and one from a client could run for ever.
    "chat_template": (),
}


def template_messages(messages: list[Any]) -> list[dict[str, Any]]:
    counted("messages", messages, MAX_MESSAGES)
    checked = [_message(f"messages[{index}]", message) for index, message in enumerate(messages)]
    call_ids: set[str] = set()
    for index, message in enumerate(checked):
        call_ids.update(call["id"] for call in message.get("tool_calls", ()))
        if message["role"] == "tool" and message["tool_call_id"] not in call_ids:
            raise invalid(
                f"messages[{index}].tool_call_id", "the id of an earlier call", message["tool_call_id"]
            )
    return checked


def _message(where: str, message: Any) -> dict[str, Any]:
    given = _fields(where, message)
    role = given.pop("role", None)
    if not isinstance(role, str) or role not in _ROLES:
        raise invalid(f"{where}.role", f"one of {', '.join(_ROLES)}", role)
    for name in _NOT_SUPPORTED:
        require_neutral(f"{where}.{name}", given.pop(name, None), [], "")
    content = given.pop("content", "" if role == "assistant" else None)
    if isinstance(content, list):
        content = [_part(f"{where}.content[{index}]", part, role) for index, part in enumerate(content)] or ""
    elif not isinstance(content, str):
        raise invalid(f"{where}.content", "a string or a list of parts", content)
    extras: dict[str, Any] = {
        name: checked_text(f"{where}.{name}", given.pop(name))
        for name in _TEXT_FOR_THE_TEMPLATE
        if name in given
    }
    if role == "tool":
        extras["tool_call_id"] = checked_text(f"{where}.tool_call_id", given.pop("tool_call_id", None))
    elif role == "assistant":
        given.pop("parsed", None)  # The openai package's own reading of the content.
        if not isinstance(calls := given.pop("tool_calls", []), list):
            raise invalid(f"{where}.tool_calls", "a list of calls", calls)
        if calls:
            extras["tool_calls"] = [_call(f"{where}.tool_calls[{i}]", call) for i, call in enumerate(calls)]
    for name in "tool_calls", "tool_call_id":
        if (stray := given.pop(name, "")) not in ([], ""):
            raise invalid(f"{where}.{name}", f"absent from a message with the role {role}", stray)
    _refuse_the_rest(where, given)
    return {"role": _ROLES[role], "content": content, **extras}


def _call(where: str, call: Any) -> dict[str, Any]:
    # The openai package's stream helper adds `parsed_arguments` and `index`.
    given = function_of(
        where, call, ("name", "arguments", "parsed_arguments"), ("id", "index", *_CACHE_HINTS)
    )
    arguments = given.get("arguments", "")
    if not isinstance(arguments, dict):
        arguments = checked_text(f"{where}.function.arguments", arguments)
    function = {"name": checked_text(f"{where}.function.name", given.get("name")), "arguments": arguments}
    return {"id": checked_text(f"{where}.id", call.get("id")), "type": "function", "function": function}


def _part(where: str, part: Any, role: str) -> dict[str, str] | ImageSource:
    given = _fields(where, part)
    kind, takes_images = given.pop("type", None), role in ("user", "tool")
    if kind == "image_url" and takes_images:
        image = given.pop("image_url", None)
        _refuse_the_rest(where, given)
        return _image(where, {"url": image} if isinstance(image, str) else image)
    if kind != "text":
        kinds = "'text' or 'image_url'" if takes_images else f"'text' in a message with the role {role}"
        raise invalid(f"{where}.type", kinds, kind)
    text = checked_text(f"{where}.text", given.pop("text", None))
    _refuse_the_rest(where, given)
    return {"type": "text", "text": text}


def _image(where: str, value: Any) -> ImageSource:
    image = JsonObject(f"{where}.image_url", value)
    url = image.require("url", str)
    image.require_neutral("detail", *DETAILS)
    image.finish()
    return ImageSource(url, where)


def _fields(where: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise invalid(where, "an object", value)
    return {name: item for name, item in value.items() if item is not None and name not in _CACHE_HINTS}


def _refuse_the_rest(where: str, unread: dict[str, Any]) -> None:
    if unread:
        param = f"{where}.{next(iter(unread))[:100]}"
        raise InvalidRequestError(f"Unknown field '{param}'.", param)


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, service: ModelService, model: str, fields: JsonFields) -> None:
        if service.tokenizer is None:
            raise InvalidRequestError("Chat needs a tokenizer, but skip_tokenizer_init is set.", "messages")
        for name, neutral in _NEUTRAL_VALUES.items():
            fields.require_neutral(name, *neutral)
        token_ids = fields.take("prompt_token_ids")
        messages = template_messages(fields.take("messages", list[Any], []))
        options = {
            "tools": read_tools(counted("tools", fields.take("tools", default=[]), MAX_TOOLS)),
            "tool_choice": read_tool_choice(fields.take("tool_choice")),
            "parallel_tool_calls": fields.take("parallel_tool_calls", bool, True),
            "add_generation_prompt": fields.take("add_generation_prompt", bool),
            "continue_final_message": fields.take("continue_final_message", bool, False),
            "documents": fields.take("documents", list[dict[str, Any]]),
            "chat_template_kwargs": fields.take("chat_template_kwargs", dict[str, Any]),
        }
        if level := fields.take("reasoning_effort", Literal[EFFORTS]):
            effort = require_effort(service, level, "reasoning_effort")
            options["chat_template_kwargs"] = effort.template_variables | (
                options["chat_template_kwargs"] or {}
            )
        limit_name, limit = _max_tokens(fields)
        adds_special = fields.take("add_special_tokens", bool)
        common = CommonFields(
            fields,
            service.info.vocab_size,
            max_tokens=limit,
            logprobs=_logprobs(fields),
            add_special_tokens=bool(adds_special),
        )
        common.names["max_tokens"] = limit_name
        fields.finish()
        service.check_room(common.params.n)
        chat = ChatRequest(messages=messages, add_special_tokens=adds_special, **options)
        if token_ids is None:
            with field_names(common.names):
                prepared = service.chat.prepare(chat, common.params)
        elif chat.tools or chat.tool_choice not in ("none", "auto"):
            name = "tools" if chat.tools else "tool_choice"
            raise InvalidRequestError(f"'{name}' cannot be used with 'prompt_token_ids'.", name)
        else:
            images = service.prompts.read_images(take_images(messages)[1], "messages")
            prompt = service.prompts.from_ids(token_ids, "prompt_token_ids", is_chat=True, images=images)
            prepared = PreparedChat(prompt, common.params, OutputParser)
        common.params = prepared.params
        requests = common.admit(service, [prepared.prompt], default_max_tokens=None)
        super().__init__(service, model, common, requests)
        self._parsers = list(map(prepared.parser_for, self.generation.choices))

    def _whole(self, deltas: Iterator[Delta]) -> Json:
        choices = (
            {
                "index": delta.index,
                "message": message_of(self._parts(delta)) | {"refusal": None},
                "logprobs": self._logprobs(delta),
                **self._chat_ending(delta),
            }
            for delta in deltas
        )
        return {"choices": choices, **self._prompt_logprobs(self.generation.choices[0])}

    def _chunks(self, delta: Delta) -> Iterator[Json]:
        """As from OpenAI, the role and the finish reason come in chunks of their own."""
        chunk = {"index": delta.index, "delta": {}, "logprobs": None, "finish_reason": None}
        if delta.is_first:
            yield chunk | {"delta": {"role": "assistant", "content": ""}}
        first, *others = [*map(_delta_of, self._parts(delta))] or [{}]
        if first or delta.scores:
            yield chunk | {"delta": first or {"content": ""}, "logprobs": self._logprobs(delta)}
        for other in others:
            yield chunk | {"delta": other}
        if delta.finish_reason is not None:
            yield chunk | self._chat_ending(delta)

    def _parts(self, delta: Delta) -> list[Part]:
        parser = self._parsers[delta.index]
        parts = parser.feed(delta.text)
        return parts if delta.finish_reason is None else parts + parser.finish()

    def _chat_ending(self, delta: Delta) -> Json:
        """A limit or a stop string may have cut a call short, so those keep their own reasons."""
        ended_its_turn = delta.finish_reason == "stop" and delta.choice.stop_reason is None
        has_called = ended_its_turn and self._parsers[delta.index].call_count
        return self._ending(delta) | ({"finish_reason": "tool_calls"} if has_called else {})

    def _logprobs(self, delta: Delta) -> Json | None:
        if self._common.params.logprobs is None:
            return None
        content = (
            self._token(token, score.logprob)
            | {"top_logprobs": list(map(self._token, score.top_ids, score.top_logprobs))}
            for token, score in zip(delta.token_ids, delta.scores, strict=True)
        )
        return {"content": content, "refusal": None}

    def _token(self, token: int, logprob: float) -> Json:
        return {"token": self._token_name(token), "logprob": logprob, "bytes": list(self._token_bytes(token))}


def _delta_of(part: Part) -> Json:
    if isinstance(part, CallStart):
        function = {"name": part.name, "arguments": ""}
        return {
            "tool_calls": [{"index": part.index, "id": part.id, "type": "function", "function": function}]
        }
    if isinstance(part, CallArguments):
        return {"tool_calls": [{"index": part.index, "function": {"arguments": part.text}}]}
    return {"reasoning_content" if isinstance(part, Reasoning) else "content": part.text}


def _max_tokens(fields: JsonFields) -> tuple[str, int | None]:
    """Both names are upper bounds, so the lower one holds."""
    given = {name: fields.take(name) for name in ("max_tokens", "max_completion_tokens")}
    limits = [
        (name, checked_integer(name, value, 1, MAX_COUNT))
        for name, value in given.items()
        if value is not None
    ]
    return min(limits, key=lambda limit: limit[1]) if limits else ("max_tokens", None)


def _logprobs(fields: JsonFields) -> int | None:
    wanted = fields.take("logprobs", bool, False)
    top = checked_integer("top_logprobs", fields.take("top_logprobs", default=0), 0, MAX_LOGPROBS)
    if top and not wanted:
        raise InvalidRequestError("'top_logprobs' needs 'logprobs' set to true.", "top_logprobs")
    return top if wanted else None
