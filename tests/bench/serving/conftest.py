"""A server on loopback whose every answer a test scripts. It shares no code with Lamina's."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class Exchange(BaseHTTPRequestHandler):
    """One request. `number` counts from 0, the warm-up's included."""

    disable_nagle_algorithm = True

    def do_POST(self):
        self.arrival = time.perf_counter()
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.words = (self.body.get("prompt") or self.body["messages"][0]["content"]).split()
        with self.server.lock:
            self.number = len(self.server.seen)
            self.server.seen.append(self)
        self.server.script(self)

    def start(self, status=200, content_type="text/event-stream", **headers):
        self.send_response(status)
        for name, value in {"Content-Type": content_type, **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def refuse(self, status, message, **headers):
        self.start(status, "application/json", **headers)
        self.wfile.write(json.dumps({"error": {"message": message}}).encode())

    def event(self, **chunk):
        self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())

    def answer(self, first=0.0, gap=0.0, tokens=None, per_chunk=1, usage=True):
        tokens = tokens or self.body["max_tokens"]
        self.start()
        self.event(choices=[{"text": "", "delta": {"role": "assistant", "content": ""}}])
        for index in range(0, tokens, per_chunk):
            time.sleep(gap if index else first)
            self.event(choices=[{"text": "x"} if "prompt" in self.body else {"delta": {"reasoning_content": "x"}}])
        self.event(choices=[{"finish_reason": "length"}])
        if usage:
            counts = {"prompt_tokens": len(self.words) + 1, "completion_tokens": tokens}
            self.event(choices=[], usage=counts | {"prompt_tokens_details": {"cached_tokens": 3}})
        self.wfile.write(b"data: [DONE]\n\n")

    def log_message(self, *_):
        pass


class MockServer(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Exchange)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.script = Exchange.answer
        self.seen = []
        self.lock = threading.Lock()
        self.is_over = threading.Event()


@pytest.fixture
def server(monkeypatch):
    monkeypatch.delenv("LAMINA_API_KEY", raising=False)
    with MockServer() as mock:
        threading.Thread(target=mock.serve_forever, args=[0.01], daemon=True).start()
        yield mock
        mock.is_over.set()
        mock.shutdown()


@pytest.fixture
def bench(cli, server, tmp_path):
    """Runs at the mock, after one warm-up request. Returns the result file, and all that was printed."""

    def run(*words, rate=200, requests=6, url=None, status=0):
        load = "--request-rate", rate, "--num-requests", requests, "--warmup-requests", 1
        printed = cli("bench", "a/b", "--url", url or server.url, *load, *words, "--json", "out.json", status=status)
        path = tmp_path / "out.json"
        return json.loads(path.read_text()) if path.exists() else None, printed.out + printed.err

    return run
