"""Lamina's server on a thread of the tests' process, with the `openai` package and plain sockets as its clients."""

import http.client
import json
import socket
import threading
import time
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

import openai
from prometheus_client.parser import text_string_to_metric_families
from support import forcing

from lamina.server.app import create_app
from lamina.server.listener import Listener
from lamina.server.model import ServedModel

HELLO = [{"role": "user", "content": "Hello"}]


class Client:
    def __init__(self, url, api_key=None):
        self.url = url
        self.address = "127.0.0.1", urlsplit(url).port
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key=api_key or "none", max_retries=0, timeout=60)

    def complete(self, prompt="Hello", **fields):
        return self.openai.completions.create(model="tiny", prompt=prompt, **fields)

    def chat(self, messages=HELLO, **fields):
        return self.openai.chat.completions.create(model="tiny", messages=messages, **fields)

    def request(self, path, body=None, method=None, **headers):
        """Returns the response, with its `content` read."""
        content = json.dumps(body).encode() if isinstance(body, dict) else body
        with closing(http.client.HTTPConnection(*self.address, timeout=60)) as connection:
            connection.request(method or ("GET" if body is None else "POST"), path, content, headers)
            response = connection.getresponse()
            response.content = response.read()
        return response

    def json(self, path, body=None, status=200, **headers):
        response = self.request(path, body, **headers)
        assert response.status == status, response.content
        return json.loads(response.content)

    def send(self, body, missing_bytes=0):
        """A socket that has asked for a completion, and has read nothing."""
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(60)
        connection.connect(self.address)
        content = json.dumps(body).encode()
        length = len(content) + missing_bytes
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % length + content)
        return connection

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.request("/metrics").content.decode())
        samples = (sample for family in families for sample in family.samples if sample.name == f"lamina_{name}")
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def wait_until_idle(self):
        busy = "running_requests", "waiting_requests", "cache_used_pages", "http_requests_in_flight"
        wait_for(lambda: not any(map(self.metric, busy)))


class Server(Client):
    def __init__(self, url, api_key, engine):
        super().__init__(url, api_key)
        self.engine = engine
        self.options = {}  # the operator's

    def will_say(self, text):
        """The next answer is this text, as far as a grammar allows."""
        tokens = self.engine.tokenizer.encode(text + "<end>")
        self.options["logits_processor"] = forcing(tokens + tokens[-1:] * 4096)["logits_processor"]


@contextmanager
def serving(engine, api_key=None, max_requests=64):
    listener = Listener("127.0.0.1", 0)
    server = Server(listener.url, api_key, engine)
    app = create_app(ServedModel(engine, "tiny", server.options), api_key, max_requests)
    ready, stop = threading.Event(), threading.Event()
    thread = threading.Thread(target=listener.serve, args=[app, ready.set, stop], daemon=True)
    thread.start()
    assert ready.wait(60)
    try:
        with server.openai:
            yield server
    finally:
        stop.set()
        thread.join(60)
    assert not thread.is_alive()


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
