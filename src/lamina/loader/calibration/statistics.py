"""The file of a model's largest magnitudes: format 1, described in docs/files.md."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from lamina.errors import FileError, LaminaError
from lamina.utils.files.text import read_stored
from lamina.utils.files.writing import write_json

FORMAT = 1
MEASURE_FIRST = "run with a MEASURE config first, or run `lamina calibrate`"


@dataclass
class Statistics:
    model: str
    fingerprint: str  # of its weights
    nodes: dict[str, dict[str, Any]] = field(default_factory=dict)  # by module

    def observe(self, modules: tuple[str, ...], side: str, x: Tensor) -> None:
        """`side` is "inputs" or "outputs"."""
        peak = float(x.abs().max())
        if not math.isfinite(peak):
            raise LaminaError(f"the {side} of {modules[0]} are not finite, so they have no scale; check the weights")
        for module in modules:
            self.merge({module: {side: [peak]}})

    def merge(self, nodes: dict[str, dict[str, Any]]) -> None:
        """Keeps the larger of each two peaks."""
        for module, other in nodes.items():
            node = self.nodes.setdefault(module, {})
            node |= {side: [max(other[side] + node.get(side, []))] for side in ("inputs", "outputs") if side in other}

    def input_peak(self, module: str, path: Path) -> float:
        node = self.nodes.get(module)
        peaks = node.get("inputs") if isinstance(node, dict) else None
        if not (isinstance(peaks, list) and peaks and isinstance(peaks[0], int | float) and 0 <= peaks[0] < 1e38):
            raise FileError(f"{path} has no valid measurement of {module}; {MEASURE_FIRST}")
        return peaks[0]

    def save(self, path: Path) -> None:
        header = {"format": FORMAT, "kind": "statistics", "model": self.model, "fingerprint": self.fingerprint}
        write_json(path, header | {"Nodes": self.nodes})

    @classmethod
    def read(cls, path: Path) -> "Statistics":
        if not path.is_file():
            raise FileError(f"there are no statistics at {path}; {MEASURE_FIRST}")
        content = read_stored(path, FORMAT)
        if (content.get("format"), content.get("kind")) != (FORMAT, "statistics") or not isinstance(
            content.get("Nodes"), dict
        ):
            raise FileError(f"{path} is not a statistics file of Lamina's; {MEASURE_FIRST}")
        return cls(str(content.get("model")), str(content.get("fingerprint")), content["Nodes"])
