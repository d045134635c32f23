"""inductor and Thunder. A step is compiled stage by stage, and layers that are alike share their code."""

import importlib
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, fx

from lamina.backends.dispatch import Dispatcher
from lamina.backends.graph import Stage, run_stages
from lamina.backends.reference.tracing import trace_aten_ops, trace_torch_calls
from lamina.errors import LaminaError, UsageError, first_line

MAX_PROGRAMS = 256


class Compiler:
    def __init__(self, mode: str) -> None:
        self.mode = mode
        self.seconds = 0.0
        self.graphs_compiled = 0
        self._trace = trace_aten_ops if mode == "inductor" else trace_torch_calls
        self._compile_graph = _graph_compiler(mode)
        self._programs: dict[str, Callable[..., Any]] = {}

    def compile(self, stage: Stage, x: Tensor, dispatcher: Dispatcher) -> Stage:
        """Runs the stage, perhaps twice. Its weights and its cache become inputs of the program."""
        started = time.perf_counter()
        with dispatcher.running():
            graph, constants = self._trace(stage, x)
        key = graph.code + repr([(tensor.shape, tensor.stride(), tensor.dtype) for tensor in (x, *constants)])
        if key not in self._programs:
            if len(self._programs) == MAX_PROGRAMS:
                self._programs.clear()
            try:
                program = self._compile_graph(graph, [x, *constants])
                program(x, *constants)  # Thunder compiles only now.
            except Exception as error:  # A missing C++ compiler, for one.
                raise LaminaError(f"mode {self.mode} failed to compile ({first_line(error)}); use mode auto") from error
            self._programs[key] = program
            self.graphs_compiled += 1
        program = self._programs[key]
        self.seconds += time.perf_counter() - started
        return lambda x: program(x, *constants)[0]


class CompiledGraph:
    def __init__(self, compiler: Compiler, stages: Sequence[Stage], first_input: Tensor, dispatcher: Dispatcher):
        self._first_input = first_input
        self._stages: list[Stage] = []
        x = first_input
        for stage in stages:
            self._stages.append(compiler.compile(stage, x, dispatcher))
            x = self._stages[-1](x)

    def replay(self, num_tokens: int) -> Tensor:
        return run_stages(self._stages, self._first_input)


def _graph_compiler(mode: str) -> Callable[[fx.GraphModule, list[Tensor]], Callable[..., Any]]:
    if mode == "inductor":
        # Without the option, a fused kernel would skip the rounding that ALiBi and the cache formats depend on.
        return partial(importlib.import_module("torch._inductor").compile, options={"emulate_precision_casts": True})
    try:
        thunder_jit = importlib.import_module("thunder").jit
        thunder_fx = importlib.import_module("thunder.dynamo").thunderfx
    except Exception as error:  # Beside a PyTorch that it does not know, its import can raise anything.
        problem = f"mode {mode} needs lightning-thunder, which does not import here ({first_line(error)})"
        raise UsageError(f"{problem}; install it beside a PyTorch that it supports, or use mode inductor") from None
    compile_graph = thunder_jit if mode == "thunderjit" else thunder_fx
    return lambda graph, _: compile_graph(graph)
