"""One engine under many callers: shared steps, shared prefixes, a stream's gaps, scheduling and batch invariance."""

import asyncio
import itertools
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from harness import MEDIUM, ROUNDS, Targets, main, on_lamina, random_prompts, take_turns

import lamina

VOCAB = range(100, 30000)
TOKENS = random.Random(0)
FIRST_TOKENS = itertools.cycle(VOCAB)


def new_prompt(length: int) -> list[int]:
    """One that is in no cache. Among thousands of random ones, some would share their first token."""
    return [next(FIRST_TOKENS), *TOKENS.choices(VOCAB, k=length - 1)]


def median_ratio(measured: Callable[[], object], baseline: Callable[[], object]) -> float:
    def seconds(run: Callable[[], object]) -> float:
        started = time.perf_counter()
        run()
        return time.perf_counter() - started

    pairs = [(seconds(measured), seconds(baseline)) for _ in range(1 + ROUNDS)][1:]
    print("    {:.2f} s against {:.2f} s".format(*map(statistics.median, zip(*pairs, strict=True))))
    return statistics.median(first / second for first, second in pairs)


def threads(targets: Targets) -> None:
    generate = partial(lamina.load(MEDIUM).generate, max_new_tokens=48, ignore_eos=True)

    def ratio(length: int) -> float:
        with ThreadPoolExecutor(8) as pool:
            return median_ratio(
                lambda: list(pool.map(generate, [new_prompt(length) for _ in range(8)])),
                lambda: generate([new_prompt(length) for _ in range(8)]),
            )

    for length in (16, 128):
        targets.at_most(f"8 threads over one call with 8, {length} / 48 tokens", ratio(length), 1.15)


def prefixes(targets: Targets) -> None:
    engine = lamina.load(MEDIUM)

    def run(count: int, new_tokens: int) -> None:
        shared = new_prompt(700)
        engine.generate([shared + new_prompt(12) for _ in range(count)], max_new_tokens=new_tokens, ignore_eos=True)

    for new_tokens in (1, 32):
        ratio = median_ratio(partial(run, 6, new_tokens), partial(run, 1, new_tokens))
        targets.at_most(f"6 prompts that share 700 tokens over one, {new_tokens} new", ratio, 1.5)


def longest_gap(engine: lamina.Engine) -> float:
    """In the stream's usual steps."""
    # Every token is a piece of its own, so that a gap between pieces is one between tokens.
    words = {"type": "regex", "regex": "[a-z ]{100000}"}
    with engine.stream(new_prompt(32), max_new_tokens=1000, response_format=words) as stream:
        before = [time.perf_counter() for _ in itertools.islice(stream, 30)]
        usual = statistics.median(later - earlier for earlier, later in itertools.pairwise(before))
        marks = before[-1:]
        with ThreadPoolExecutor(1) as pool:
            arrival = pool.submit(engine.generate, new_prompt(2000), max_new_tokens=1)
            while not arrival.done():
                next(stream)
                marks.append(time.perf_counter())
    longest = max(later - earlier for earlier, later in itertools.pairwise(marks))
    waited = arrival.result()[0].token_times[0]
    print(f"    step {1000 * usual:.1f} ms, longest gap {1000 * longest:.0f} ms, the prompt took {waited:.1f} s")
    return longest / usual


def gaps(targets: Targets) -> None:
    """Each round has a new engine, whose cache has to grow and whose steps have yet to be timed."""
    ratios = [longest_gap(lamina.load(MEDIUM)) for _ in range(ROUNDS)]
    what = f"a stream's longest gap in steps, while 2,000 tokens arrive (worst round {max(ratios):.1f})"
    targets.at_most(what, statistics.median(ratios), 6)


def scheduling_seconds(count: int, as_tasks: bool) -> float:
    """The processor time in the loop's `schedule`, for requests that all run at once."""
    engine = lamina.load(MEDIUM, max_batch_size=count, max_cache_len=16)
    loop = engine._core.loop
    schedule = loop.schedule
    seconds = []

    def timed() -> Any:
        started = time.thread_time()
        chunks = schedule()
        seconds.append(time.thread_time() - started)
        return chunks

    async def tasks() -> None:
        await asyncio.gather(*(engine.agenerate(prompt, max_new_tokens=4, ignore_eos=True) for prompt in prompts))

    loop.schedule = timed  # type: ignore[method-assign]
    prompts = [new_prompt(12) for _ in range(count)]
    if as_tasks:
        asyncio.run(tasks())
    else:
        engine.generate(prompts, max_new_tokens=4, ignore_eos=True)
    return sum(seconds)


def scheduling(targets: Targets) -> None:
    for as_tasks in (False, True):
        pairs = [(scheduling_seconds(200, as_tasks), scheduling_seconds(2000, as_tasks)) for _ in range(ROUNDS)]
        few, many = map(statistics.median, zip(*pairs, strict=True))
        how = "a task each" if as_tasks else "in one call"
        targets.at_most(f"scheduling 2,000 requests over 200, {how}, {many:.3f} s and {few:.4f} s", many / few, 12)


def invariance(_: Targets) -> None:
    engine = lamina.load(MEDIUM)
    for batch_size, length in [(1, 128), (16, 128), (1, 2048)]:
        prompts = random_prompts(batch_size, length)
        runs = {str(is_on): on_lamina(engine, prompts, 16, batch_invariant=is_on) for is_on in (False, True)}
        off, on = take_turns(runs, rounds=5).values()
        costs = f"prefill {on.prefill / off.prefill:.2f} times, step {on.step / off.step:.2f} times"
        print(f"       batch_invariant at batch {batch_size}, {length} tokens: {costs}")


if __name__ == "__main__":
    main(threads, prefixes, gaps, scheduling, invariance)
