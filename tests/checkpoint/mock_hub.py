"""The parts of the Hugging Face Hub that a download uses, on loopback."""

import hashlib
import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPO = "owner/model"


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}
        self.refs = {}
        self.token = None
        """If set, the files are gated behind it."""
        self.requests = []
        """Each one's method and path. A request for a part of a file has the method RANGE."""
        self.knows_ranges = True
        self.limits_rate = False
        """If set, each request is answered with 429 the first time that it is made."""
        self.range_bytes = 0
        self.user_agents = set()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def publish(self, files, ref="main"):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit] = files
        self.refs[ref] = commit
        return commit

    def downloads(self):
        return {
            path.split("/", 5)[5] for method, path in self.requests if method == "GET" and "/resolve/" in path
        }

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        asked = self.headers["Range"]
        hub.requests.append(("RANGE" if asked else self.command, path))
        hub.user_agents.add(self.headers["User-Agent"])
        if hub.limits_rate and hub.requests.count(hub.requests[-1]) == 1:
            return self.reply(429, {"Retry-After": "0"})
        if path.startswith(f"/api/models/{REPO}/revision/"):
            revision, name = path.split("/", 6)[6], None
        elif path.startswith(f"/{REPO}/resolve/"):
            revision, name = path.split("/", 5)[4:]
        else:
            return self.reply(404, {"X-Error-Code": "RepoNotFound"})
        commit = hub.refs.get(unquote(revision), revision)
        if (files := hub.commits.get(commit)) is None:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if name is None:
            info = {"id": REPO, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self.reply(200, {}, json.dumps(info).encode())
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        if name not in files:
            return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if asked and hub.knows_ranges:
            first, last = map(int, asked.removeprefix("bytes=").split("-"))
            part = files[name][first : last + 1]
            hub.range_bytes += len(part)
            place = f"bytes {first}-{first + len(part) - 1}/{len(files[name])}"
            return self.reply(206, {"Content-Range": place}, part)
        etag = hashlib.sha1(files[name]).hexdigest()
        return self.reply(200, {"X-Repo-Commit": commit, "ETag": f'"{etag}"'}, files[name])

    do_HEAD = do_GET

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # The client may have read all that it needs.
                self.wfile.write(body)

    def log_message(self, *args):
        pass
