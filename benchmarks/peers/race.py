"""Times engines on one cell: each setting gets a short trial, and those that could win take turns at the whole cell."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

import transformers
from harness import Times, take_turns

from lamina.utils.host import default_threads
from peers import external

ROUNDS, TRIAL_TOKENS = 5, 8
CLOSE = 1.15  # A peer goes on if its trial is within this of its class's best, in either phase.
EXTERNAL = "PEER_BIN"
QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}


@dataclass(frozen=True)
class Cell:
    model: str
    rows: int
    prompt: int
    new: int

    def prompts(self) -> list[list[int]]:
        """Real text, so that the engines' first tokens can be held against each other."""
        text = " ".join(topics[name] for name in sorted(topics))[: 16 * self.rows * self.prompt]
        ids = transformers.AutoTokenizer.from_pretrained(self.model).encode(text)
        return [ids[row * self.prompt :][: self.prompt] for row in range(self.rows)]


@dataclass(frozen=True, eq=False)
class Entrant:
    engine: str
    bits: int  # 16 stands for 32 too
    settings: dict[str, Any]

    def __str__(self) -> str:
        words = (f"{name}={value}" if isinstance(value, bool) else value for name, value in self.settings.items())
        return " ".join([self.engine, *words]).strip()


class Process:
    def __init__(self, entrant: Entrant, cell: Cell, stack: ExitStack) -> None:
        self._entrant, self._log = entrant, stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        line = [sys.executable, "-m", "peers.engines"]
        self._process = stack.enter_context(subprocess.Popen(line, text=True, env=os.environ | QUIET, **pipes))
        job = [cell.model, cell.prompts(), cell.prompt + cell.new, default_threads()]
        print(json.dumps([entrant.engine, entrant.settings, job]), file=self._process.stdin)
        self.run(min(cell.new, 3))  # Compiles, and faults the memory in.

    def run(self, new: int) -> Times:
        print(new, file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            self._log.seek(0)
            raise RuntimeError(f"{self._entrant} failed: {self._log.read()[-2000:]}")
        self.first_tokens, marks = json.loads(answer)
        if len(marks) != new:
            raise RuntimeError(f"{self._entrant} gave {len(marks)} tokens, not {new}")
        return Times.of(marks)

    def end(self) -> None:
        self._process.stdin.close()


class ExternalProgram:
    def __init__(self, entrant: Entrant, cell: Cell) -> None:
        self._entrant, self._cell = entrant, cell
        self.first_tokens: list[int] = []  # It prints none.

    def run(self, new: int) -> Times:
        cell = self._cell
        sizes = {"rows": cell.rows, "prompt": cell.prompt, "new": new, "threads": default_threads()}
        return external.run(cell.model, **self._entrant.settings, **sizes)

    def end(self) -> None:
        """Each run's process has ended by itself."""


def race(cell: Cell, entrants: list[Entrant], rounds: int = ROUNDS) -> dict[Entrant, Times]:
    """The first entrant is the one whose tokens the others are held against."""
    print(f"{cell.model}, batch {cell.rows}, {cell.prompt} in, {cell.new} out", flush=True)
    with ExitStack() as stack:
        processes, trials = {}, {}
        for entrant in entrants:
            process = ExternalProgram(entrant, cell) if entrant.engine == EXTERNAL else Process(entrant, cell, stack)
            processes[entrant] = process
            trials[entrant] = process.run(min(cell.new, TRIAL_TOKENS))
            same = sum(map(int.__eq__, process.first_tokens, processes[entrants[0]].first_tokens))
            agreement = f"; {same} of {cell.rows} first tokens agree" if process.first_tokens else ""
            print(f"    trial of {entrant}: {trials[entrant]}{agreement}", flush=True)
            for beaten in [own for own in processes if not _could_win(own, trials)]:
                processes.pop(beaten).end()
        turns = {str(entrant): lambda own=own: own.run(cell.new) for entrant, own in processes.items()}
        medians = take_turns(turns, rounds, warm_up=False)
    return {entrant: medians[str(entrant)] for entrant in processes}


def _could_win(entrant: Entrant, trials: dict[Entrant, Times]) -> bool:
    rivals = [times for other, times in trials.items() if other.bits == entrant.bits and other.engine != "Lamina"]
    phases = zip(trials[entrant], *rivals, strict=True)
    return entrant.engine == "Lamina" or any(own <= CLOSE * min(others) for own, *others in phases)
