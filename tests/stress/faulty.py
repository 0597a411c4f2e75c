"""A small server that is right in all but one way, and `tailrace stress` in this process."""

import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from tailrace.cli import main
from tests.support.server import wait_until

SHORT = ("--concurrency=2,3", "--num_requests=4", "--duration=0.3", "--output_mean=4", "--output_stdev=0")


def stress(folder, *arguments):
    """The exit code, and the JSON report if one was written."""
    report = folder / "report.json"
    with pytest.raises(SystemExit) as exit:
        main(["stress", f"--report_json={report}", "--overload_duration=0", *SHORT, *map(str, arguments)])
    return exit.value.code, json.loads(report.read_text()) if report.exists() else None


def results(report, result):
    return {name: check["detail"] for name, check in report["checks"].items() if check["result"] == result}


@contextmanager
def faulty(fault=None):
    """The fault begins with the fifth streamed request."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.fault, server.streams, server.scrapes, server.closing = fault, 0, 0, threading.Event()
        server.counting = threading.Lock()
        server.url = f"--url=127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def has(self, fault):
        return self.server.fault == fault and self.server.streams > 4

    def reply(self, text, status=200, kind="application/json"):
        with suppress(OSError):
            self.send_response(status)
            self.send_header("content-type", kind)
            self.send_header("retry-after", "0")
            self.end_headers()
            self.wfile.write(text.encode())

    def do_GET(self):
        if self.path == "/health":
            if self.has("silent health"):
                self.server.closing.wait()
            return self.reply("{}", 503 if self.has("health") else 200)
        if self.path == "/v1/models":
            return self.reply('{"data": [{"id": "m"}]}')
        self.server.scrapes += 1
        if self.server.fault == "json metrics":
            return self.reply('[{"gpuMemUsage": 1}]')
        values = {
            "process_resident_memory_bytes": 1e8 * (1 + self.has("memory") * self.server.scrapes / 20),
            "tailrace_kv_cache_blocks_in_use": int(self.has("leak")),
            "tailrace_requests_running": int(self.has("stuck request")),
            'tailrace_requests_finished_total{finish_reason="error"}': int(self.has("hidden error")),
        }
        self.reply("".join(f"{name} {value}\n" for name, value in values.items()), kind="text/plain")

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.server.fault == "full at the start":
            return self.reply("{}", 429)
        if not asked.get("stream"):
            score = float(np.nextafter(np.float32(-1), 0)) if self.has("probe") else -1.0
            return self.reply(
                json.dumps({"choices": [{"text": "a", "logprobs": {"token_logprobs": [score]}}]})
            )
        with self.server.counting:
            self.server.streams += 1
            # Never the first four, and of any two that start together only one.
            is_due = self.server.streams > 4 and self.server.streams % 2
            is_soaking = self.server.streams > 8
        time.sleep(0.005)
        if self.has("memory") and is_soaking:  # The soak lasts for enough readings, however slow they are.
            enough = self.server.scrapes + 20
            wait_until(lambda: self.server.scrapes > enough)
        if self.has("hang") and is_due:
            self.server.closing.wait()
        for fault, status in ("error", 500), ("full", 429):
            if self.has(fault) and is_due:
                return self.reply('{"error": {"message": "<script>oops</script>"}}', status)
        tokens = asked["max_tokens"] - (self.has("short reply") and is_due)
        usage = {"prompt_tokens": 1, "completion_tokens": tokens}
        events = [{"object": "text_completion", "choices": [{"text": "a"}]}] * tokens
        if not (self.has("cut stream") and is_due):
            events += [
                {"object": "text_completion", "choices": [{"finish_reason": "length"}], "usage": usage}
            ]
        self.reply("".join(f"data: {json.dumps(each)}\n\n" for each in events), kind="text/event-stream")
