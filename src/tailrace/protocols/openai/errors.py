"""Our errors as OpenAI's error objects."""

from typing import Any

from tailrace.errors import TailraceError
from tailrace.protocols.statuses import as_http_error

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


def error_body(error: TailraceError) -> dict[str, Any]:
    error = as_http_error(error)
    kind = _TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}
