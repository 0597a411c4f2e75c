"""Real workers and fronts on loopback, and a link between them that a test can spoil."""

import socket
import socketserver
import sys
import threading
from contextlib import suppress

import yaml

from tests.support.server import Server

KEY = "a key that peers share"


def worker(model, role, *flags, key=KEY, **options):
    flags = (*flags, *(("--server_role", role) if role else ("--set", "cache_transceiver_config={}")))
    return Server(
        model, "--threads", 1, "--host", "127.0.0.1", *flags, env={"TAILRACE_PEER_KEY": key}, **options
    )


def group(*servers, **more):
    return {"num_instances": len(servers), "urls": [f"127.0.0.1:{each.port}" for each in servers], **more}


class Front(Server):
    def __init__(self, folder, context, generation, *flags, api_key=None, ready=True, **config):
        config = {"hostname": "127.0.0.1", "port": 0, "internal_request_auth_key": KEY} | config
        path = folder / "disagg_config.yaml"
        path.write_text(
            yaml.safe_dump(config | {"context_servers": context, "generation_servers": generation})
        )
        self.headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
        self._api_key = api_key or "none"
        self._launch([sys.executable, "-m", "tailrace", "disaggregated", "-c", path, *flags], None, ready)

    def refusal(self):
        assert self.process.wait(60) == 1
        assert "Traceback" not in self.log
        return self.log.splitlines()[-1]


class Link(socketserver.ThreadingTCPServer):
    """Passes bytes on. With `spoil` set, a reply with blocks is gathered, and its result sent instead."""

    daemon_threads = True

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Passage)
        self.target, self.port, self.spoil = target, self.server_address[1], None
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Passage(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.server.target.port)) as far:
            far.sendall(first := self.request.recv(65536))
            spoil = first.startswith(b"POST /kv/blocks") and self.server.spoil
            (forward := threading.Thread(target=_pump, args=(self.request, far), daemon=True)).start()
            if not spoil:
                return _pump(far, self.request)
            reply = b""
            while not reply.endswith(b"\r\n0\r\n\r\n") and (data := far.recv(65536)):
                reply += data
            if (spoilt := spoil(reply)) is None:
                forward.join(60)  # Silence, until the other end gives up.
            else:
                self.request.sendall(spoilt)


def _pump(source, target):
    with suppress(OSError):
        while data := source.recv(65536):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)
