"""Servers in processes of their own, on a free loopback port."""

import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from typing import Any, NamedTuple

from clients.programs import LOOPBACK_ONLY, PROGRAMS
from prometheus_client.parser import text_string_to_metric_families

READY_LINE = re.compile(r"lamina: serving .* at (\S+)/v1$")
STOP_SECONDS = 30


class Server(NamedTuple):
    url: str  # without /v1
    pid: int

    def metrics(self) -> Counter[str]:
        """Lamina's, without their prefix. A count of requests has the first digit of their status after its name."""
        with closing(HTTPConnection(self.url.removeprefix("http://"), timeout=30)) as connection:
            connection.request("GET", "/metrics")
            families = text_string_to_metric_families(connection.getresponse().read().decode())
        values = Counter[str]()
        for sample in (sample for family in families for sample in family.samples):
            values[sample.name.removeprefix("lamina_") + sample.labels.get("status", "")[:1]] += int(sample.value)
        return values


@contextmanager
def lamina_server(model: str, *flags: str) -> Iterator[Server]:
    """Runs `lamina serve`, without an API key, from when it is ready until the block ends."""
    line = [sys.executable, "-m", "lamina", "serve", model, "--host", "127.0.0.1", "--port", "0", *flags]
    environment = {name: value for name, value in os.environ.items() if name != "LAMINA_API_KEY"}
    process = subprocess.Popen(line, stderr=subprocess.PIPE, text=True, env=environment)
    assert process.stderr is not None
    try:
        url = _wait_for_url(process.stderr)
        # A pipe that nobody reads would fill, and block the server.
        threading.Thread(target=shutil.copyfileobj, args=(process.stderr, sys.stderr, 1), daemon=True).start()
        yield Server(url, process.pid)
    finally:
        _stop(process)


@contextmanager
def transformers_server(model: str, *flags: str) -> Iterator[Server]:
    """Runs `transformers serve`, from the environment that `make test-clients` installs."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    line = [str(PROGRAMS / "transformers"), "serve", model, "--host", "127.0.0.1", "--port", str(port), *flags]
    quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen([*line, "--device", "cpu"], env=os.environ | LOOPBACK_ONLY, text=True, **quiet)
    try:
        while not _is_listening(port):
            if process.poll() is not None:
                raise RuntimeError("transformers serve ended before it was ready")
            time.sleep(0.5)
        yield Server(f"http://127.0.0.1:{port}", process.pid)
    finally:
        with suppress(subprocess.TimeoutExpired):
            _stop(process)


def _is_listening(port: int) -> bool:
    with socket.socket() as connection:
        return connection.connect_ex(("127.0.0.1", port)) == 0


def _wait_for_url(messages: Iterable[str]) -> str:
    for message in messages:
        if ready := READY_LINE.search(message):
            return ready[1]
        sys.stderr.write(message)
    raise RuntimeError("lamina serve ended before it was ready; its messages are above")


def _stop(process: subprocess.Popen[str]) -> None:
    process.terminate()
    try:
        process.wait(STOP_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
        raise
