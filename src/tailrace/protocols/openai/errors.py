"""Our errors as OpenAI's statuses and error objects."""

from tailrace.errors import (
    ContextLengthError,
    InvalidRequestError,
    ModelNotFoundError,
    OverloadedError,
    TailraceError,
    UnavailableError,
)
from tailrace.protocols.http import Exchange, Headers, HttpError, json_event

DONE_EVENT = b"data: [DONE]\n\n"

_MOST_SPECIFIC_FIRST: list[tuple[type[TailraceError], int, str]] = [
    (ContextLengthError, 400, "context_length_exceeded"),
    (InvalidRequestError, 400, "invalid_request"),
    (ModelNotFoundError, 404, "model_not_found"),
    (OverloadedError, 429, "queue_full"),
    (UnavailableError, 503, "unavailable"),
    (TailraceError, 500, "internal_error"),
]
_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


async def send_error(exchange: Exchange, error: TailraceError) -> None:
    """Once a stream has begun, the error is its last event, which OpenAI's clients raise."""
    headers: Headers
    if isinstance(error, HttpError):
        status, code, headers = error.status, error.code, error.headers
    else:
        status, code = next(row[1:] for row in _MOST_SPECIFIC_FIRST if isinstance(error, row[0]))
        headers = [(b"retry-after", b"1")] if status in (429, 503) else []
    details = {
        "message": str(error),
        "type": _TYPES.get(status, "invalid_request_error"),
        "param": "model" if isinstance(error, ModelNotFoundError) else getattr(error, "param", None),
        "code": code,
    }
    if exchange.is_streaming:
        await exchange.send_events(json_event({"error": details}) + DONE_EVENT, last=True)
    else:
        await exchange.reply_json({"error": details}, status, headers)
