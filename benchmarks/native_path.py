"""The native path against its limit and against transformers, and its start-up."""

import statistics

import torch
from harness import (
    MEDIUM,
    SMALL,
    Targets,
    command,
    in_fresh_process,
    main,
    on_lamina,
    on_transformers,
    random_prompts,
    take_turns,
)
from transformers import AutoModelForCausalLM

import lamina


def against_transformers(targets: Targets) -> None:
    results = command("bench", MEDIUM, "--output-length", 48)
    print(f"    {results['machine']}")
    targets.at_least(
        "360M decode, share of the bandwidth limit", results["cells"][0]["metrics"]["decode_limit_share"], 0.7
    )
    prompts = random_prompts(1, 128)
    peers = {
        f"transformers {dtype}": on_transformers(AutoModelForCausalLM.from_pretrained(MEDIUM, dtype=dtype), prompts, 48)
        for dtype in (torch.float32, torch.bfloat16)
    }
    times = take_turns({"lamina": on_lamina(lamina.load(MEDIUM), prompts, 48)} | peers)
    own = times.pop("lamina")
    targets.at_least("360M decode, times transformers' best", min(t.step for t in times.values()) / own.step, 2.5)
    targets.at_least(
        "360M prefill, times transformers' best", min(t.prefill for t in times.values()) / own.prefill, 1.1
    )


def start_up(targets: Targets) -> None:
    runs = [in_fresh_process(SMALL, 1, 16, 32) for _ in range(5)]
    targets.at_most("135M, seconds from the imports to a token", statistics.median(r["first_token_s"] for r in runs), 2)
    for name, run in (("135M", runs[0]), ("360M", in_fresh_process(MEDIUM, 1, 128, 48))):
        allowed = 1.2 * run["weight_bytes"] + run["cache_bytes"] + 200e6
        targets.at_most(f"{name}, peak MB above the imports", run["peak_bytes"] / 1e6, round(allowed / 1e6))


if __name__ == "__main__":
    main(against_transformers, start_up)
