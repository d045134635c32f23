"""guidellm must get every answer, at the lengths that it asks for."""

import json
import tempfile
from pathlib import Path
from typing import Any

from harness import SMALL, Targets
from servers import Server, lamina_server
from transformers import AutoTokenizer

from clients.programs import run_client

REQUESTS = 12
STREAMS = 4
PROMPT_TOKENS = 64
OUTPUT_TOKENS = 16


def send_requests(server: Server, route: str) -> dict[str, list[dict[str, Any]]]:
    """guidellm's record of each request, by outcome."""
    words = ["run", "--backend", f"kind=openai_http,target={server.url},request_format={route}"]
    words += ["--profile", f"kind=concurrent,streams={STREAMS}"]
    words += ["--data", f"kind=synthetic_text,prompt_tokens={PROMPT_TOKENS},output_tokens={OUTPUT_TOKENS}"]
    words += ["--constraint", f"kind=max_requests,count={REQUESTS}", "--constraint", "kind=max_duration,seconds=120"]
    words += ["--output", "kind=json,path=guidellm.json"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run_client("guidellm", *words, cwd=folder, scratch=folder)
        [benchmark] = json.loads((folder / "guidellm.json").read_bytes())["benchmarks"]
    return benchmark["requests"]


def template_tokens() -> int:
    """What the chat template adds to one message."""
    tokenizer = AutoTokenizer.from_pretrained(SMALL)
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "a"}], add_generation_prompt=True)
    return len(chat["input_ids"]) - 1


def check_route(targets: Targets, server: Server, route: str, prompt_tokens: int) -> None:
    # Where an answer has no usage, guidellm reports the counts that it asked for. So the server's own are checked too.
    expected = {"prompt_tokens": prompt_tokens, "output_tokens": OUTPUT_TOKENS}
    counters = {"prompt_tokens": "prompt_tokens_total", "output_tokens": "generated_tokens_total"}
    before = server.metrics()
    requests = send_requests(server, route)
    added = server.metrics() - before
    for request in requests["errored"]:
        print(f"    {request['request_args']}: {request['info']['error']}")
    outcomes = {outcome: len(requests[outcome]) for outcome in ("successful", "errored", "incomplete")}
    targets.holds(f"{route}: {outcomes}", outcomes == {"successful": REQUESTS, "errored": 0, "incomplete": 0})
    for field, count in expected.items():
        reported = {request[field] for request in requests["successful"]}
        counted = added[counters[field]]
        what = f"{route}: {field} is {count}: guidellm has {reported}, the server {counted:g} in all"
        targets.holds(what, reported == {count} and counted == REQUESTS * count)


def guidellm(targets: Targets) -> None:
    with lamina_server(SMALL) as server:
        check_route(targets, server, "/v1/completions", PROMPT_TOKENS)
        check_route(targets, server, "/v1/chat/completions", PROMPT_TOKENS + template_tokens())
