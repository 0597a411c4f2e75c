"""Takes the port, before anything slow is done."""

import errno
import ipaddress
import os
import resource
import socket
from contextlib import ExitStack, suppress

from tailrace.errors import ConfigError

BACKLOG = 4096

_OPEN_FILES_WANTED = 65536
# Or the kernel takes megabytes for each client that does not read, and we encode every token for it.
_MOST_UNSENT_BYTES = 2**15
# "localhost" often names ::1 in containers that have no IPv6.
_NOT_ON_THIS_MACHINE = (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)


def listen(host: str, port: int, flag: str = "--port", host_flag: str = "--host") -> list[socket.socket]:
    """One socket for each address of `host`, all on one port. Early clients wait in the backlog."""
    _allow_many_connections()
    try:
        return _bind_all(host.removeprefix("[").removesuffix("]"), port)
    except (OSError, UnicodeError) as error:
        code = getattr(error, "errno", None) or 0
        cause = os.strerror(code).lower() if code > 0 else "no such host"
        raise ConfigError(f"Cannot listen on {host}:{port}: {cause}. See {host_flag} and {flag}.") from None


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"[{host}]:{port}" if listener.family == socket.AF_INET6 else f"{host}:{port}"


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def _bind_all(host: str, port: int) -> list[socket.socket]:
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    addresses = sorted({(family, address) for family, *_, address in found})
    listeners: list[socket.socket] = []
    with ExitStack() as close_on_error:
        for position, (family, address) in enumerate(addresses, start=1):
            try:
                listener = socket.create_server(
                    (address[0], port, *address[2:]), family=family, backlog=BACKLOG
                )
            except OSError as error:
                if error.errno in _NOT_ON_THIS_MACHINE and (listeners or position < len(addresses)):
                    continue
                raise
            listeners.append(close_on_error.enter_context(listener))
            if hasattr(socket, "TCP_NOTSENT_LOWAT"):  # Connections inherit it.
                with suppress(OSError):
                    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _MOST_UNSENT_BYTES)
            port = listener.getsockname()[1]
        close_on_error.pop_all()
    return listeners


def _allow_many_connections() -> None:
    """The usual limit of 1024 open files is less than the queue holds."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES_WANTED if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES_WANTED)
    if 0 <= soft < wanted:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
