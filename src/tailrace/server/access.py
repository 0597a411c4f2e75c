"""Who may call the server: the API key, and the checks of Origin and Host with CORS.

Any page can make a browser send a POST, so leaving out the CORS headers is not enough: Origin is
checked. A page can also point its own name at 127.0.0.1, and then only Host gives it away.
"""

import hashlib
import hmac
import re
from collections.abc import Set

from tailrace.protocols.http import Exchange, HttpError

WRONG_KEY = "The API key is missing or wrong. Send 'Authorization: Bearer KEY' or 'x-api-key: KEY'."

# Addresses, and names that nobody's DNS server can answer for.
_SAFE_HOST = re.compile(r"[0-9.]+|\[[0-9a-f:.]+\]|(.+\.)?localhost\.?|host\.(docker|containers)\.internal")
_PREFLIGHT_HEADERS = [
    (b"access-control-allow-methods", b"GET, POST, DELETE"),
    (b"access-control-allow-headers", b"authorization, *"),  # The star leaves out this one.
    (b"access-control-allow-private-network", b"true"),
    (b"access-control-max-age", b"600"),
]


class ApiKey:
    def __init__(self, key: str) -> None:
        # A Secret made from a file ends in a newline, which no header can carry.
        self._digest = _digest(key.encode(errors="surrogateescape").strip())

    def admits(self, authorization: bytes | None, x_api_key: bytes | None) -> bool:
        scheme, _, token = (authorization or b"").partition(b" ")
        keys = token if scheme.lower() == b"bearer" else None, x_api_key
        return any(key and hmac.compare_digest(_digest(key.strip()), self._digest) for key in keys)


def _digest(key: bytes) -> bytes:
    """Digests have one length, so comparing them tells nothing of the key's."""
    return hashlib.sha256(key).digest()


class OriginPolicy:
    """A server that other machines can reach checks each header only once it is given a list for it."""

    def __init__(self, origins: Set[str], hosts: Set[str], own_host: str, is_loopback: bool) -> None:
        self._origins = origins
        self._hosts = {*hosts, own_host.lower()}
        self._checks_host = (is_loopback or bool(hosts)) and "*" not in hosts
        self._checks_origin = is_loopback or bool(origins)

    def check(self, exchange: Exchange) -> None:
        """Refuses the request, or adds the CORS headers that its reply needs."""
        host = _text(exchange.header(b"host"))
        if self._checks_host and host:  # Browsers always send one.
            self._check_host(host)
        if self._origins:
            exchange.reply_headers.append((b"vary", b"origin"))
        origin = _text(exchange.header(b"origin"))
        if not origin:
            return
        if "*" in self._origins or origin in self._origins:
            exchange.reply_headers += [
                (b"access-control-allow-origin", b"*" if "*" in self._origins else origin.encode()),
                (b"access-control-expose-headers", b"retry-after"),
            ]
        elif is_preflight(exchange) or (self._checks_origin and not _is_own_page(origin, host)):
            message = f"Pages from {origin[:200]!r} may not use this server. See --allowed_origins."
            raise HttpError(403, "origin_not_allowed", message)

    def _check_host(self, host: str) -> None:
        name, colon, port = host.rpartition(":")
        name = name if colon and port.isdigit() else host
        if name not in self._hosts and not _SAFE_HOST.fullmatch(name):
            message = f"This server does not answer to the name {name[:200]!r}. See --allowed_hosts."
            raise HttpError(403, "host_not_allowed", message)


def is_preflight(exchange: Exchange) -> bool:
    return exchange.method == "OPTIONS" and exchange.header(b"access-control-request-method") is not None


async def answer_preflight(exchange: Exchange) -> None:
    await exchange.reply(b"", b"text/plain", headers=_PREFLIGHT_HEADERS)


def _is_own_page(origin: str, host: str) -> bool:
    return origin in (f"http://{host}", f"https://{host}")


def _text(header: bytes | None) -> str:
    return "" if header is None else header.decode("latin-1").lower()
