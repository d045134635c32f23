"""What `lamina quantize` gives and takes, and how fast quantized weights load."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

from harness import LARGE, SMALL, Targets, command, main

MB = 10**6
GIB = 2**30
FOLDER = Path(__file__).parents[1] / "build/quantized"  # The 1.7B stays here, because it takes so long to make.
TIMED_LOAD = """
import sys, time, lamina
load = lamina.load
started = time.perf_counter()
engine = load(sys.argv[1], **eval(sys.argv[2]))
print(time.perf_counter() - started, engine.stats.weight_bytes)
"""


def quantize(model: str, output: Path) -> tuple[float, int]:
    """Its seconds, and its peak of resident bytes."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "lamina", "quantize", model, "--output", output])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("lamina quantize failed")
    return time.perf_counter() - started, usage.ru_maxrss * 1024


def timed_load(model: object, **settings: object) -> tuple[float, int]:
    """The median seconds of three new processes, after their imports, and the weights' bytes."""
    line = [sys.executable, "-c", TIMED_LOAD, str(model), repr(settings)]
    seconds, nbytes = sorted(tuple(map(float, subprocess.check_output(line).split())) for _ in range(3))[1]
    return seconds, int(nbytes)


def file_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


def quality(folder: Path, original: str) -> dict[str, float]:
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as text:
        print(*topics.values(), sep="\n", file=text, flush=True)
        [cell] = command("eval", folder, "--reference", original, "--text", text.name, "--max-tokens", 8192)["cells"]
    print(
        "    KL {kl_divergence:.3g}, perplexity {perplexity:.2f}, {top1_agreement:.1%} agree".format(**cell["metrics"])
    )
    return cell["metrics"]


def small(targets: Targets) -> None:
    with tempfile.TemporaryDirectory() as folder:
        seconds, _ = quantize(SMALL, Path(folder))
        metrics = quality(Path(folder), SMALL)
        targets.at_most("MB in the file", file_bytes(Path(folder)) / MB, 93)
    targets.at_most("MB in memory", metrics["weight_bytes"] / MB, 93)
    targets.at_most("KL", metrics["kl_divergence"], 0.065)
    targets.at_most("minutes", seconds / 60, 5)


def large(targets: Targets) -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    seconds, peak = quantize(LARGE, FOLDER)
    targets.at_most("minutes", seconds / 60, 60)
    targets.at_most("GiB", peak / GIB, 12)
    quality(FOLDER, LARGE)


def loading(targets: Targets) -> None:
    if not FOLDER.exists():
        quantize(LARGE, FOLDER)
    seconds, nbytes = timed_load(FOLDER)
    targets.at_most("seconds for the saved 1.7B", seconds, 3)
    targets.at_most("its weights in memory, over its file", nbytes / file_bytes(FOLDER), 1.15)


def random_codes(targets: Targets) -> None:
    """16 billion weights in nvfp4, and 3 billion more in bfloat16."""
    seconds, _ = timed_load("meta-llama/Llama-4-Maverick-17B-128E", weights="random", num_layers=2, enable_nvfp4=True)
    targets.at_most("seconds for two layers of Llama 4", seconds, 20)


main(small, large, loading, random_codes)
