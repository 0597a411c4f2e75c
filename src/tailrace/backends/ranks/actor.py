"""A rank inside a Ray worker. The engine's process imports this too, so torch comes only once it runs."""

import fcntl
import os
import socket
import struct
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import ray

from tailrace.backends.ranks.crew import Failure

if TYPE_CHECKING:
    from torch.distributed import Store  # type: ignore[attr-defined]

_GET_INTERFACE_ADDRESS = 0x8915  # SIOCGIFADDR


class RankActor:
    def __init__(self) -> None:
        self._store: Store | None = None
        self._failure: Failure | None = None

    def node(self) -> str:
        return str(ray.get_runtime_context().get_node_id())

    def pulse(self) -> None:
        """Fails if the actor is dead."""

    def host_meeting(self, ranks: int) -> tuple[str, int]:
        """Listens only on the address that Ray knows this node by. torch's own socket would take them all."""
        from torch.distributed import TCPStore  # type: ignore[attr-defined]

        listener = socket.create_server((address := _node_address(), 0))
        port = listener.getsockname()[1]
        self._store = TCPStore(
            address, port, ranks, True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return address, port

    def become(self, number: int, address: str, port: int) -> None:
        from torch.distributed import TCPStore  # type: ignore[attr-defined]

        from tailrace.backends.ranks.rank import Rank

        # Left alone, gloo goes by the host's name, which often stands for loopback.
        if interface := _interface_of(_node_address()):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        self._rank = Rank(
            number, lambda ranks: self._store or TCPStore(address, port, ranks), shares_gpus=False
        )

    def obey(self, call: bytes) -> Any:
        """Nobody waits for some calls, so a failure is also the answer to all that follow."""
        if self._failure is None and isinstance(answer := self._rank.obey(call), Failure):
            self._failure = answer
        return self._failure or answer


def _node_address() -> str:
    return str(ray.util.get_node_ip_address())


def _interface_of(address: str) -> str | None:
    if address.startswith("127."):
        return "lo"
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # It has no IPv4 address.
                entry = fcntl.ioctl(probe, _GET_INTERFACE_ADDRESS, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(entry[20:24]) == address:
                    return name
    return None
