"""The schemes that `quant` names. Every module here but `base` and `grouped` defines one, as its `SCHEME`."""

import importlib

from lamina.config import WEIGHT_FORMATS
from lamina.quant.base import FLOAT32, QuantizedTensor, Scheme, Unquantized
from lamina.quant.grouped import Grouped

__all__ = ["FLOAT32", "SCHEMES", "Grouped", "QuantizedTensor", "Scheme", "Unquantized"]

SCHEMES: dict[str, Scheme] = {name: importlib.import_module(f"{__name__}.{name}").SCHEME for name in WEIGHT_FORMATS}
