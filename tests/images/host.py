"""A web server on loopback, with a picture and some ways of misbehaving."""

import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from tests.images.pictures import file_of, picture

PICTURE = picture(7)


class ImageHost(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.paths = []
        self.released = threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def url(self, path):
        return f"http://{self.address}{path}"

    def __exit__(self, *_):
        self.released.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        path, _, query = self.path.partition("?")
        with suppress(ConnectionError):
            self._answer(path, unquote(query))

    def _answer(self, path, query):
        if path == "/held":
            self.server.released.wait(60)
        if path in ("/picture", "/held"):
            self._begin(200)
            self.wfile.write(file_of(PICTURE))
        elif path in ("/to", "/loop"):
            self._begin(302, ("location", query or "/loop"))
        elif path == "/declared":
            self._begin(200, ("content-length", str(2**40)))
        elif path == "/huge":
            self._begin(200)
            for _ in range(40):
                self.wfile.write(bytes(2**20))
        elif path == "/trickle":
            self.wfile.write(b"HTTP/1.0 200 OK\r\nx: ")
            while not self.server.released.wait(0.02):
                self.wfile.write(b"x")
        else:
            self._begin(404)

    def _begin(self, status, *headers):
        self.send_response(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()

    def log_message(self, *_):
        pass
