"""Runs the kernels on the CPU, in Triton's interpreter. That is slow, and is for tests."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch import Tensor
from triton.runtime import interpreter

from lamina.backends.cuda.machine import Gpu
from lamina.backends.graph import Graph, Stage, run_stages
from lamina.backends.triton.backend import TritonKernels
from lamina.backends.triton.dispatcher import TritonDispatcher

# With few multiprocessors there are few programs to interpret, and still tiny models get their sums split.
SMALL_GPU = Gpu(capability=(9, 0), multiprocessors=4, shared_memory=227 * 1024)
# The interpreter keeps these as their bits, in integers.
NARROW_FLOATS = {tl.bfloat16: (torch.bfloat16, torch.uint16), tl.float8e4nv: (torch.float8_e4m3fn, torch.uint8)}


@dataclass(kw_only=True, eq=False)
class InterpreterBackend(TritonKernels):
    """It pads and schedules its steps as a GPU does. A graph is its stages, run again."""

    gpu: Gpu = SMALL_GPU

    overlaps_steps = True

    def __post_init__(self) -> None:
        mend_interpreter()

    def dispatcher(
        self, *, static: bool = False, batch_invariant: bool = False, immediate: bool = False
    ) -> TritonDispatcher:
        return TritonDispatcher(self.gpu, self.activation_dtype, static, immediate, self.strict, self.profiler)

    @property
    def can_capture(self) -> bool:
        return self.use_graphs

    def capture(
        self, stages: Sequence[Stage], inputs: Sequence[Tensor], *, static: bool = True, batch_invariant: bool = False
    ) -> Graph:
        return _Rerun(stages, inputs[0], self.dispatcher(static=static))


@dataclass
class _Rerun:
    stages: Sequence[Stage]
    first_input: Tensor
    dispatcher: TritonDispatcher

    def replay(self, num_tokens: int) -> Tensor:
        with self.dispatcher.running():
            return run_stages(self.stages, self.first_input)


@cache
def mend_interpreter() -> None:
    """It truncates to bfloat16, misrounds to e4m3, and multiplies bfloat16's bits as integers. PyTorch does these."""
    builder = interpreter.interpreter_builder
    plain_cast = builder.cast_impl
    plain_dot = builder.create_dot
    plain_binary_op = builder.binary_op
    plain_set_grid_index = builder.set_grid_idx
    plain_launch = interpreter.GridExecutor.__call__
    plain_patch_language = interpreter._patch_lang
    patched_modules: set[str] = set()

    def widened(handle: Any) -> Any:
        if handle.dtype.scalar not in NARROW_FLOATS:
            return handle
        dtype, _ = NARROW_FLOATS[handle.dtype.scalar]
        return interpreter.TensorHandle(torch.from_numpy(handle.data.copy()).view(dtype).float().numpy(), tl.float32)

    def cast(handle: Any, to: Any, rounding: Any = None) -> Any:
        handle = widened(handle)
        if to.scalar not in NARROW_FLOATS:
            return plain_cast(handle, to)
        dtype, bits = NARROW_FLOATS[to.scalar]
        rounded = torch.from_numpy(np.array(handle.data, dtype=np.float32)).to(dtype)
        return interpreter.TensorHandle(rounded.view(bits).numpy(), to.scalar)

    def binary_op(left: Any, right: Any, op: Any) -> Any:
        assert left.dtype.scalar not in NARROW_FLOATS, "the kernels compute in float32"
        return plain_binary_op(left, right, op)

    def patch_language_once(function: Any) -> Any:
        """It would redo and undo that at every call, which takes most of its time."""
        if function.__module__ not in patched_modules:
            plain_patch_language(function)
            tl.tensor.__index__ = lambda scalar: int(scalar.handle.data.item())  # 3.6's fails with NumPy 2.4.
            patched_modules.add(function.__module__)
        return SimpleNamespace(restore=lambda: None)

    def launch(executor: Any, *args: Any, **kwargs: Any) -> Any:
        with np.errstate(all="ignore"):  # As on a GPU, masked lanes may overflow.
            return plain_launch(executor, *args, **kwargs)

    builder.cast_impl = cast
    builder.create_fp_to_fp = cast
    builder.create_dot = lambda left, right, *rest: plain_dot(widened(left), widened(right), *rest)
    builder.binary_op = binary_op
    # A GPU keeps no order among programs. Backwards, a kernel that counts on the last token's winning shows that.
    builder.set_grid_idx = lambda x, y, z: plain_set_grid_index(builder.grid_dim[0] - 1 - x, y, z)
    builder.options = replace(builder.options, sanitize_overflow=False)  # It computes those checks, and drops them.
    interpreter.GridExecutor.__call__ = launch
    interpreter._patch_lang = patch_language_once
