"""What serving costs: 16 streaming clients against one offline call and `transformers serve`, and a JSON schema."""

import asyncio
import json
import random
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import aiohttp
from harness import MEDIUM, ROUNDS, Targets, main, on_lamina, random_prompts
from servers import Server, lamina_server, transformers_server

import lamina

CLIENTS = 16
WORDS = ["river", "stone", "market", "winter", "engine", "garden", "letter", "music", "window", "bridge", "cloud"]
TEMPLATE_TOKENS = 30  # SmolLM2's, around a user's message
CHANCE = random.Random(0)
BATCHING = ["--continuous-batching", "--cb-num-blocks", "64", "--cb-block-size", "256"]
PEER_SETTINGS = [
    ["--dtype", "bfloat16"],
    *([*BATCHING, "--dtype", dtype] for dtype in ("bfloat16", "float32")),
    *([*BATCHING, "--dtype", "bfloat16", "--cb-max-batch-tokens", tokens] for tokens in ("128", "256", "1024")),
    [*BATCHING, "--dtype", "bfloat16", "--cb-max-batch-tokens", "256", "--attn-implementation", "eager"],
    [*BATCHING, "--dtype", "bfloat16", "--cb-max-batch-tokens", "256", "--compile"],
]
LAMINA_FIELDS = {"ignore_eos": True}
PEER_FIELDS = {"generation_config": '{"eos_token_id": -1}'}
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["student", "teacher", "engineer"]},
        "about": {"type": "string"},
    },
    "required": ["name", "age", "role", "about"],
    "additionalProperties": False,
}
PEOPLE = {"type": "json_schema", "json_schema": {"schema": {"type": "array", "items": PERSON, "minItems": 20}}}


def conversations(length: int) -> list[list[dict[str, str]]]:
    """New ones each time, so that no cache holds more of them than the template's start."""
    texts = [" ".join(CHANCE.choices(WORDS, k=length - TEMPLATE_TOKENS)) for _ in range(CLIENTS)]
    return [[{"role": "user", "content": text}] for text in texts]


def offline(engine: lamina.Engine, length: int, new_tokens: int) -> float:
    """Generated tokens a second."""
    prompts = conversations(length)
    started = time.perf_counter()
    engine.chat(prompts, max_new_tokens=new_tokens, ignore_eos=True, do_sample=False)
    return CLIENTS * new_tokens / (time.perf_counter() - started)


def streamed(server: Server, fields: dict[str, Any], length: int, new_tokens: int) -> float:
    """The same, from the first request's sending to the last answer's end. The clients share the server's cores."""
    common = {"model": MEDIUM, "max_tokens": new_tokens, "temperature": 0, "stream": True}
    common |= {"stream_options": {"include_usage": True}, **fields}

    async def ask(session: aiohttp.ClientSession, messages: object) -> None:
        async with session.post("/v1/chat/completions", json=common | {"messages": messages}) as response:
            chunks = [json.loads(line[5:]) async for line in response.content if line.startswith(b"data: {")]
        if chunks[-1].get("usage", {}).get("completion_tokens") != new_tokens:
            raise RuntimeError(f"an answer did not have {new_tokens} tokens: {chunks[-1]}")

    async def ask_all() -> float:
        async with aiohttp.ClientSession(server.url, raise_for_status=True) as session:
            started = time.perf_counter()
            await asyncio.gather(*(ask(session, messages) for messages in conversations(length)))
            return CLIENTS * new_tokens / (time.perf_counter() - started)

    return asyncio.run(ask_all())


def median_ratio(measured: Callable[[], float], baseline: Callable[[], float], unit: str, rounds: int) -> float:
    """After a round to warm up. They take turns at going first."""
    pairs = [(measured(), baseline()) if turn % 2 else (baseline(), measured())[::-1] for turn in range(1 + rounds)][1:]
    first, second = map(statistics.median, zip(*pairs, strict=True))
    ratios = sorted(own / other for own, other in pairs)
    print(f"    {first:.4g} against {second:.4g} {unit}; the rounds range from {ratios[0]:.3f} to {ratios[-1]:.3f}")
    return statistics.median(ratios)


def against_offline(targets: Targets) -> None:
    engine = lamina.load(MEDIUM)
    with lamina_server(MEDIUM) as server:
        for lengths in ((128, 128), (40, 256), (512, 64)):
            served = partial(streamed, server, LAMINA_FIELDS, *lengths)
            ratio = median_ratio(served, partial(offline, engine, *lengths), "tokens/s", ROUNDS)
            targets.at_least("16 streams over one offline call, {} / {} tokens".format(*lengths), ratio, 0.9)


def against_transformers(targets: Targets) -> None:
    """A short trial chooses among the settings, and the best then takes turns with Lamina."""

    def trial(flags: list[str]) -> float:
        try:
            with transformers_server(MEDIUM, *flags) as server:
                rate = max(streamed(server, PEER_FIELDS, 128, 32) for _ in range(3))
        except (RuntimeError, TimeoutError, aiohttp.ClientError) as error:
            print(f"    {' '.join(flags)}: failed with {error!r:.200}", flush=True)
            return 0
        print(f"    {' '.join(flags)}: {rate:.1f} tokens/s", flush=True)
        return rate

    best = max(PEER_SETTINGS, key=trial)
    with ExitStack() as stack:
        ours = partial(streamed, stack.enter_context(lamina_server(MEDIUM)), LAMINA_FIELDS, 128, 128)
        theirs = partial(streamed, stack.enter_context(transformers_server(MEDIUM, *best)), PEER_FIELDS, 128, 128)
        ratio = median_ratio(ours, theirs, "tokens/s", rounds=5)
    targets.at_least(f"16 streams over transformers serve {' '.join(best)}, 128 / 128 tokens", ratio, 2)


def schema(targets: Targets) -> None:
    """Under the schema the model writes keys, numbers, choices and free strings."""
    engine = lamina.load(MEDIUM)
    request = engine.tokenizer.encode(engine.render_chat("List twenty people in JSON, and describe each.").text)

    def step_ms(rows: int, **options: Any) -> float:
        prompts = [own + request for own in random_prompts(rows, 1)]
        return 1000 * on_lamina(engine, prompts, 48, **options)().step

    for rows in (1, CLIENTS):
        ratio = median_ratio(partial(step_ms, rows, response_format=PEOPLE), partial(step_ms, rows), "ms", 4 * ROUNDS)
        targets.at_most(f"a schema's share of a step at batch {rows}, in percent", 100 * (ratio - 1), 5)


if __name__ == "__main__":
    main(against_offline, schema, against_transformers)
