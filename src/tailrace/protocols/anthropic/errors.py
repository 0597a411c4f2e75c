"""Our errors as Anthropic's error objects."""

from typing import Any

from tailrace.errors import TailraceError
from tailrace.protocols.statuses import as_http_error

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def error_body(error: TailraceError) -> dict[str, Any]:
    error = as_http_error(error)
    message = str(error)
    if error.code == "context_length_exceeded":
        message = f"prompt is too long: {message}"  # Agents look for these words, and then compact.
    elif error.param and f"'{error.param}" not in message:
        message = f"{error.param}: {message}"
    kind = _TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}
