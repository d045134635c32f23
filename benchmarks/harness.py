"""What the scripts here share. Contenders take turns, because only ratios within one run mean anything."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

import lamina

SMALL, MEDIUM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
ROUNDS = 7
SAME_STEP_SECONDS = 1e-3
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}

warnings.filterwarnings("ignore", "`past_key_values` is deprecated")
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


class Times(NamedTuple):
    prefill: float  # seconds, to the first token
    step: float

    @classmethod
    def of(cls, marks: list[float]) -> "Times":
        return cls(marks[0], (marks[-1] - marks[0]) / max(1, len(marks) - 1))

    def __str__(self) -> str:
        return f"prefill {1000 * self.prefill:.0f} ms, step {1000 * self.step:.2f} ms"


def take_turns(
    contenders: Mapping[str, Callable[[], Times]], rounds: int = ROUNDS, warm_up: bool = True
) -> dict[str, Times]:
    """The medians."""
    runs = [{name: run() for name, run in contenders.items()} for _ in range(warm_up + rounds)][warm_up:]
    medians = {
        name: Times(*map(statistics.median, zip(*(run[name] for run in runs), strict=True))) for name in contenders
    }
    for name, times in medians.items():
        print(f"    {name}: {times}")
    return medians


def random_prompts(rows: int, length: int, vocab: int = 30000) -> list[list[int]]:
    return torch.randint(vocab, (rows, length), generator=torch.Generator().manual_seed(0)).tolist()


def on_lamina(engine: lamina.Engine, prompts: Any, new_tokens: int, **options: Any) -> Callable[[], Times]:
    def run() -> Times:
        completions = engine.generate(
            prompts, max_new_tokens=new_tokens, **{"ignore_eos": True, "reuse_prefix": False} | options
        )
        # Prefill ends with the last prompt. The others may have begun to decode by then, and so finish sooner.
        prefill = max(done.token_times[0] for done in completions)
        first_done = min(completions, key=lambda done: done.token_times[-1])
        steps = [mark for mark in first_done.token_times if mark >= prefill - SAME_STEP_SECONDS]
        return Times(prefill, Times.of(steps).step)

    return run


class Marks:
    """A streamer that notes when each token arrives."""

    def __init__(self) -> None:
        self.started, self.marks = time.perf_counter(), list[float]()

    def put(self, _: object) -> None:
        self.marks.append(time.perf_counter() - self.started)

    def end(self) -> None:
        del self.marks[0]  # the prompt's


def on_transformers(model: Any, prompts: list[list[int]], new_tokens: int, cache: Any = None) -> Callable[[], Times]:
    def run() -> Times:
        if cache is not None:
            cache.reset()
        ids, streamer = torch.tensor(prompts, device=model.device), Marks()
        how = {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens, "do_sample": False, "streamer": streamer}
        model.generate(ids, attention_mask=torch.ones_like(ids), past_key_values=cache, **how)
        return Times.of(streamer.marks)

    return run


def command(*words: object, ranks: int = 1) -> dict[str, Any]:
    """Runs `lamina` in processes of its own, and returns its result file."""
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"] * (ranks > 1)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "result.json"
        line = [sys.executable, *launcher, "-m", "lamina", *words, "--json", path]
        subprocess.run(list(map(str, line)), check=True, stdout=subprocess.DEVNULL, env=os.environ | LOOPBACK)
        return json.loads(path.read_text())


def in_fresh_process(model: str, batch_size: int, input_length: int, output_length: int) -> dict[str, float]:
    """What `cold_start.py` measures."""
    words = [sys.executable, Path(__file__).with_name("cold_start.py"), model, batch_size, input_length, output_length]
    return json.loads(subprocess.run(list(map(str, words)), check=True, stdout=subprocess.PIPE).stdout)


class Targets:
    def __init__(self) -> None:
        self.missed = 0

    def at_least(self, what: str, measured: float, target: float) -> None:
        self._report(what, measured, f"at least {target:g}", measured >= target)

    def at_most(self, what: str, measured: float, target: float) -> None:
        self._report(what, measured, f"at most {target:g}", measured <= target)

    def within(self, what: str, ratio: float, share: float) -> None:
        self._report(what, ratio, f"within {share:.0%} of 1", abs(ratio - 1) <= share)

    def holds(self, what: str, is_true: bool) -> None:
        print(f"{'met   ' if is_true else 'MISSED'} {what}", flush=True)
        self.missed += not is_true

    def _report(self, what: str, measured: float, target: str, met: bool) -> None:
        self.holds(f"{what}: {measured:.4g} ({target})", met)


def main(*parts: Callable[[Targets], None]) -> None:
    """Runs the parts that are named on the command line, or all. Exits 1 if a target is missed."""
    targets = Targets()
    for part in parts:
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part(targets)
    sys.exit(min(1, targets.missed))
