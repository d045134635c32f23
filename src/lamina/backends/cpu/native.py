"""The compiled kernels, where they were built, and the checks on what is handed to them."""

import importlib
import os
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lamina.errors import UsageError

lib: Any = None
missing_reason: str | None = None
try:
    lib = importlib.import_module("lamina._native")
except ModuleNotFoundError:
    missing_reason = "they were not built; reinstall Lamina with GCC or Clang, and Python's headers present"
except ImportError as error:
    missing_reason = f"they failed to load ({error}); reinstall Lamina on this machine"


@dataclass(frozen=True)
class KernelConfig:
    """Which build of the kernels runs, and how."""

    isa: str
    threads: int
    compute_type: str = "float32"  # The one that matmuls use where they can: float32, int16, int8 or amx.
    batch_invariant: bool = False


def supported_isas() -> list[str]:
    """Those that this CPU can run, fastest first."""
    return lib.isas() if lib else []


def default_config(threads: int) -> KernelConfig:
    """The fastest on this CPU, unless LAMINA_ISA or LAMINA_DOT chooses another."""
    isas = supported_isas()
    isa = os.environ.get("LAMINA_ISA", "").strip().lower() or isas[0]
    if isa not in isas:
        raise UsageError(f"LAMINA_ISA={isa} cannot run on this CPU; unset it, or use one of {', '.join(isas)}")
    compute_types = lib.compute_types(isa)
    compute_type = os.environ.get("LAMINA_DOT", "").strip().lower() or compute_types[0]
    if compute_type not in compute_types:
        choices = " or ".join(compute_types)
        raise UsageError(
            f"LAMINA_DOT={compute_type} is not on offer with {isa} on this CPU; unset it, or use {choices}"
        )
    return KernelConfig(isa, threads, compute_type)


def run_now(call: Any, isa: str, threads: int) -> None:
    """Runs a kernel that is no op of a model's."""
    calls = lib.Tape(isa, threads)
    call.add_to(calls)
    calls.run(0, 1, 1, False)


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
    dense_stride = 1
    for size, stride in zip(reversed(shape[strided_dims:]), reversed(tensor.stride()), strict=False):
        check(size == 1 or stride == dense_stride, "dense rows")
        dense_stride *= size
