"""The application that clients call: it passes each request to a generation server, and its reply back."""

import asyncio
import logging
import re
from urllib.parse import quote

import aiohttp
import msgspec
from yarl import URL

from tailrace.errors import TailraceError, UnavailableError
from tailrace.protocols import anthropic, openai
from tailrace.protocols.faults import as_told
from tailrace.protocols.http import (
    ClientLeftError,
    Exchange,
    HttpError,
    Message,
    Receive,
    Send,
    json_event,
    named_event,
)
from tailrace.server.app import send_error
from tailrace.server.disaggregated.calls import cause_of
from tailrace.server.disaggregated.groups import Group, Worker
from tailrace.server.disaggregated.options import Deployment
from tailrace.server.disaggregated.wire import REFERRAL_HEADER, PeerKey, Referral
from tailrace.server.sites import SitePolicy

logger = logging.getLogger(__name__)

# Metrics, which the chat page needs too, and model management are each worker's own.
_PASSED_ON = re.compile(r"/v1/.+|/(tokenize|detokenize|version)/?", re.DOTALL)
_RESPONSES_PATH = "/v1/responses"
_REQUEST_HEADERS = ("authorization", "x-api-key", "content-type")
# These describe one connection, or are set again.
_OWN_REPLY_HEADERS = (b"content-length", b"content-type", b"transfer-encoding", b"connection", b"date")


class FrontApp:
    def __init__(self, deployment: Deployment, session: aiohttp.ClientSession, sites: SitePolicy) -> None:
        self.open_exchanges = 0
        self.why_closed: str | None = "The workers are starting."
        self.context, self.generation = Group(deployment.context), Group(deployment.generation)
        self.key = PeerKey(deployment.key)
        self._relays: set[asyncio.Task[None]] = set()
        self._config, self._session, self._sites = deployment.config, session, sites

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send)
        self.open_exchanges += 1
        try:
            self._sites.check(exchange)
            await self._answer(exchange)
        except ClientLeftError:
            pass
        except Exception as error:
            await send_error(exchange, as_told(error))
        finally:
            self.open_exchanges -= 1

    def fail_open_requests(self) -> None:
        for relay in self._relays:
            relay.cancel()

    async def _answer(self, exchange: Exchange) -> None:
        is_probe = exchange.path.removesuffix("/") == "/health"
        if not (is_probe or _PASSED_ON.fullmatch(exchange.path)):
            message = f"There is no route {exchange.path[:200]!r} here. A worker may have it."
            raise HttpError(404, "not_found", message)
        if self.why_closed or not self.generation.up:
            raise UnavailableError(self.why_closed or "No generation server is up.")
        if is_probe:
            counts = {group.plan.name: len(group.up) for group in (self.context, self.generation)}
            return await exchange.reply_json({"status": "ok", **counts})
        relay = asyncio.create_task(self._pass_on(exchange, await exchange.read_body()))
        self._relays.add(relay)
        relay.add_done_callback(self._relays.discard)
        # Cancelling it closes the connection, which is how the worker learns that the client has left.
        with exchange.on_disconnect(relay.cancel):
            await asyncio.wait([relay])
        if relay.cancelled():
            raise ClientLeftError if exchange.client_left else UnavailableError("The server has shut down.")
        relay.result()

    async def _pass_on(self, exchange: Exchange, body: bytes) -> None:
        headers = {
            name: value.decode(errors="surrogateescape")
            for name in _REQUEST_HEADERS
            if (value := exchange.header(name.encode())) is not None
        }
        headers |= self._referral() if exchange.method == "POST" else {}
        target = quote(exchange.path) + (f"?{exchange.query.decode('latin-1')}" if exchange.query else "")
        method = "GET" if exchange.method == "HEAD" else exchange.method  # Our listener drops the body.
        workers, retries = self.generation.choose(), self._config.max_retries
        failure = HttpError(503, "unavailable", "No generation server is up.")
        for worker in workers:
            url = URL(f"http://{worker.address}{target}", encoded=True)  # Or "/v1/.." would be resolved.
            try:
                async with self._session.request(
                    method, url, data=body or None, headers=headers, allow_redirects=False
                ) as response:
                    if response.content_type == "text/event-stream":
                        return await _relay_stream(exchange, response)
                    reply = await response.read()
            except (aiohttp.ClientError, OSError) as error:
                failure = _failure_of(worker, error)
                if exchange.error_events or failure.status == 504 or not retries:
                    raise failure from None
                retries -= 1
                continue
            if worker is not workers[-1]:
                if _is_stored_elsewhere(exchange, response.status, reply):
                    continue
                if response.status in (429, 503) and retries:
                    retries -= 1
                    continue
            content_type = response.headers.get("content-type", "application/json").encode()
            return await exchange.reply(reply, content_type, response.status, _passed_headers(response))
        raise failure

    def _referral(self) -> dict[str, str]:
        servers = [each.address for each in self.context.choose()[: 1 + self._config.max_retries]]
        local_length = self._config.conditional_disagg_config.max_local_prefill_length
        note = msgspec.json.encode(Referral(servers, local_length))
        return {REFERRAL_HEADER: note.decode(), **self.key.headers(REFERRAL_HEADER, note)}


async def _relay_stream(exchange: Exchange, response: aiohttp.ClientResponse) -> None:
    """Whole events only, so that an error can follow any of them."""

    def error_events(error: TailraceError) -> bytes:
        if exchange.path.startswith(anthropic.PATH):
            return named_event(anthropic.error_body(error))
        body = openai.error_body(error)
        if exchange.path.startswith(_RESPONSES_PATH):
            return named_event({**body["error"], "type": "error", **body})
        return json_event(body) + b"data: [DONE]\n\n"

    await exchange.start_events(error_events)
    unfinished = b""
    async for data in response.content.iter_any():
        events, end, unfinished = (unfinished + data).rpartition(b"\n\n")
        if end:
            await exchange.send_events(events + end, last=False)
    await exchange.send_events(unfinished, last=True)


def _failure_of(worker: Worker, error: Exception) -> HttpError:
    """The client is not told the worker's address."""
    if isinstance(error, aiohttp.SocketTimeoutError):
        return HttpError(504, "timeout", "The generation server was silent for longer than request_timeout.")
    # Any other failure may be the request's own doing, and must not take the worker from other clients.
    if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
        worker.note(cause_of(error))
    else:
        logger.warning("A request to %s failed: %.500a", worker.address, cause_of(error))
    return HttpError(502, "worker_failed", "The generation server has failed. Try again.")


def _is_stored_elsewhere(exchange: Exchange, status: int, reply: bytes) -> bool:
    """A response is kept by the worker that made it."""
    is_missing = status == 404 or (status == 400 and b'"previous_response_not_found"' in reply)
    return is_missing and exchange.path.startswith(_RESPONSES_PATH)


def _passed_headers(response: aiohttp.ClientResponse) -> list[tuple[bytes, bytes]]:
    return [(name, value) for name, value in response.raw_headers if name.lower() not in _OWN_REPLY_HEADERS]
