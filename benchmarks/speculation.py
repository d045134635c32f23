"""What drafts gain where they can, and what they cost where they cannot."""

import statistics
from pydoc_data.topics import topics
from typing import Any

from harness import LARGE, SMALL, Targets, main, on_lamina, random_prompts, take_turns

import lamina

QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that tells whether a number is prime.",
    "Write a short email that asks my manager for Friday off.",
    "What are the differences between a list and a tuple in Python?",
    "Give me three tips for sleeping better.",
    "Tell me a story about a fox who learns to fish.",
]


def assistant(targets: Targets) -> None:
    engine = lamina.load(LARGE)

    def answer(question: str, **options: Any) -> tuple[list[int], float]:
        """The tokens, and the seconds after the first."""
        done = engine.chat([{"role": "user", "content": question}], max_new_tokens=64, reuse_prefix=False, **options)
        return done.token_ids, done.token_times[-1] - done.token_times[0]

    answer("Hello", assistant_model=SMALL)
    gains = []
    changed = 0
    for question in QUESTIONS:
        plain_tokens, plain_seconds = answer(question)
        tokens, seconds = answer(question, assistant_model=SMALL)
        changed += tokens != plain_tokens
        gains.append(plain_seconds / seconds)
        print(f"    {question} {gains[-1]:.2f}", flush=True)
    targets.at_least("the 1.7B with the 135M as its draft, times plain", statistics.harmonic_mean(gains), 1.7)
    targets.at_most("answers that differ", changed, 0)


def useless_assistant(targets: Targets) -> None:
    engine, prompts = lamina.load(SMALL), random_prompts(1, 16)
    ways = {"plain": {}, "drafted": {"assistant_model": lamina.load(SMALL, weights="random")}}
    plain, drafted = take_turns({way: on_lamina(engine, prompts, 128, **own) for way, own in ways.items()}, 5).values()
    targets.at_most("a draft of the same size that is never right, time over plain", drafted.step / plain.step, 1.1)


def prompt_lookup(targets: Targets) -> None:
    engine, passage = lamina.load(SMALL), " ".join(topics["truth"].split()[:48])
    tasks = {
        "copying": f"Text: {passage}\n\nThe same text again: {passage[:24]}",
        "free": "Once upon a time, in a small village",
    }
    gains = []
    for name, prompt in tasks.items():
        ways = {f"{name}, plain": {}, f"{name}, lookup": {"prompt_lookup_num_tokens": 10}}
        plain, lookup = take_turns(
            {way: on_lamina(engine, prompt, 56, **options) for way, options in ways.items()}, 15
        ).values()
        gains.append((plain.prefill + 55 * plain.step) / (lookup.prefill + 55 * lookup.step))
    targets.at_least("prompt lookup when copying, times plain", gains[0], 1.8)
    targets.at_most("prompt lookup when not, time over plain", 1 / gains[1], 1.1)


if __name__ == "__main__":
    main(assistant, useless_assistant, prompt_lookup)
