"""One more peer: any build of llama-bench and llama-batched-bench, such as a fork's. The environment describes it.

PEER_BIN     the folder with both programs. With llama-quantize there too, it makes its own files.
PEER_TYPES   the types to try, such as "F16 Q8_0 Q4_0 Q4_K_M", which is the default
PEER_BENCH_FLAGS, PEER_BATCHED_FLAGS   further flags for each program, with a ; between sets that are all tried
"""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

from harness import Times

from peers import convert

FOLDER = Path(os.environ["PEER_BIN"]).absolute() if os.environ.get("PEER_BIN") else None
TYPES = (os.environ.get("PEER_TYPES") or "F16 Q8_0 Q4_0 Q4_K_M").split()
MAX_SHORT_PROMPT = 512  # llama-bench decodes from an empty cache, which would flatter it after a longer prompt.

if FOLDER and not all((FOLDER / name).is_file() for name in ("llama-bench", "llama-batched-bench")):
    raise SystemExit(f"PEER_BIN must be a folder with llama-bench and llama-batched-bench, and {FOLDER} is not")


def types_of(bits: int) -> list[str]:
    return [kind for kind in TYPES if re.findall(r"\d+", kind)[:1] == [str(bits)]] if FOLDER else []


def is_batched(rows: int, prompt: int) -> bool:
    return rows > 1 or prompt > MAX_SHORT_PROMPT


def flag_sets(rows: int, prompt: int) -> list[str]:
    name = "PEER_BATCHED_FLAGS" if is_batched(rows, prompt) else "PEER_BENCH_FLAGS"
    return [flags.strip() for flags in os.environ.get(name, "").split(";")]


def run(model: str, kind: str, flags: str, rows: int, prompt: int, new: int, threads: int) -> Times:
    """The programs warm up and time themselves, on tokens of their own."""
    assert FOLDER
    quantizer = FOLDER / "llama-quantize"
    file = convert.for_llama_cpp(model, kind, quantizer if quantizer.is_file() else None)
    common = ["-m", file, "-t", threads, *shlex.split(flags)]
    if not is_batched(rows, prompt):
        tests = json.loads(_output(FOLDER / "llama-bench", *common, "-p", prompt, "-n", new, "-r", 1, "-o", "json"))
        return Times(prompt / tests[0]["avg_ts"], 1 / tests[1]["avg_ts"])
    sizes = ["-c", rows * (prompt + new), "-npp", prompt, "-ntg", new, "-npl", rows, "-tb", threads]
    table = _output(FOLDER / "llama-batched-bench", *common, *sizes, stderr=subprocess.STDOUT)
    header, *_, values = (line.replace(" ", "").split("|") for line in table.splitlines() if line.startswith("|"))
    row = dict(zip(header, values, strict=True))
    return Times(float(row["T_PPs"]), float(row["T_TGs"]) / new)


def _output(*words: object, stderr: int = subprocess.PIPE) -> str:
    done = subprocess.run(list(map(str, words)), stdout=subprocess.PIPE, stderr=stderr, text=True, errors="replace")
    if done.returncode:
        raise RuntimeError(f"{words[0]} failed: {(done.stderr or done.stdout)[-2000:]}")
    return done.stdout
