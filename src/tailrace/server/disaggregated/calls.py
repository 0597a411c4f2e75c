"""The client's side of a call to a worker."""

import aiohttp
import msgspec

CONNECT_SECONDS = 5.0

_MAX_REFUSAL_BYTES = 4096


def open_session(silence_seconds: float) -> aiohttp.ClientSession:
    """It takes no proxy from the environment, and keeps no cookie of one client's for another."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(connect=CONNECT_SECONDS, sock_read=silence_seconds),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        read_bufsize=2**20,
    )


async def refusal_in(response: aiohttp.ClientResponse) -> str:
    try:
        message = msgspec.json.decode(await response.content.read(_MAX_REFUSAL_BYTES))["error"]["message"]
    except (msgspec.DecodeError, LookupError, TypeError):
        return f"HTTP {response.status}"
    return f"HTTP {response.status}: {message}"


def cause_of(error: BaseException) -> str:
    if isinstance(error, TimeoutError):
        return "it timed out"
    if isinstance(error, EOFError | aiohttp.ClientPayloadError):
        return "its reply broke off"
    return str(error) or type(error).__name__
