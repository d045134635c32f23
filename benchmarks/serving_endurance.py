"""Ten thousand mixed requests at `lamina serve`, a fifth of them dropped or malformed, on a tiny model."""

import asyncio
import json
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import psutil
from harness import Targets, main
from servers import Server, lamina_server

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import ODD_SIZES, write_checkpoint

REQUESTS, EVERY, CLIENTS = 10_000, 1_000, 32
WARM_UP = 5_000  # as in endurance.py
FLAGS = (
    "--max-batch-size",
    "16",
    "--max-cache-len",
    "1024",
    "--max-cache-tokens",
    "2048",
)  # Some queue or are preempted.
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"enum": ["x", "y"]}}, "required": ["a"]}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
FOR_BOTH: list[dict[str, Any]] = [
    {},
    {"n": 3},
    {"top_p": 0.8, "temperature": 0.7},
    {"temperature": 0},
    {"stop": ["a", "bc"]},
    {"frequency_penalty": 1, "logit_bias": {"5": 3}},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
]
FIELDS = {
    CHAT: [
        *FOR_BOTH,
        {"logprobs": True, "top_logprobs": 2},
        {"tools": TOOLS},
        {"tools": TOOLS, "tool_choice": "required"},
    ],
    COMPLETIONS: [*FOR_BOTH, {"echo": True, "logprobs": 1}, {"prompt": [[1, 2, 3], [4] * 70]}],
}
WRONG_VALUES = [-1, 10**30, 1e308, "", "x" * 2000, [], [[]], [None], {}, {"type": 1}, {"a": {"b": []}}, True]
BAD_FIELDS: list[dict[str, Any]] = [
    {"best_of": 2},
    {"n": 10**6},
    {"max_tokens": 5000},
    {"logit_bias": {"999": 1}},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": {"$ref": "#/nothing"}}}},
]


class Request(NamedTuple):
    kind: str  # seeded, unseeded, dropped or malformed
    path: str
    content: bytes
    patience: float | None = None  # seconds, after which its client hangs up


def make_requests(chance: random.Random) -> list[Request]:
    # Few words, because the tokenizer keeps the first 10,000 that it meets, which would look like a leak.
    words = ["".join(chance.choices("abcdéfg", k=chance.randint(1, 7))) for _ in range(100)]
    prefixes = ["", *(" ".join(chance.choices(words, k=25)) for _ in range(4))]

    def make(kind: str) -> Request:
        path = chance.choice([CHAT, COMPLETIONS])
        text = chance.choice(prefixes) + " ".join(chance.choices(words, k=chance.randint(1, 12)))
        body: dict[str, Any] = {"messages": [{"role": "user", "content": text}]} if path == CHAT else {"prompt": text}
        body |= {"max_tokens": chance.randint(1, 32), "stream": chance.random() < 0.5, "return_token_ids": True}
        body |= chance.choice(FIELDS[path])
        if kind == "seeded":
            body["seed"] = chance.getrandbits(32)
        if kind == "dropped":
            return Request(
                kind,
                path,
                json.dumps(body | {"max_tokens": 400, "ignore_eos": True}).encode(),
                chance.uniform(0.002, 0.2),
            )
        content = json.dumps(body).encode()
        if kind == "malformed":
            wrong = json.dumps(
                body | chance.choice(BAD_FIELDS) | {chance.choice(list(body)): chance.choice(WRONG_VALUES)}
            )
            content = chance.choice([content[: chance.randrange(len(content))], wrong.encode(), wrong.encode()])
        return Request(kind, path, content)

    kinds = (["seeded", "unseeded"] * 4 + ["dropped", "malformed"]) * (REQUESTS // 10)
    chance.shuffle(kinds)
    return list(map(make, kinds))


async def send(session: aiohttp.ClientSession, request: Request) -> tuple[object, object]:
    """The status, and each choice's tokens, text and logprobs."""
    with suppress(TimeoutError):
        async with asyncio.timeout(request.patience), session.post(request.path, data=request.content) as response:
            content = await response.read()
        if response.status != 200:
            return response.status, None
        lines = [line.removeprefix(b"data: ") for line in content.splitlines() if line not in (b"", b"data: [DONE]")]
        chunks = list(map(json.loads, lines))
        if "error" in chunks[-1]:
            return "error event", None
        choices = sorted((choice for chunk in chunks for choice in chunk["choices"]), key=lambda own: own["index"])
        parts = "index", "token_ids", "text", "logprobs", "finish_reason"
        return 200, [[choice.get(name) for name in parts] for choice in choices]
    return "hung up", None


async def send_all(server: Server, requests: list[Request], clients: int) -> list[tuple[object, object]]:
    turns = asyncio.Semaphore(clients)

    async def in_turn(request: Request) -> tuple[object, object]:
        async with turns:
            return await send(session, request)

    async with aiohttp.ClientSession(server.url) as session:
        return await asyncio.gather(*map(in_turn, requests))


def endurance(targets: Targets) -> None:
    requests = make_requests(random.Random(0))
    answers, resident, files, held = [], {}, {}, 0
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(folder, tokenizer=True, **ODD_SIZES)
        with lamina_server(folder, *FLAGS) as server:
            process = psutil.Process(server.pid)
            for done in range(EVERY, REQUESTS + 1, EVERY):
                answers += asyncio.run(send_all(server, requests[done - EVERY : done], CLIENTS))
                time.sleep(1)  # for the server to notice the last hang-ups
                metrics = server.metrics()
                held += metrics["cache_used_pages"] + metrics["running_requests"] + metrics["waiting_requests"]
                resident[done], files[done] = process.memory_info().rss / 2**20, process.num_fds()
                print(f"    {done:,} requests: {resident[done]:.1f} MiB, {files[done]} files", flush=True)
        seeded = [index for index, request in enumerate(requests) if request.kind == "seeded"]
        with lamina_server(folder, *FLAGS) as server:
            alone = asyncio.run(send_all(server, [requests[index] for index in seeded], clients=1))

    outcomes = Counter((request.kind, status) for request, (status, _) in zip(requests, answers, strict=True))
    print("   ", ", ".join(f"{count} {kind}: {status}" for (kind, status), count in outcomes.most_common()))
    print(f"    {metrics['preemptions_total']} preemptions, {metrics['prefix_cache_hit_tokens_total']:,} cached tokens")
    targets.at_most("answers with a 5xx status", metrics["http_requests_total5"], 0)
    failed = REQUESTS * 8 // 10 - outcomes["seeded", 200] - outcomes["unseeded", 200]
    targets.at_most("well-formed requests that failed", failed, 0)
    targets.at_most("pages and requests left after each thousand", held, 0)
    span = f"from request {WARM_UP:,} to {REQUESTS:,}"
    targets.at_most(f"resident memory gained {span}, in percent", 100 * (resident[REQUESTS] / resident[WARM_UP] - 1), 1)
    targets.at_most(f"open files gained {span}", files[REQUESTS] - files[WARM_UP], 0)
    different = sum(answers[index] != own for index, own in zip(seeded, alone, strict=True))
    targets.at_most(f"of {len(seeded):,} seeded answers, those that differ alone on a new server", different, 0)


if __name__ == "__main__":
    main(endurance)
