"""A client's side of HTTP. Only the given address is contacted: no proxy, redirect or probe."""

import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import aiohttp

from tailrace.bench.errors import RequestFailedError
from tailrace.bench.targets.openai_replies import error_message

# Shorter than any server's, so that a request is never sent on a connection that is being closed.
_KEEP_ALIVE_SECONDS = 1
_LONGEST_ERROR_BODY = 2**16


def open_session(api_key: str | None, timeout: aiohttp.ClientTimeout) -> aiohttp.ClientSession:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS),
        headers=headers | ({"Authorization": f"Bearer {api_key}"} if api_key else {}),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=timeout,
    )


@contextmanager
def failures_named() -> Iterator[None]:
    try:
        yield
    except aiohttp.ClientResponseError as error:  # Its own text would show the URL's query.
        raise RequestFailedError(f"The reply is not HTTP: {error.message[:100]}") from None
    except aiohttp.ClientError as error:
        raise RequestFailedError(f"{type(error).__name__}: {error}") from None


async def refusal_in(response: aiohttp.ClientResponse) -> RequestFailedError:
    message = error_message(await response.content.read(_LONGEST_ERROR_BODY))
    return RequestFailedError(f"HTTP {response.status}: {message or response.reason}")
