"""`lamina serve` in processes of its own."""

import ipaddress
import json
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil
import pytest
import torch
from launching import ENVIRONMENT, launcher
from serving import Client, wait_for
from support import ODD_SIZES, byte_tokenizer, write_checkpoint

from lamina.server import listener

FLOOD = {"prompt": "private words", "max_tokens": 600, "ignore_eos": True, "stream": True, "logprobs": 20}


@contextmanager
def started(folder, *flags, ranks=1, **environment):
    start = launcher(ranks) if ranks > 1 else [sys.executable]
    words = [*start, "-m", "lamina", "serve", folder, "--port", "0", "--served-model-name", "tiny", *flags]
    how = {"env": ENVIRONMENT | environment, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with psutil.Popen(words, **how) as process:
        try:
            printed = ""
            while not (found := re.search(r"serving tiny at (\S+)/v1", printed)):
                line = process.stdout.readline()
                assert line, printed
                printed += line
            yield process, Client(found[1], environment.get("LAMINA_API_KEY"))
        finally:
            with suppress(psutil.NoSuchProcess):
                for own in [*process.children(), process]:
                    own.kill()


def is_listening(client):
    with socket.socket() as connection:
        return connection.connect_ex(client.address) == 0


def finish_after_a_signal(process, client, connection):
    """The answer is under way, and cannot end before it is read."""
    assert connection.recv(12) == b"HTTP/1.1 200"
    process.send_signal(signal.SIGTERM)
    wait_for(lambda: not is_listening(client))
    *chunks, last = [line[6:] for line in connection.makefile("rb") if line.startswith(b"data: ")]
    assert (len(chunks), last) == (600, b"[DONE]\n")
    assert json.loads(chunks[-1])["choices"][0]["finish_reason"] == "length"


def test_sigterm_lets_an_answer_finish_and_prompts_stay_out_of_the_log(llama):
    with started(llama.folder, "--max-cache-len", "700", "--quant", "int8") as (process, client):
        assert client.url.startswith("http://127.0.0.1:")
        assert client.json("/v1/models")["data"][0]["max_model_len"] == 700
        client.json("/v1/completions?private", {"prompt": "private words", "n": "private"}, status=400)
        with client.send(FLOOD) as connection:
            finish_after_a_signal(process, client, connection)
        assert process.communicate(timeout=60)[0] == ""
        assert process.returncode == 0


@pytest.fixture(scope="module")
def even(tmp_path_factory):
    folder = tmp_path_factory.mktemp("even")
    return folder, write_checkpoint(folder, tokenizer=True, **ODD_SIZES | {"intermediate_size": 64})


def test_two_ranks_answer_as_transformers_and_finish_on_sigterm(even):
    folder, model = even

    def ask(length):
        prompt = byte_tokenizer().encode("abc" * length)
        fields = {"temperature": 0, "max_tokens": 8, "extra_body": {"ignore_eos": True, "return_token_ids": True}}
        return prompt, client.complete(prompt, **fields).choices[0].token_ids

    with started(folder, "--dtype", "float32", "--kv-dtype", "float32", ranks=2) as (process, client):
        with client.send(FLOOD) as dropped, ThreadPoolExecutor(4) as pool:
            dropped.recv(1)
            client.json("/v1/completions", {"prompt": "a", "response_format": {"type": "regex", "regex": "("}}, 400)
            answers = list(pool.map(ask, range(1, 9)))
        for prompt, tokens in answers:
            assert tokens == model.generate(torch.tensor([prompt]), max_new_tokens=8)[0, len(prompt) :].tolist()
        client.wait_until_idle()
        with client.send(FLOOD) as connection:
            finish_after_a_signal(process, client, connection)
        assert "lamina: error" not in process.communicate(timeout=60)[0]


def test_a_lost_rank_stops_the_server(even):
    with started(even[0], ranks=2) as (process, client):
        (follower,) = [child for child in process.children() if child.environ().get("RANK") == "1"]
        with client.send(FLOOD) as connection:
            connection.recv(1)
            follower.kill()
            *_, last = [line[6:] for line in connection.makefile("rb") if line.startswith(b"data: ")]
        assert "lost one of its processes" in json.loads(last)["error"]["message"]
        process.communicate(timeout=60)
        assert process.returncode != 0


@pytest.mark.parametrize(("key", "warns"), [(None, True), ("secret\n", False)])
def test_it_warns_when_open_to_others_without_a_key(cli, llama, monkeypatch, key, warns):
    """Loopback poses as an address that others can reach."""
    served = []
    monkeypatch.setattr(ipaddress.IPv4Address, "is_loopback", False)
    monkeypatch.setattr(listener.Listener, "serve", lambda self, app, *_: served.append(app))
    monkeypatch.delenv("LAMINA_API_KEY", raising=False)
    if key:
        monkeypatch.setenv("LAMINA_API_KEY", key)
    assert ("anybody who can reach" in cli("serve", llama.folder, "--port", 0).err) == warns
    assert served[0].user_middleware[0].args[2] == (key and "secret")


def test_an_empty_key_and_a_port_in_use_are_refused_before_loading(cli):
    assert "API key is empty" in cli("serve", "nothing", "--api-key", "", status=2).err
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another --host or --port" in cli("serve", "nothing", "--port", taken.getsockname()[1], status=2).err
