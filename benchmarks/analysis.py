"""Can the profile, a slice, a plan and a comparison be trusted?"""

import json
import statistics
import tempfile
from itertools import pairwise
from pathlib import Path
from typing import Any

from harness import MEDIUM, SMALL, Targets, command, in_fresh_process, main

from lamina.bench.compare import compare
from lamina.bench.results import Results
from lamina.cli.compare import DEFAULT_THRESHOLD

LAYERS = [14, 15]


def profile(targets: Targets) -> None:
    [cell] = command("bench", MEDIUM, "--profile", "--num-iterations", 30, "--output-length", 16)["cells"]
    for phase, metric in (("prefill", "prefill_time_ms"), ("decode", "time_between_output_tokens_ms")):
        rows = sum(row["time_us"] for row in cell["profile"][phase]) / 1000
        targets.within(f"{phase}, a profile's rows over the unprofiled step", rows / cell["metrics"][metric], 0.05)


def slices(targets: Targets) -> None:
    ratios: dict[str, list[float]] = {"prefill": [], "decode": []}
    for _ in range(5):
        [whole] = command("bench", MEDIUM, "--profile", "--output-length", 16)["cells"]
        for phase, run_type in (("decode", "GEN"), ("prefill", "CTX")):
            [cell] = command("layers", MEDIUM, "--layer-indices", LAYERS, "--run-type", run_type, "--run-times", 200)[
                "cells"
            ]
            own, theirs = (
                sum(r["time_us"] for r in c["profile"][phase] if r["layer"] in LAYERS) for c in (cell, whole)
            )
            ratios[phase].append(own / theirs)
    for phase, own in ratios.items():
        print(f"    {phase}: {' '.join(f'{ratio:.2f}' for ratio in own)}")
        targets.within(f"{phase}, a slice over the same layers in the whole model", statistics.median(own), 0.1)


def plan(targets: Targets) -> None:
    for batch in (1, 8):
        shape = "--batch-size", batch, "--input-length", 512, "--output-length", 8
        planned = command("plan", MEDIUM, *shape)["cells"][0]["metrics"]["total_bytes"]
        allocated = (
            1e9 * command("bench", MEDIUM, *shape, "--num-iterations", 1)["cells"][0]["metrics"]["peak_memory_gb"]
        )
        targets.within(f"batch {batch}, the plan over bench's peak", planned / allocated, 0.1)
        resident = in_fresh_process(MEDIUM, batch, 512, 8)["peak_bytes"]
        targets.within(f"batch {batch}, the plan over the process's growth", planned / resident, 0.1)


def comparisons(targets: Targets) -> None:
    with tempfile.TemporaryDirectory() as folder:

        def run(slowdown: float, content: dict[str, Any]) -> Results:
            [cell] = content["cells"]
            slowed = cell | {
                "samples": {name: [slowdown * t for t in times] for name, times in cell["samples"].items()}
            }
            (path := Path(folder) / "result.json").write_text(json.dumps(content | {"cells": [slowed]}))
            return Results.read(path)

        pairs = list(pairwise(command("bench", SMALL) for _ in range(21)))
        alarms, caught = (
            sum(compare(run(1, a), run(by, b), DEFAULT_THRESHOLD).failed for a, b in pairs) for by in (1, 1.15)
        )
    targets.at_most("regressions in 20 comparisons of a setting with itself", alarms, 2)
    targets.at_least("of those 20, caught when the later run's times are 15% longer", caught, 18)


if __name__ == "__main__":
    main(profile, slices, plan, comparisons)
