"""Lamina: an LLM inference engine, and the benchmark that explains it. Only the names in `__all__` are public."""

import importlib
from typing import TYPE_CHECKING, Any

from lamina.errors import LaminaError
from lamina.startup import without_collection

if TYPE_CHECKING:
    from lamina.cache.adapter import Cache
    from lamina.engine import Engine, load
    from lamina.generate.config import GenerationConfig
    from lamina.generate.sequence import Completion

__version__ = "0.1.0"
__all__ = ["Cache", "Completion", "Engine", "GenerationConfig", "LaminaError", "load"]

# Imported on first use, so that the command line can print its help without loading PyTorch.
_MODULES = {
    "Cache": "lamina.cache.adapter",
    "Completion": "lamina.generate.sequence",
    "Engine": "lamina.engine",
    "GenerationConfig": "lamina.generate.config",
    "load": "lamina.engine",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'lamina' has no attribute {name!r}")
    with without_collection():
        return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
