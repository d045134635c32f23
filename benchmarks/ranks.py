"""Two ranks of one thread against one."""

import statistics

from harness import Targets, command, main

WORDS = "bench", "EleutherAI/gpt-j-6b", "--num-layers", 8, "--threads", 1, "--input-length", 16


def two_ranks(targets: Targets) -> None:
    rounds = [[command(*WORDS, ranks=ranks)["cells"][0]["metrics"] for ranks in (1, 2)] for _ in range(3)]
    one, two = (
        statistics.median(m["time_between_output_tokens_ms"] for m in runs) for runs in zip(*rounds, strict=True)
    )
    print(f"    step: {one:.0f} ms on one rank, {two:.0f} ms on two")
    targets.at_least("GPT-J, 8 layers, decode on two ranks, times one", one / two, 1.5)


if __name__ == "__main__":
    main(two_ranks)
