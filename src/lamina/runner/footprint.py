"""The memory that a run needs beside its weights and cache, found by walking its steps without computing them."""

import weakref
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lamina.cache import CacheLayout, CacheShape, KVCache
from lamina.models.base import Model
from lamina.ops import AttentionOptions, native
from lamina.ops.arena import Arena, block_size
from lamina.ops.dispatch import Op
from lamina.ops.native import Kernels
from lamina.ops.tape import Describable, Tape
from lamina.runner.feeds import GraphKey, InputBuffers, ScheduledSequence


class _CountingArena(Arena):
    """Lends tensors that have no memory, and counts the blocks that a real arena would hold."""

    def __init__(self) -> None:
        super().__init__()
        self._spare: defaultdict[int, list[None]] = defaultdict(list)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device="meta")
        spare = self._spare[block_size(tensor.nbytes)]
        self.nbytes += 0 if spare else block_size(tensor.nbytes)
        del spare[-1:]
        weakref.finalize(tensor.untyped_storage(), spare.append, None).atexit = False
        return tensor


class _DryTape(Tape):
    def address(self, tensor: Tensor | None, *shape: int, dtype: torch.dtype = torch.float32, strided: int = 0) -> int:
        return 0

    def described(self, thing: Describable) -> Any:
        return thing.describe(self)  # Its null addresses must not be kept.

    def indices(self, tensor: Tensor, tokens: int, limit: int) -> int:
        return 0

    def add(self, entry: Any) -> None:
        pass

    def _call_reference(self, op: Op[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return args[0] if op.name in ("tap", "all_reduce") else super()._call_reference(op, args, kwargs)


def scratch_bytes(
    model: Model, layout: CacheLayout, kernels: Kernels | None, extent: CacheShape, step_tokens: Iterable[int]
) -> int:
    """For prefill steps of these sizes, and decode steps of every row. 0 where the kernels do not run the model."""
    if not (kernels and model.written_in_ops) or any(_is_too_wide(spec) for spec in layout.specs):
        return 0
    cache, prefill, decode = (
        KVCache(replace(layout, device=torch.device("meta")), extent),
        _CountingArena(),
        _CountingArena(),
    )

    def walk(arena: Arena, tokens: int, longest_run: int, outputs: int) -> None:
        buffers = InputBuffers(GraphKey(tokens, longest_run, outputs, AttentionOptions()))
        buffers.fill([ScheduledSequence(0, [0], 0, 1, 1)])
        with _DryTape(kernels, arena).running():
            model.run(buffers.step(), cache.layers, buffers.outputs)

    for tokens in step_tokens:
        walk(prefill, tokens, min(tokens, extent.capacity), min(extent.rows, -(-tokens // extent.capacity)))
    walk(decode, drafted := extent.rows * (1 + extent.rollback), 1 + extent.rollback, drafted)
    return prefill.nbytes + decode.nbytes


def _is_too_wide(spec: Any) -> bool:
    return getattr(getattr(spec, "window", spec), "key_dim", 0) > native.lib.MAX_HEAD_DIM
