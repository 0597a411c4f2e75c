"""`/v1/chat/completions`."""

from collections.abc import Iterator
from typing import Any

from tailrace.errors import InvalidRequestError
from tailrace.protocols.json_fields import JsonFields
from tailrace.protocols.openai.messages import template_messages
from tailrace.protocols.openai.replies import Json, Reply
from tailrace.protocols.openai.requests import CommonFields
from tailrace.service import Delta, ModelService
from tailrace.types import MAX_COUNT, MAX_LOGPROBS, checked_integer

# Features that we lack, each with the values that turn it off.
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (True, False),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "audio": (),
    "prediction": (),
    "web_search_options": (),
    "reasoning_effort": (),
    "verbosity": ("medium",),
    "echo": (False,),
    # A template is a program, and one from a client could run for ever.
    "chat_template": (),
}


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
        template_options = {
            "add_generation_prompt": fields.take("add_generation_prompt", bool),
            "continue_final_message": fields.take("continue_final_message", bool, False),
            "documents": fields.take("documents", list[dict[str, Any]]),
            "chat_template_kwargs": fields.take("chat_template_kwargs", dict[str, Any]),
        }
        common = CommonFields(
            fields, max_tokens=_max_tokens(fields), logprobs=_logprobs(fields), add_special_tokens=False
        )
        fields.finish()
        service.check_room(common.params.n)
        if token_ids is not None:
            prompt = service.prompts.from_ids(token_ids, "prompt_token_ids", is_chat=True)
        else:
            add_special_tokens = common.params.add_special_tokens
            prompt = service.prompts.from_chat(
                messages, add_special_tokens=add_special_tokens, **template_options
            )
        super().__init__(service, model, common, common.admit(service, [prompt], default_max_tokens=None))

    def _whole(self, deltas: list[Delta]) -> Json:
        choices = [
            {
                "index": delta.index,
                "message": {"role": "assistant", "content": delta.text, "refusal": None},
                "logprobs": self._logprobs(delta),
                **self._ending(delta),
            }
            for delta in deltas
        ]
        return {"choices": choices, **self._prompt_logprobs(deltas[0].choice)}

    def _chunks(self, delta: Delta) -> Iterator[Json]:
        """As from OpenAI, the role and the finish reason come in chunks of their own."""
        chunk = {"index": delta.index, "delta": {}, "logprobs": None, "finish_reason": None}
        if delta.is_first:
            yield chunk | {"delta": {"role": "assistant", "content": ""}}
        if delta.text or delta.scores:
            yield chunk | {"delta": {"content": delta.text}, "logprobs": self._logprobs(delta)}
        if delta.finish_reason is not None:
            yield chunk | self._ending(delta)

    def _logprobs(self, delta: Delta) -> Json | None:
        if self._common.params.logprobs is None:
            return None
        content = [
            self._token(token, score.logprob)
            | {"top_logprobs": list(map(self._token, score.top_ids, score.top_logprobs))}
            for token, score in zip(delta.token_ids, delta.scores, strict=True)
        ]
        return {"content": content, "refusal": None}

    def _token(self, token: int, logprob: float) -> Json:
        return {"token": self._token_name(token), "logprob": logprob, "bytes": list(self._token_bytes(token))}


def _max_tokens(fields: JsonFields) -> int | None:
    """Both names are upper bounds, so the lower one holds."""
    given = {name: fields.take(name) for name in ("max_tokens", "max_completion_tokens")}
    limits = [
        checked_integer(name, value, 1, MAX_COUNT) for name, value in given.items() if value is not None
    ]
    return min(limits, default=None)


def _logprobs(fields: JsonFields) -> int | None:
    wanted = fields.take("logprobs", bool, False)
    top = checked_integer("top_logprobs", fields.take("top_logprobs", default=0), 0, MAX_LOGPROBS)
    if top and not wanted:
        raise InvalidRequestError("'top_logprobs' needs 'logprobs' set to true.", "top_logprobs")
    return top if wanted else None
