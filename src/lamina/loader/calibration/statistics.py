"""Calibration statistics: the amax of each module's inputs, outputs and weight. docs/files.md describes the file."""

import math
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field
from torch import Tensor

from lamina.errors import FileError, LaminaError
from lamina.utils.files.stored import Label, StoredFile

MEASURE_FIRST = "run with a MEASURE config first, or run `lamina calibrate`"
MAX_AMAX = 1e38  # within float32's range


class Statistics(StoredFile):
    refusal = f"is not a statistics file of Lamina's; {MEASURE_FIRST}"

    kind: Literal["statistics"] = "statistics"
    model: Label = ""
    fingerprint: Label = ""  # a digest of the model's weights
    # By module name. A node is checked only when it is used, so a bad one does not matter if its module is blocklisted.
    nodes: dict[str, Any] = Field(default_factory=dict, alias="Nodes")

    @classmethod
    def read(cls, path: Path) -> Self:
        if not path.is_file():
            raise FileError(f"there are no statistics at {path}; {MEASURE_FIRST}")
        return super().read(path)

    def observe(self, modules: tuple[str, ...], side: str, x: Tensor) -> None:
        """`side` is "inputs" or "outputs"."""
        amax = float(x.abs().max())
        if not math.isfinite(amax):
            raise LaminaError(f"the {side} of {modules[0]} are not finite, so they have no scale; check the weights")
        for module in modules:
            self.merge({module: {side: [amax]}})

    def merge(self, nodes: dict[str, dict[str, Any]]) -> None:
        """Keeps the larger amax of each module's inputs, and of its outputs."""
        for module, other in nodes.items():
            node = self.nodes.setdefault(module, {})
            for side in ("inputs", "outputs"):
                if side in other:
                    node[side] = [max(other[side] + node.get(side, []))]

    def input_amax(self, module: str, path: Path) -> float:
        """The amax of the module's inputs. `path` is for the error message."""
        match self.nodes.get(module):
            case {"inputs": [int() | float() as amax, *_]} if 0 <= amax < MAX_AMAX:
                return amax
        raise FileError(f"{path} has no valid measurement of {module}; {MEASURE_FIRST}")
