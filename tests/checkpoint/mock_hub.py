"""The parts of the Hugging Face Hub that a download uses, on loopback."""

import hashlib
import json
import threading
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
        hub.requests.append((self.command, path))
        hub.user_agents.add(self.headers["User-Agent"])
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
        etag = hashlib.sha1(files[name]).hexdigest()
        return self.reply(200, {"X-Repo-Commit": commit, "ETag": f'"{etag}"'}, files[name])

    do_HEAD = do_GET

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass
