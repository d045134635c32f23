"""Whether memory stays flat over ten thousand mixed calls on one engine, on a tiny model so that a leak stands out."""

import gc
import random
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
from harness import Targets, main

import lamina

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import ODD_SIZES, write_checkpoint

CALLS, EVERY = 10_000, 1_000
WARM_UP = 5_000  # Resident memory settles by a few MiB over the first thousands of calls.
MIB = 2**20
OPTIONS: list[dict[str, object]] = [
    {},
    {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.2},
    {"do_sample": True, "num_return_sequences": 2},
    {"num_beams": 2},
    {"prompt_lookup_num_tokens": 3},
    {"stop_strings": ["a"], "output_logits": True},
    {"bucket_size": 8},
    {"static_shapes": False},
    {"reuse_cache": False},
    {"limit_graphs": False},
    {"clear_graphs_cache": True},
    {"prefill_chunk_size": 5},
]


def calls_on(engine: lamina.Engine, chance: random.Random) -> list[Callable[[], object]]:
    # Few words, because the tokenizer keeps the first 10,000 that it meets, which would look like a leak.
    words = ["".join(chance.choices("abcdéfg", k=chance.randint(1, 7))) for _ in range(100)]

    def text() -> str:
        return " ".join(chance.choices(words, k=chance.randint(1, 8)))

    def generate() -> None:
        prompts = [text() for _ in range(chance.randint(1, 4))]
        engine.generate(prompts, max_new_tokens=chance.randint(1, 6), **chance.choice(OPTIONS))

    def refused() -> None:
        with suppress(lamina.LaminaError):
            engine.generate([[ODD_SIZES["vocab_size"]]])

    return [
        *[generate] * 5,
        lambda: engine.chat([{"role": "user", "content": text()}], max_new_tokens=4),
        lambda: list(engine.stream(text(), max_new_tokens=4)),
        lambda: next(engine.stream(text(), max_new_tokens=8), None),  # abandoned
        lambda: engine.logits(list(text().encode())),
        refused,
    ]


def reading(done: int) -> tuple[float, int, int]:
    gc.collect()
    process = psutil.Process()
    resident, objects = process.memory_info().rss / MIB, len(gc.get_objects())
    handles = process.num_threads() + process.num_fds()
    print(f"    {done:,} calls: {resident:.1f} MiB, {objects:,} objects, {handles} threads and files", flush=True)
    return resident, objects, handles


def memory(targets: Targets) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(folder, tokenizer=True, **ODD_SIZES)
        engine, chance, readings = lamina.load(folder), random.Random(0), {}
    calls = calls_on(engine, chance)
    for done in range(1, CALLS + 1):
        chance.choice(calls)()
        if done % EVERY == 0:
            readings[done] = reading(done)
    resident, objects, handles = (last - first for first, last in zip(readings[WARM_UP], readings[CALLS], strict=True))
    span = f"from call {WARM_UP:,} to call {CALLS:,}"
    targets.at_most(f"resident MiB gained {span}", resident, 1)
    targets.at_most(f"Python objects gained for each call {span}", objects / (CALLS - WARM_UP), 0.5)
    targets.at_most(f"threads and open files gained {span}", handles, 0)


if __name__ == "__main__":
    main(memory)
