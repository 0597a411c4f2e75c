"""`/tokenize` and `/detokenize`, in vLLM's shape."""

from typing import Any

from tailrace.errors import InvalidRequestError
from tailrace.memory import Reservation, budget
from tailrace.protocols.conversation import counted
from tailrace.protocols.json_fields import JsonFields
from tailrace.protocols.offload import MOST_TOKENIZED_BYTES, TOKENIZER_BYTES_PER_BYTE
from tailrace.protocols.openai.chat import template_messages
from tailrace.service import ChatRequest, ModelService
from tailrace.text import Tokenizer
from tailrace.text.tools.definitions import MAX_TOOLS, read_tool_choice, read_tools
from tailrace.types import SamplingParams, checked_token_ids

# The tokenizer takes hundreds of bytes for each token, so an input far beyond the context is refused.
_SIZE_ALWAYS_TAKEN = 2**18
_BYTES_PER_CONTEXT_TOKEN = 16


def tokenize(service: ModelService, fields: JsonFields) -> dict[str, Any]:
    tokenizer = _tokenizer(service)
    wants_strings = fields.take("return_token_strs", bool, False)
    if (messages := fields.take("messages", list[Any])) is None:
        text, add_special_tokens = (
            fields.require("prompt", str),
            fields.take("add_special_tokens", bool, True),
        )
        fields.finish()
        ids = _encode(service, text, add_special_tokens, "prompt")
    else:
        ids = _chat_ids(service, messages, fields)
    strings = (
        [tokenizer.token_bytes(token).decode(errors="replace") for token in ids] if wants_strings else None
    )
    return {
        "count": len(ids),
        "max_model_len": service.info.max_seq_len,
        "tokens": ids,
        "token_strs": strings,
    }


def detokenize(service: ModelService, fields: JsonFields) -> dict[str, str]:
    tokenizer = _tokenizer(service)
    tokens = fields.require("tokens", list[Any])
    skip_special_tokens = fields.take("skip_special_tokens", bool, False)
    fields.finish()
    if len(tokens) > (limit := max(_SIZE_ALWAYS_TAKEN, service.info.max_seq_len)):
        raise InvalidRequestError(f"'tokens' holds {len(tokens)} ids; the limit is {limit}.", "tokens")
    ids = checked_token_ids("tokens", tokens, max(tokenizer.vocab_size, service.info.vocab_size))
    return {"prompt": tokenizer.decode(ids, skip_special_tokens)}


def _chat_ids(service: ModelService, messages: list[Any], fields: JsonFields) -> list[int]:
    if fields.take("prompt") is not None:
        raise InvalidRequestError("Give only one of 'prompt' and 'messages'.", "prompt")
    chat = ChatRequest(
        messages=template_messages(messages),
        tools=read_tools(counted("tools", fields.take("tools", default=[]), MAX_TOOLS)),
        tool_choice=read_tool_choice(fields.take("tool_choice")),
        add_generation_prompt=fields.take("add_generation_prompt", bool),
        continue_final_message=fields.take("continue_final_message", bool, False),
        add_special_tokens=fields.take("add_special_tokens", bool),
        documents=fields.take("documents", list[dict[str, Any]]),
        chat_template_kwargs=fields.take("chat_template_kwargs", dict[str, Any]),
    )
    fields.finish()
    prompt = service.chat.prepare(chat, SamplingParams()).prompt
    if prompt.omitted_tokens and prompt.text is not None:
        if prompt.marked_text is None:
            return _encode(service, prompt.text, bool(chat.add_special_tokens), "messages")
        with _room_for(service, prompt.text, "messages"):
            return _tokenizer(service).encode_marked(prompt.marked_text, bool(chat.add_special_tokens))
    return list(prompt.token_ids)


def _encode(service: ModelService, text: str, add_special_tokens: bool, param: str) -> list[int]:
    with _room_for(service, text, param):
        return _tokenizer(service).encode(text, add_special_tokens)


def _room_for(service: ModelService, text: str, param: str) -> Reservation:
    """The text is tokenized whole, which may take more than was reserved to prepare the request."""
    limit = max(_SIZE_ALWAYS_TAKEN, _BYTES_PER_CONTEXT_TOKEN * service.info.max_seq_len)
    if (size := len(text.encode())) > limit:
        raise InvalidRequestError(f"'{param}' has {size} bytes of text; the limit is {limit}.", param)
    return budget.reserve(TOKENIZER_BYTES_PER_BYTE * max(0, size - MOST_TOKENIZED_BYTES))


def _tokenizer(service: ModelService) -> Tokenizer:
    if service.tokenizer is None:
        raise InvalidRequestError("This route needs a tokenizer, but skip_tokenizer_init is set.")
    return service.tokenizer
