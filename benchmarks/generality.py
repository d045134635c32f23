"""Speed away from the headline cells: any batch, odd sizes, AVX2, sampling, and ten times the work."""

import itertools
import os
import statistics
from unittest.mock import patch

from harness import MEDIUM, SMALL, Targets, command, in_fresh_process, main, on_lamina, random_prompts, take_turns

import lamina

BATCHES = (1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 13, 16, 17, 18, 19, 24, 25, 32, 33, 48, 64)
LENGTHS = (96, 97, 127, 128, 129, 191, 193, 511, 513)
CLIFF = 1.15  # More work may lower the rate by no more than the noise does.


def worst_drop(rates: list[float]) -> float:
    return max(before / after for before, after in itertools.pairwise(rates))


def batches(targets: Targets) -> None:
    for quant in ("none", "int8", "fp8", "int4", "nvfp4"):
        engine = lamina.load(SMALL, quant=quant, max_batch_size=max(BATCHES), max_cache_len=32)
        turns = {f"{quant}, batch {rows}": on_lamina(engine, random_prompts(rows, 1), 5) for rows in BATCHES}
        rates = [rows / times.step for rows, times in zip(BATCHES, take_turns(turns, rounds=7).values(), strict=True)]
        targets.at_most(
            f"{quant}: decode's largest drop in tokens/s, from a batch to the next", worst_drop(rates), CLIFF
        )


def lengths(targets: Targets) -> None:
    engine = lamina.load(SMALL, max_cache_len=max(LENGTHS) + 1)
    times = take_turns({f"{length} in": on_lamina(engine, random_prompts(1, length), 1) for length in LENGTHS}, 5)
    rates = [length / times[f"{length} in"].prefill for length in LENGTHS]
    targets.at_most("prefill's largest drop in tokens/s, from a length to the next", worst_drop(rates), CLIFF)


def avx2(targets: Targets) -> None:
    with patch.dict(os.environ, LAMINA_ISA="avx2"):
        metrics = command("bench", MEDIUM, "--output-length", 48)["cells"][0]["metrics"]
    targets.at_least("decode on AVX2, share of the bandwidth limit", metrics["decode_limit_share"], 0.75)


def sampling(targets: Targets) -> None:
    """The cost is small beside the noise, so each sampled run is held against the greedy one beside it."""
    engine, prompt = lamina.load(SMALL, max_cache_len=64), ["Once upon a time, in a town by the sea,"]
    greedy = on_lamina(engine, prompt, 8)
    for name, top_k in {"top-p after the default top-k": 50, "top-p over the whole vocabulary": 0}.items():
        options = {"do_sample": True, "top_p": 0.9, "top_k": top_k, "batch_invariant": False}
        runs = [on_lamina(engine, prompt, 8, seed=seed, **options) for seed in range(61)]
        targets.at_most(f"{name}, over greedy", statistics.median(run().step / greedy().step for run in runs), 1.05)


def scaling(targets: Targets) -> None:
    """A time's growth is divided by that of the limit, and memory's growth by that of the cache."""
    usual = {"batch_size": 1, "input_length": 128, "output_length": 32}
    for name, phase in {"input_length": "prefill", "output_length": "decode", "batch_size": "prefill"}.items():
        flags = [f"--{own}={size}" for own, size in (usual | {name: f"{usual[name]},{10 * usual[name]}"}).items()]
        small, large = (cell["metrics"] for cell in command("bench", SMALL, *flags, "--num-iterations=3")["cells"])
        share = f"{phase}_limit_share"
        targets.at_most(f"ten times the {name}: time, over the limit's", small[share] / large[share], CLIFF)
        before, after = (in_fresh_process(SMALL, **usual | {name: n * usual[name]})["peak_bytes"] for n in (1, 10))
        beside_cache = (after - large["cache_bytes"]) / (before - small["cache_bytes"])
        targets.at_most(f"ten times the {name}: peak memory beside the cache", beside_cache, CLIFF)


if __name__ == "__main__":
    main(batches, lengths, avx2, sampling, scaling)
