"""Lamina: an LLM inference engine, and the benchmark that explains it. Only the names in `__all__` are public."""

import importlib
from typing import TYPE_CHECKING, Any

from lamina.errors import LaminaError
from lamina.utils.startup import gc_paused

if TYPE_CHECKING:
    from lamina.api import Engine, load
    from lamina.engine.completion import Completion
    from lamina.engine.generation_config import GenerationConfig
    from lamina.hf.cache import Cache

__version__ = "0.1.0"
__all__ = ["Cache", "Completion", "Engine", "GenerationConfig", "LaminaError", "load"]

# Imported on first use, so that the command line can print its help without loading PyTorch.
_MODULES = {
    "Cache": "lamina.hf.cache",
    "Completion": "lamina.engine.completion",
    "Engine": "lamina.api",
    "GenerationConfig": "lamina.engine.generation_config",
    "load": "lamina.api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'lamina' has no attribute {name!r}")
    with gc_paused():
        return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
