"""The kernels' thread pool, beside other threads and across a fork."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch
from guarded import GuardedTape

from lamina import ops
from lamina.backends.cpu.tape import Tape

CSRC = Path(__file__).parents[3] / "csrc"

AFTER_A_FORK = """
import os
from lamina.backends.cpu import native, probes
config = native.default_config(3)
probes.barriers_per_second(config, 5)
if child := os.fork():
    raise SystemExit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
probes.barriers_per_second(config, 5)
"""


def test_any_number_of_threads_gives_the_same_bits_even_with_several_callers(kernel_config):
    torch.manual_seed(0)
    weight = GuardedTape(kernel_config).pack(torch.randn(700, 90))
    inputs = [torch.randn(tokens, 90) for tokens in (1, 2, 30) * 20]

    def run(threads):
        with Tape(replace(kernel_config, threads=threads)).running():
            outputs = [ops.linear(x, weight) for x in inputs]
        return torch.cat(outputs)

    with ThreadPoolExecutor(4) as callers:
        first, *others = callers.map(run, [1, 2, 3, 17, 5, 2])
    assert all(torch.equal(first, other) for other in others)


def test_a_forked_child_gets_threads_of_its_own():
    subprocess.run([sys.executable, "-c", AFTER_A_FORK], check=True, timeout=120)


def test_waiting_compiles_where_flock_is_also_a_function():
    """As it is in macOS's headers."""
    subprocess.run(
        ["c++", "-std=c++17", "-fsyntax-only", "-include", "sys/file.h", "-I", CSRC, CSRC / "shm_wait.cpp"], check=True
    )
