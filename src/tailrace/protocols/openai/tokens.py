"""`/tokenize` and `/detokenize`, in vLLM's shape."""

from typing import Any

from tailrace.errors import InvalidRequestError
from tailrace.memory import Reservation, budget
from tailrace.protocols.openai.chat_tools import ChatToolChoice, ChatTools, offered_tools
from tailrace.protocols.openai.messages import Messages, has_images, template_messages
from tailrace.protocols.requests import ModelRequest
from tailrace.protocols.schemas import Json
from tailrace.service import ChatRequest, ModelService
from tailrace.text import Tokenizer
from tailrace.text.tokenizer import MOST_TOKENIZED_BYTES, TOKENIZER_BYTES_PER_BYTE
from tailrace.types import SamplingParams, checked_token_ids

# The tokenizer takes hundreds of bytes for each token, so an input far beyond the context is refused.
_SIZE_ALWAYS_TAKEN = 2**18
_BYTES_PER_CONTEXT_TOKEN = 16


class _TextFields(ModelRequest, kw_only=True):
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class TokenizeRequest(_TextFields):
    """Either `prompt`, or `messages` with the other options of a chat template."""

    messages: Messages = None
    tools: ChatTools = None
    tool_choice: ChatToolChoice = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    documents: list[Json] | None = None
    chat_template_kwargs: Json | None = None

    @property
    def has_images(self) -> bool:
        return has_images(self.messages)


class DetokenizeRequest(ModelRequest):
    tokens: list[Any]
    skip_special_tokens: bool = False


def tokenize(service: ModelService, request: TokenizeRequest) -> dict[str, Any]:
    tokenizer = _tokenizer(service)
    ids = _text_ids(service, request) if request.messages is None else _chat_ids(service, request)
    strings = None
    if request.return_token_strs:
        strings = [tokenizer.token_bytes(token).decode(errors="replace") for token in ids]
    return {
        "count": len(ids),
        "max_model_len": service.info.max_seq_len,
        "tokens": ids,
        "token_strs": strings,
    }


def detokenize(service: ModelService, request: DetokenizeRequest) -> dict[str, str]:
    tokenizer, tokens = _tokenizer(service), request.tokens
    if len(tokens) > (limit := max(_SIZE_ALWAYS_TAKEN, service.info.max_seq_len)):
        raise InvalidRequestError(f"'tokens' holds {len(tokens)} ids; the limit is {limit}.", "tokens")
    ids = checked_token_ids("tokens", tokens, max(tokenizer.vocab_size, service.info.vocab_size))
    return {"prompt": tokenizer.decode(ids, request.skip_special_tokens)}


def _text_ids(service: ModelService, request: TokenizeRequest) -> list[int]:
    if request.prompt is None:
        raise InvalidRequestError("'prompt' is required.", "prompt")
    for name in request.given():
        if name not in _TextFields.__struct_fields__:
            raise InvalidRequestError(f"'{name}' needs 'messages' in place of 'prompt'.", name)
    return _encode(service, request.prompt, request.add_special_tokens is not False, "prompt")


def _chat_ids(service: ModelService, request: TokenizeRequest) -> list[int]:
    if request.prompt is not None:
        raise InvalidRequestError("Give only one of 'prompt' and 'messages'.", "prompt")
    tools, tool_choice = offered_tools(request.tools, request.tool_choice)
    chat = ChatRequest(
        messages=template_messages(request.messages),
        tools=tools,
        tool_choice=tool_choice,
        add_generation_prompt=request.add_generation_prompt,
        continue_final_message=bool(request.continue_final_message),
        add_special_tokens=request.add_special_tokens,
        documents=request.documents,
        chat_template_kwargs=request.chat_template_kwargs,
    )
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
