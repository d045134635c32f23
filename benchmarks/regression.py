"""This installation against another one, such as a release's: `regression.py PYTHON [MODEL]`.

Each has a process of its own with the model loaded, and they take turns.
"""

import json
import statistics
import subprocess
import sys
from contextlib import ExitStack

from harness import MEDIUM, Targets, Times, on_lamina, random_prompts

import lamina

ROUNDS = 30
SLOWDOWN = 1.03
# quant, batch, in, out
CELLS = [(None, 1, 128, 32), (None, 16, 128, 32), (None, 1, 2048, 32), ("int8", 1, 128, 32), ("nvfp4", 1, 128, 32)]


def serve(model: str, cell: str) -> None:
    """Times one generation for each line of standard input."""
    quant, batch_size, input_length, output_length = json.loads(cell)
    run = on_lamina(lamina.load(model, quant=quant), random_prompts(batch_size, input_length), output_length)
    for _ in sys.stdin:
        print(json.dumps(run()), flush=True)


def time_once(worker: subprocess.Popen[str]) -> Times:
    assert worker.stdin
    assert worker.stdout
    print(file=worker.stdin, flush=True)
    return Times(*json.loads(worker.stdout.readline()))


def compare(other_python: str, model: str = MEDIUM) -> int:
    targets = Targets()
    for cell in CELLS:
        with ExitStack() as stack:
            other, own = (
                stack.enter_context(
                    subprocess.Popen(
                        [python, __file__, "--serve", model, json.dumps(cell)],
                        stdin=subprocess.PIPE,
                        stdout=subprocess.PIPE,
                        text=True,
                    )
                )
                for python in (other_python, sys.executable)
            )
            pairs = []
            for index in range(1 + ROUNDS):
                order = [other, own] if index % 2 else [own, other]
                times = {worker: time_once(worker) for worker in order}
                pairs.append((times[other], times[own]))
        del pairs[0]  # the warm-up
        for phase in Times._fields:
            before, after = ([getattr(times, phase) for times in side] for side in zip(*pairs, strict=True))
            ratio = statistics.median(new / old for old, new in zip(before, after, strict=True))
            medians = f"{1000 * statistics.median(before):.2f} ms to {1000 * statistics.median(after):.2f} ms"
            targets.at_most(
                f"{cell[0] or '16 bits'}, batch {cell[1]}, {cell[2]} tokens, {phase}, {medians}", ratio, SLOWDOWN
            )
    return min(1, targets.missed)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        serve(*sys.argv[2:])
    else:
        sys.exit(compare(*sys.argv[1:]) if sys.argv[1:] else __doc__)
