"""The tape: a list of native kernel calls that run in one go, without the GIL."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Protocol, TypeVar
from weakref import WeakKeyDictionary, ref

import numpy as np
import torch
from torch import Tensor

from lamina.backends.cpu import native
from lamina.backends.cpu.arena import Arena
from lamina.backends.dispatch import Dispatcher, KernelTable, Profiler
from lamina.ops.op import Op

KERNELS = KernelTable()  # Filled by the modules of `kernels`. Each takes the tape, and adds its calls to it.
ALL_TOKENS = 2**62


class LongLived(Protocol):
    """Memory that outlives a step, such as a weight or a cache's keys."""

    @property
    def data(self) -> Tensor: ...


Described = TypeVar("Described", bound=LongLived)
# With the tensor that each was made for, and not only its address: a weight may be loaded again in the same place.
_structs: WeakKeyDictionary[LongLived, tuple[ref[Tensor], int, Any]] = WeakKeyDictionary()


class Tape(Dispatcher):
    """Holds kernel calls back until their results are needed; or, if `immediate`, runs each as it is added.

    Between two kernels, Python would find its own code and data evicted from the CPU's caches, and run several
    times slower.
    """

    def __init__(
        self,
        config: native.KernelConfig,
        arena: Arena | None = None,
        *,
        immediate: bool = False,
        strict: bool = False,
        profiler: Profiler | None = None,
    ) -> None:
        super().__init__(KERNELS, None, strict, profiler)
        self.config = config
        self.error_checks: set[Callable[[], None]] = set()  # Kernels cannot raise, so these look afterwards.
        self._arena = arena or Arena()
        self._immediate = immediate
        self._num_tokens = ALL_TOKENS  # A kernel computes no more than the first so many.
        self._num_added = 0
        self._num_run = 0
        self._kept_alive: list[Tensor | LongLived] = []
        self._index_checks: dict[tuple[int, int, int], memoryview] = {}  # (address, limit, count): indices
        self._site: Any = None  # of the op that is being profiled
        self._sites: list[Any] = []  # of each call

    @cached_property
    def _calls(self) -> Any:
        return native.lib.Tape(self.config.isa, self.config.threads)

    @contextmanager
    def running(self) -> Iterator[None]:
        with super().running():
            yield
        self.flush()

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self._arena.empty(shape, dtype)

    def address(self, tensor: Tensor | None, *shape: int, dtype: torch.dtype = torch.float32, strided: int = 0) -> int:
        """A checked tensor's address for a kernel, or null. Its first `strided` dimensions may have any stride."""
        if tensor is None:
            return 0
        native.check_tensor(tensor, shape, dtype, strided)
        if not (self._immediate or self._arena.owns(tensor)):
            self._kept_alive.append(tensor)
        return tensor.data_ptr()

    def index_address(self, tensor: Tensor, tokens: int, limit: int) -> int:
        """The address of one int32 per token, each of which must lie in [0, limit) whenever the tape runs."""
        address = self.address(tensor, tokens, dtype=torch.int32)
        if (address, limit, tokens) not in self._index_checks:
            indices = tensor.numpy().view(np.uint32).data  # Negative ones become huge.
            check_indices(indices[: self._num_tokens], limit)
            if not self._immediate:  # Between immediate ops, the tensor may change.
                self._index_checks[address, limit, tokens] = indices
        return address

    def struct(self, thing: Described, describe: Callable[["Tape", Described], Any]) -> Any:
        """The native struct for a weight or a cache, which `describe` checks and builds only once."""
        if not (self._immediate or self._arena.owns(thing.data)):
            self._kept_alive.append(thing)
        data, address, struct = _structs.get(thing, (None, None, None))
        if data is None or data() is not thing.data or address != thing.data.data_ptr():
            struct = describe(self, thing)
            _structs[thing] = ref(thing.data), thing.data.data_ptr(), struct
        return struct

    def add(self, call: Any) -> None:
        call.add_to(self._calls)
        self._num_added += 1
        if self.profiler:
            self._sites.append(self._site)
        if self._immediate:
            try:
                self.flush()
            finally:
                self._calls.clear()
                self._sites.clear()
                self._num_added = 0
                self._num_run = 0

    def flush(self) -> range:
        """Runs the calls that are waiting, and returns their indices."""
        waiting = range(self._num_run, self._num_added)
        self._num_run = self._num_added
        if waiting:
            self._run_calls(waiting)
        return waiting

    def _run_calls(self, calls: range) -> None:
        start = time.perf_counter()
        seconds = self._calls.run(calls.start, calls.stop, self._num_tokens, self.profiler is not None)
        for check in self.error_checks:
            check()
        if self.profiler:
            self.profiler.record(self._sites[calls.start : calls.stop], start, seconds)

    def _run_python(self, site: Any, work: Callable[[], Any]) -> Any:
        if not self.profiler:
            return work()
        with super()._timing(self.profiler, site):
            return work()

    def _run_kernel(self, kernel: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return kernel(self, *args, **kwargs)

    def _run_reference(self, op: Op[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.flush()
        result = self._run_python(self._site, lambda: op.reference(*args, **kwargs))
        return result.contiguous() if isinstance(result, Tensor) else result

    @contextmanager
    def _timing(self, profiler: Profiler, site: Any) -> Iterator[None]:
        """Only notes the site: the op's calls are timed when they run."""
        self._site = site
        yield


def check_indices(indices: memoryview, limit: int) -> None:
    # Python's `max`, because each step has evicted NumPy's code from the CPU's caches.
    if max(indices) >= limit:
        native.check(False, f"indices from 0 to {limit - 1}")
