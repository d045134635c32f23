"""A decode step for torch's compilers. It is compiled layer by layer, and layers that are alike share their code."""

import importlib
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, fx

from lamina.cache import LayerCache
from lamina.errors import LaminaError, UsageError, first_line
from lamina.models.base import Decoder
from lamina.ops import select
from lamina.ops.dispatch import Forms
from lamina.runner.feeds import InputBuffers, ScheduledSequence
from lamina.runner.tracing import Part, trace_aten_ops, trace_torch_calls

MAX_PROGRAMS = 256


class Compiler:
    def __init__(self, mode: str) -> None:
        self.mode, self.seconds, self.graphs_compiled = mode, 0.0, 0
        self._backend = _backend(mode)
        self._programs: dict[str, Callable[..., Any]] = {}

    def compile(self, part: Part, x: Tensor, forms: Forms) -> Part:
        """Runs `part` once, to trace it. Its weights and its cache become inputs of the program."""
        started = time.perf_counter()
        with forms.running():
            graph, constants = (trace_aten_ops if self.mode == "inductor" else trace_torch_calls)(part, x)
        key = graph.code + repr([(tensor.shape, tensor.stride(), tensor.dtype) for tensor in (x, *constants)])
        if key not in self._programs:
            if len(self._programs) == MAX_PROGRAMS:
                self._programs.clear()
            try:
                program = self._backend(graph, [x, *constants])
                program(x, *constants)  # Thunder compiles only now.
                self._programs[key] = program
            except Exception as error:  # A missing C++ compiler, for one.
                raise LaminaError(f"mode {self.mode} failed to compile ({first_line(error)}); use mode auto") from error
            self.graphs_compiled += 1
        program = self._programs[key]
        self.seconds += time.perf_counter() - started
        return lambda x: program(x, *constants)[0]


class CompiledGraph:
    def __init__(self, model: Decoder, buffers: InputBuffers, compiler: Compiler, forms: Forms) -> None:
        self._model, self._buffers, self._compiler, self._forms = model, buffers, compiler, forms
        self._parts: list[Part] = []

    def run(self, feeds: Sequence[ScheduledSequence], caches: Sequence[LayerCache]) -> Tensor:
        _, outputs = self._buffers.fill(feeds, padded=True)
        return self.compute(caches)[:outputs]

    def compute(self, caches: Sequence[LayerCache]) -> Tensor:
        x, parts = self._buffers.step().token_ids, []
        for part in self._parts or step_parts(self._model, self._buffers, caches):
            parts.append(part if self._parts else self._compiler.compile(part, x, self._forms))
            x = parts[-1](x)  # After tracing, this writes the same entries again.
        self._parts = parts
        return x


def step_parts(model: Decoder, buffers: InputBuffers, caches: Sequence[LayerCache]) -> list[Part]:
    """Each has a step of its own, so that none depends on what another left in `step.shared`."""
    layers = [
        partial(block, step=buffers.step(), cache=cache) for block, cache in zip(model.blocks, caches, strict=True)
    ]
    return [lambda _: model.embed(buffers.step()), *layers, lambda x: model.logits(select(x, buffers.outputs))]


def _backend(mode: str) -> Callable[[fx.GraphModule, list[Tensor]], Callable[..., Any]]:
    if mode == "inductor":
        # Without the option, a fused kernel would skip the rounding that ALiBi and the cache formats depend on.
        return partial(importlib.import_module("torch._inductor").compile, options={"emulate_precision_casts": True})
    try:
        jit = importlib.import_module("thunder").jit
        through_dynamo = importlib.import_module("thunder.dynamo").thunderfx
    except Exception as error:  # Beside a PyTorch that it does not know, it fails in any way.
        problem = f"mode {mode} needs lightning-thunder, which does not import here ({first_line(error)})"
        raise UsageError(f"{problem}; install it beside a PyTorch that it supports, or use mode inductor") from None
    return lambda graph, _: (jit if mode == "thunderjit" else through_dynamo)(graph)
