"""The compiled kernels, where they were built, and the checks on what is handed to them."""

import importlib
import os
from dataclasses import dataclass
from typing import Any

import torch  # First, so that the kernels find PyTorch's OpenMP runtime and do not load a second one.
from torch import Tensor

from lamina.errors import UsageError

lib: Any = None
missing_reason: str | None = None
try:
    lib = importlib.import_module("lamina._native")
except ModuleNotFoundError:
    missing_reason = "they were not built; reinstall Lamina with GCC or Clang, OpenMP and Python's headers present"
except ImportError as error:
    missing_reason = f"they failed to load ({error}); reinstall Lamina on this machine"


@dataclass(frozen=True)
class Kernels:
    """Which build of the kernels runs, and on how many threads."""

    isa: str
    threads: int
    dot: str = "float32"  # How products multiply where they can: float32, int16 or amx.
    as_narrow: bool = False  # However many rows a product has, they round as a few would.

    def dot_for(self, weight_format: str, tokens: int = 2**30) -> str:
        """As csrc/kernels/linear.cpp chooses."""
        if weight_format == "float32" or (weight_format not in ("int8", "nvfp4") and tokens <= lib.NARROW_ROWS):
            return "float32"
        is_tiled = weight_format in ("bfloat16", "int8", "fp8") and tokens >= lib.FEWEST_TILED_ROWS
        return "int16" if self.dot == "amx" and not is_tiled else self.dot


def instruction_sets() -> list[str]:
    """Those that this CPU can run, fastest first."""
    return lib.levels() if lib else []


def choose_kernels(threads: int) -> Kernels:
    supported = instruction_sets()
    isa = os.environ.get("LAMINA_ISA", "").strip().lower() or supported[0]
    if isa not in supported:
        raise UsageError(f"LAMINA_ISA={isa} cannot run on this CPU; unset it, or use one of {', '.join(supported)}")
    dots = lib.dots(isa)
    dot = os.environ.get("LAMINA_DOT", "").strip().lower() or dots[0]
    if dot not in dots:
        raise UsageError(
            f"LAMINA_DOT={dot} is not on offer with {isa} on this CPU; unset it, or use {' or '.join(dots)}"
        )
    return Kernels(isa, threads, dot)


def format_of(dtype: torch.dtype) -> Any:
    return lib.Format["fp8" if dtype == torch.float8_e4m3fn else dtype_name(dtype)]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def check(condition: bool, requirement: str) -> None:
    """Guards native code against a caller's mistake. Unlike `assert`, it survives `python -O`."""
    if not condition:
        raise ValueError(f"a native op needs {requirement}")


def check_tensor(tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, strided_dims: int) -> None:
    """The first `strided_dims` dimensions may have any stride; the rest must be dense."""
    if tensor.shape != shape or tensor.dtype != dtype or not tensor.is_cpu:
        found = f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"
        raise ValueError(f"a native op needs {dtype} {list(shape)} on the CPU, not {found}")
    if tensor.is_contiguous():
        return
    dense = 1
    for size, stride in zip(reversed(shape[strided_dims:]), reversed(tensor.stride()), strict=False):
        check(size == 1 or stride == dense, "dense rows")
        dense *= size
