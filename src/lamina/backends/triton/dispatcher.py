"""What a Triton kernel's launcher works with: the GPU's sizes, the activations' dtype, and memory for results."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, Protocol

import torch
import triton.language as tl
from torch import Tensor

from lamina import ops
from lamina.backends.cuda.machine import Gpu
from lamina.backends.dispatch import Dispatcher, KernelTable, Profiler
from lamina.quant.fp8 import FP8
from lamina.utils.numbers import previous_power_of_two

KERNELS = KernelTable()
TRITON_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


class Deferred(Protocol):
    """A kernel that has not been launched yet, because a norm of its result could do its work too."""

    @property
    def out(self) -> Tensor: ...

    def launch(self, dispatcher: "TritonDispatcher") -> None: ...


class TritonDispatcher(Dispatcher):
    """It is the context of its own kernels."""

    def __init__(
        self,
        gpu: Gpu,
        dtype: torch.dtype,
        static: bool = False,
        immediate: bool = False,
        strict: bool = False,
        profiler: Profiler | None = None,
    ) -> None:
        super().__init__(KERNELS, None, strict, profiler)
        self.gpu = gpu
        self.dtype = dtype
        self.static = static
        self._immediate = immediate
        self._deferred: Deferred | None = None

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
        kernel[grid](*args, **constants)

    def empty(self, like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """On the device of `like`, and by default in the activations' dtype."""
        return like.new_empty(shape, dtype=dtype or self.dtype)

    def result_dtype(self, residual: Tensor | None) -> torch.dtype:
        """The residual stream is float32. Rounding it in every layer would cause most of a model's error."""
        return self.dtype if residual is None else torch.float32

    def fp8_codes(self, codes: Tensor) -> Tensor:
        """As kernels take them. Triton has no e4m3 type on a GPU that cannot convert it, so there they are bytes."""
        return codes.view(FP8 if self.gpu.has_fp8 else torch.uint8)

    def num_splits(self, programs: int, limit: int) -> int:
        """Into how many parts to cut each program's sum, for two programs on each multiprocessor. A power of two."""
        return previous_power_of_two(max(1, min(limit, 2 * self.gpu.multiprocessors // programs)))

    def num_stages(self, wanted: int, stage_bytes: int, other_bytes: int = 0) -> int:
        """How many tiles may be in flight to shared memory."""
        return max(1, min(wanted, (self.gpu.shared_memory - other_bytes) // stage_bytes))

    def defer(self, deferred: Deferred) -> None:
        self._deferred = deferred
        if self._immediate:
            self._flush()

    def take_deferred(self, x: Tensor) -> Deferred | None:
        """The kernel that was to compute x, if there is one. The caller must then compute it."""
        deferred = self._deferred
        if deferred and deferred.out is x:
            self._deferred = None
            return deferred
        self._flush()
        return None

    @contextmanager
    def running(self) -> Iterator[None]:
        self._deferred = None  # A step that failed may have left one.
        with super().running():
            yield
            self._flush()

    def _dispatch(self, op: ops.Op[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op is not ops.norm:
            self._flush()
        return super()._dispatch(op, args, kwargs)

    def _run_kernel(self, kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return kernel(self, *args, **kwargs)

    def _flush(self) -> None:
        deferred = self._deferred
        self._deferred = None
        if deferred:
            deferred.launch(self)


@lru_cache(maxsize=4096, typed=True)  # A launch looks its kernel up by these, and compares the same objects faster.
def constants(**values: Any) -> Mapping[str, Any]:
    """For the fields of a kernel's named tuple that are known when it is compiled. Their names are in capitals."""
    return {name: None if value is None else tl.constexpr(value) for name, value in values.items()}
