"""The bytes behind a URL: those of a data URL, or of a file on a host that the operator has listed."""

import base64
import http.client
import socket
import threading
import time
from collections.abc import Collection
from contextlib import closing, suppress
from urllib.parse import SplitResult, quote, urljoin, urlsplit

from tailrace.service.images import limits
from tailrace.service.images.sources import ImageSource

_PORTS = {"http": 80, "https": 443}
_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {"accept": "image/png, image/jpeg, image/webp, image/gif", "user-agent": "tailrace"}


def read_url(source: ImageSource, hosts: Collection[str], deadline: float) -> bytes:
    """A download stops one byte past the limit on a file's size."""
    url: str = source.data
    if url[:5].lower() == "data:":
        return _decode(source, url)
    for hop in range(limits.MAX_REDIRECTS + 1):
        try:
            answer = _get(source, _checked(source, url, hosts, "redirects to" if hop else "has"), deadline)
        except (OSError, http.client.HTTPException, UnicodeError) as error:
            is_late = time.monotonic() >= deadline
            cause = f"downloads took over {limits.DOWNLOAD_SECONDS:g} s" if is_late else type(error).__name__
            raise source.error(f"could not be fetched: {cause}") from None
        if isinstance(answer, bytes):
            return answer
        try:
            url = urljoin(url, answer)
        except ValueError:
            raise source.error("redirects to a malformed URL") from None
    raise source.error(f"redirects over {limits.MAX_REDIRECTS} times")


def _decode(source: ImageSource, url: str) -> bytes:
    """The bytes tell the format: clients often name the wrong one."""
    head, comma, text = url.partition(",")
    if comma and head.lower().endswith(";base64"):
        with suppress(ValueError):
            data = text.encode().translate(None, b" \t\r\n")
            return base64.b64decode(data + b"=" * (-len(data) % 4), validate=True)
    raise source.error("is not valid base64, as in data:image/png;base64,iVBORw0K...")


def _checked(source: ImageSource, url: str, hosts: Collection[str], verb: str) -> SplitResult:
    try:
        parts = urlsplit(url)
        port = parts.port
    except ValueError:
        raise source.error(f"{verb} a malformed URL") from None
    if parts.scheme not in _PORTS or not parts.hostname:
        raise source.error(f"{verb} a URL that is not data:, http: or https:. Local files are never read")
    if "@" in parts.netloc:
        raise source.error(f"{verb} a URL with a user name, which is not supported")
    host = f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname
    usual = _PORTS[parts.scheme]
    names = [f"{host}:{port}"] if port not in (None, usual) else [host, f"{host}:{usual}"]
    if not any(name in hosts for name in names):
        raise source.error(
            f"{verb} a URL on {names[0][:100]!r}, which is not in allowed_image_hosts. Send a data URL"
        )
    return parts


def _get(source: ImageSource, url: SplitResult, deadline: float) -> bytes | str:
    """The body, or where it redirects to. No proxy is used."""
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
    target = quote((url.path or "/") + (f"?{url.query}" if url.query else ""), safe="%/:=&?+!$,;'@()*[]")
    with closing(kind(url.hostname or "", url.port or _PORTS[url.scheme], timeout=seconds)) as connection:
        connection.connect()
        # The socket's own timeout starts again with each byte, so a trickle would never meet it.
        alarm = threading.Timer(deadline - time.monotonic(), _cut, [connection.sock])
        alarm.daemon = True
        alarm.start()
        try:
            connection.request("GET", target, headers=_HEADERS)
            with connection.getresponse() as response:
                if response.status in _REDIRECTS and (location := response.getheader("location")):
                    return location
                if response.status != 200:
                    raise source.error(f"could not be fetched: its host answered {response.status}")
                if (response.length or 0) > limits.MAX_FILE_BYTES:
                    raise source.error(f"is over the limit of {limits.MAX_FILE_BYTES} bytes")
                body = response.read(limits.MAX_FILE_BYTES + 1)
        finally:
            alarm.cancel()
    if time.monotonic() >= deadline:
        raise TimeoutError
    return body


def _cut(connection: socket.socket) -> None:
    with suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)  # Beneath TLS, which a read is using.
