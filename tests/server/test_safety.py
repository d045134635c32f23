"""Refusals, limits, and clients that misbehave."""

import json
import logging
import socket
import threading
from functools import reduce

import openai
import pytest
from serving import HELLO, serving, wait_for

import lamina
from lamina.server import limits

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
TOOL = {"type": "function", "function": {"name": "f"}}
CONTINUED = [*HELLO, {"role": "assistant", "content": "{"}]
LONG = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True}
FLOOD = LONG | {"stream": True, "logprobs": 20}  # It soon fills the buffers of a client that does not read.


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


def with_forced_tool(parameters):
    return {"tools": [TOOL | {"function": {"name": "f", "parameters": parameters}}], "tool_choice": "required"}


def with_part(**part):
    return {"messages": [{"role": "user", "content": [part]}]}


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (COMPLETIONS, {"best_of": 2}, "best_of"),
        (COMPLETIONS, {"suffix": "x"}, "suffix"),
        (COMPLETIONS, {"temprature": 1}, "temperature"),
        (COMPLETIONS, {"assistant_model": "a/b"}, "assistant_model"),
        (COMPLETIONS, {"temperature": "0"}, "temperature"),
        (COMPLETIONS, {"max_tokens": -1}, "max_tokens"),
        (COMPLETIONS, {"max_tokens": 5000}, "max_tokens"),
        (COMPLETIONS, {"prompt": None}, "prompt"),
        (COMPLETIONS, {"prompt": []}, "prompt"),
        (COMPLETIONS, {"prompt": [[]]}, "prompt"),
        (COMPLETIONS, {"prompt": [1, "a"]}, "prompt"),
        (COMPLETIONS, {"prompt": [263]}, "263"),
        (COMPLETIONS, {"prompt": [-1], "echo": True}, "-1"),
        (COMPLETIONS, {"prompt": [10**30]}, "prompt"),
        (COMPLETIONS, {"prompt": "a" * 10**6}, "context length"),
        (COMPLETIONS, {"logit_bias": {"a": 1}}, "logit_bias"),
        (COMPLETIONS, {"logit_bias": {"999": 1}}, "logit_bias"),
        (COMPLETIONS, {"n": limits.MAX_N + 1}, "n cannot"),
        (COMPLETIONS, {"n": limits.MAX_N, "prompt": ["a"] * 9}, "1,024"),
        (COMPLETIONS, {"n": limits.MAX_N, "prompt": ["a" * 4000] * 3}, "1,048,576"),
        (COMPLETIONS, {"stop": ["a"] * (limits.MAX_STOPS + 1)}, "stop"),
        (COMPLETIONS, {"min_tokens": 2, "stop": "a"}, "min_tokens"),
        (COMPLETIONS, {"min_tokens": 17}, "min_tokens"),
        (COMPLETIONS, {"stream_options": dict.fromkeys(range(limits.MAX_KEYS))}, "65,536"),
        (COMPLETIONS, {"logprobs": limits.MAX_TOP_LOGPROBS + 1}, "logprobs"),
        (CHAT, {"audio": {"voice": "alloy"}}, "audio"),
        (CHAT, {"web_search_options": {}}, "web_search_options"),
        (CHAT, {"reasoning_effort": "low"}, "reasoning_effort"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "wizard", "content": "a"}]}, "messages[0].role"),
        (CHAT, with_part(type="file", file={"filename": "config.json"}), "only text"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template"),
        (CHAT, {"tool_choice": "required"}, "no tools"),
        (CHAT, {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "g"}}}, "not among"),
        (CHAT, {"tools": [TOOL], "response_format": {"type": "json_object"}}, "response_format"),
        (CHAT, {"tools": [{"type": "custom", "custom": {}}]}, "tools[0].type"),
        (CHAT, with_forced_tool({"properties": {"a": {"type": "array", "uniqueItems": True}}}), "parameters of f"),
        (CHAT, with_forced_tool({"type": "integer"}), "parameters of f"),
        (CHAT, {"messages": CONTINUED, "response_format": {"type": "json_object"}}, "continued"),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"schema": {}, "required": []}}}, "required"),
        (CHAT, {"response_format": {"type": "yaml"}}, "response_format"),
        (CHAT, with_schema({"type": "nothing"}), "response_format"),
        (CHAT, with_schema({"description": "a" * limits.MAX_SCHEMA_CHARACTERS}), "131,072"),
        (CHAT, with_schema(reduce(lambda inner, _: {"items": inner}, range(limits.MAX_NESTING), {})), "nested"),
        ("/tokenize", {"prompt": "a", "messages": HELLO}, "either"),
        ("/detokenize", {"tokens": [-1]}, "from 0"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_field_is_refused_by_name(server, path, fields, named, stream):
    usual = {CHAT: {"messages": HELLO, "stream": stream}, COMPLETIONS: {"prompt": "a", "stream": stream}}
    error = server.json(path, usual.get(path, {}) | fields, status=400)["error"]
    assert (error.keys(), error["type"]) == ({"message", "type", "param", "code"}, "invalid_request_error")
    assert named in error["message"]
    assert len(error["message"]) < 500


@pytest.mark.parametrize(
    "content",
    [b"", b"{", b"[]", b"\xff\xfe{", b'{"prompt": "\\ud800"}', b'{"prompt": "a", "top_p": NaN}', b"[" * 10**5],
    ids=lambda content: repr(content[:20]),
)
def test_a_body_that_is_no_json_object_is_refused(server, content):
    assert "the body" in server.json(COMPLETIONS, content, status=400)["error"]["message"]


def test_a_body_over_the_limit_is_refused_before_it_is_read(server, monkeypatch):
    with server.send({}, missing_bytes=limits.MAX_BODY_BYTES) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    monkeypatch.setattr(limits, "MAX_BODY_BYTES", 100)
    assert server.request(COMPLETIONS, iter([b" " * 101])).status == 413  # In chunks it has no stated length.


def test_only_the_start_of_a_huge_prompt_is_tokenized(server, monkeypatch):
    lengths = []
    encode = server.engine.tokenizer.encode
    monkeypatch.setattr(
        server.engine.tokenizer, "encode", lambda text, **how: lengths.append(len(text)) or encode(text)
    )
    huge = "a b " * 10**5
    tools = [TOOL | {"function": {"name": "f", "description": huge}}]
    for path, body in [(CHAT, {"messages": HELLO, "tools": tools}), (COMPLETIONS, {"prompt": [huge] * 9})]:
        assert server.json(path, body, status=400)["error"]["code"] == "context_length_exceeded"
    assert 0 < sum(lengths) < len(huge) / 4


def test_a_body_that_never_ends_times_out(server, monkeypatch):
    monkeypatch.setattr(limits, "BODY_SECONDS", 0.05)
    with server.send({}, missing_bytes=1) as connection:
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_no_url_is_fetched_and_no_file_is_read(server, tmp_path):
    (tmp_path / "schema.json").write_text('{"const": 1}')
    with socket.create_server(("127.0.0.1", 0)) as bait:
        for url in (f"http://127.0.0.1:{bait.getsockname()[1]}/a.json", (tmp_path / "schema.json").as_uri()):
            image = with_part(type="image_url", image_url={"url": url})
            for fields in (with_schema({"$ref": url}), with_forced_tool({"$ref": url}), image):
                server.json(CHAT, {"messages": HELLO} | fields, status=400)
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()


def test_web_pages_get_nothing(server):
    page = {"Origin": "http://127.0.0.1:1"}
    preflight = server.request(COMPLETIONS, method="OPTIONS", **page, **{"Access-Control-Request-Method": "POST"})
    form = server.request(COMPLETIONS, {"prompt": "a"}, **page, **{"Content-Type": "text/plain"})
    page["Content-Type"] = "application/json"
    rebound = server.request(COMPLETIONS, {"prompt": "a"}, **page, Host="page.invalid")
    responses = [preflight, form, rebound, server.request(COMPLETIONS, {"prompt": "a"}, **page)]
    assert [response.status for response in responses] == [405, 415, 403, 200]
    assert not [name for response in responses for name in response.headers if "access-control" in name.lower()]


def test_every_route_but_health_needs_the_key(engine):
    routes = {CHAT: {"messages": HELLO, "max_tokens": 1}, COMPLETIONS: {"prompt": "a"}, "/tokenize": {"prompt": "a"}}
    routes |= {"/detokenize": {"tokens": [1]}, "/v1/models": None, "/v1/models/tiny": None, "/metrics": None}
    with serving(engine, api_key="secret") as server:
        assert server.request("/health").status == 200
        assert server.request("/health/../metrics").status == server.request("/nothing").status == 401
        for path, body in routes.items():
            assert server.request(path, body, Authorization="Bearer secret").status == 200
            for wrong in ("", "secret", "Bearer secre", "Bearer sécret", "Basic secret"):
                assert server.json(path, body, status=401, Authorization=wrong)["error"]["code"] == "invalid_api_key"
        with pytest.raises(openai.AuthenticationError):
            server.openai.with_options(api_key="wrong").models.list()


def test_a_full_server_says_429_until_there_is_room(engine):
    with serving(engine, max_requests=2) as server:
        with server.send(FLOOD), server.send(FLOOD):
            wait_for(lambda: server.metric("running_requests") == 2)
            with pytest.raises(openai.RateLimitError) as refusal:
                server.complete()
            assert refusal.value.response.headers["retry-after"] == "1"
            assert server.request("/health").status == 200
        server.wait_until_idle()
        assert server.complete().choices


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_ends_the_request(server, stream):
    may_go_on = threading.Event()
    lengths = []

    def held(ids, scores):
        lengths.append(ids.shape[1])
        assert may_go_on.wait(60)
        return scores

    server.options["logits_processor"] = held
    hung_up = server.metric("http_requests_total", status="499")
    with server.send(LONG | {"stream": stream}):
        wait_for(lambda: lengths)
        assert server.metric("cache_used_pages")
    wait_for(lambda: server.metric("http_requests_total", status="499") == hung_up + 1)
    may_go_on.set()
    server.wait_until_idle()
    assert len(lengths) < 100


def test_a_client_that_stops_reading_gives_up_its_slot_and_can_go_on(llama):
    body = FLOOD | {"max_tokens": 600, "seed": 1}
    with serving(lamina.load(llama.folder, max_batch_size=1)) as server, server.send(body) as stalled:
        wait_for(lambda: server.metric("running_requests"))
        expected = server.json(COMPLETIONS, body | {"stream": False})["choices"][0]["text"]
        assert server.metric("preemptions_total") == 1
        lines = iter(stalled.makefile("rb").readline, b"data: [DONE]\n")
        chunks = [json.loads(line[6:]) for line in lines if line.startswith(b"data: ")]
        assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == expected


def test_a_client_that_never_reads_is_hung_up_on(server, monkeypatch):
    monkeypatch.setattr(limits, "STALL_SECONDS", 0.1)
    before = server.metric("generated_tokens_total")
    with server.send(FLOOD):
        wait_for(lambda: server.metric("generated_tokens_total") > before)
        server.wait_until_idle()
    assert server.metric("generated_tokens_total") - before < 1000


@pytest.mark.parametrize("stream", [False, True])
def test_a_fault_reaches_the_client_and_the_log_without_the_prompt(server, caplog, stream):
    def fail(ids, scores):
        raise KeyError(server.engine.tokenizer.decode(ids[0]))

    server.options["logits_processor"] = fail
    with caplog.at_level(logging.INFO, "lamina"), pytest.raises(openai.APIError, match="failed with KeyError"):
        list(server.complete("private words", stream=stream))
    assert "KeyError" in caplog.text
    assert "private" not in caplog.text
