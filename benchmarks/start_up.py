"""How soon a fresh process gives its first token, and in how much memory."""

import statistics

from harness import (
    MEDIUM,
    SMALL,
    Targets,
    in_fresh_process,
    main,
)


def start_up(targets: Targets) -> None:
    runs = [in_fresh_process(SMALL, 1, 16, 32) for _ in range(5)]
    targets.at_most("135M, seconds from the imports to a token", statistics.median(r["first_token_s"] for r in runs), 2)
    for name, run in (("135M", runs[0]), ("360M", in_fresh_process(MEDIUM, 1, 128, 48))):
        allowed = 1.2 * run["weight_bytes"] + run["cache_bytes"] + 200e6
        targets.at_most(f"{name}, peak MB above the imports", run["peak_bytes"] / 1e6, round(allowed / 1e6))


if __name__ == "__main__":
    main(start_up)
