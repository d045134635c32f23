"""The highest request rate that meets the targets, and the search for it."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lamina.bench.formatting import cell_label, swept_settings
from lamina.bench.results import CellResult

MAX_SEARCH_STEPS = 12
MAX_HALVINGS = 4  # Each doubles the time of a run.
SEARCH_PRECISION = 1.1  # The search ends when the rates that met and missed are within this factor.


def stored_rate(rate: float) -> float | str:
    """JSON has no infinity. `float` reads either form back."""
    if math.isinf(rate):
        return "inf"
    return int(rate) if rate.is_integer() else rate


def rate_of(cell: CellResult) -> float:
    return float(cell.settings["request_rate"])


def bracket(verdicts: Mapping[float, bool]) -> tuple[float | None, float | None]:
    """The highest rate that met the targets, and the lowest above it, which missed them."""
    met = max((rate for rate, meets in verdicts.items() if meets), default=None)
    missed = min((rate for rate in verdicts if met is None or rate > met), default=None)
    return met, missed


def next_rate(verdicts: Mapping[float, bool], lowest_given: float) -> float | None:
    """Doubles or halves until one rate meets the targets and a higher one misses them, and then bisects."""
    met, missed = bracket(verdicts)
    if met is None:
        half = min(verdicts) / 2
        return half if half >= lowest_given / 2**MAX_HALVINGS else None
    if math.isinf(met):
        return None
    if missed is None or math.isinf(missed):
        return 2 * met
    if missed / met <= SEARCH_PRECISION:
        return None
    return float(f"{math.sqrt(met * missed):.3g}")


@dataclass(frozen=True)
class Curve:
    """The cells that differ only in their rate, from the lowest rate up."""

    label: str  # empty if there is no other curve
    settings: dict[str, Any]  # those that tell it from the others
    cells: list[CellResult]

    @property
    def verdicts(self) -> dict[float, bool]:
        return {rate_of(cell): cell.metrics["meets_targets"] for cell in self.cells}

    def max_rate_entry(self) -> dict[str, Any]:
        """One of a result file's `max_request_rates`."""
        met, missed = (None if rate is None else stored_rate(rate) for rate in bracket(self.verdicts))
        return {"settings": self.settings, "request_rate": met, "missed_at": missed}


def curves_of(cells: Sequence[CellResult]) -> list[Curve]:
    swept = [name for name in swept_settings(cells) if name != "request_rate"]
    by_label = defaultdict(list)
    for cell in cells:
        by_label[cell_label(cell, swept)].append(cell)
    return [
        Curve(label, {name: own[0].settings.get(name) for name in swept}, sorted(own, key=rate_of))
        for label, own in by_label.items()
    ]


def in_order_of_rate(cells: Sequence[CellResult]) -> list[CellResult]:
    return [cell for curve in curves_of(cells) for cell in curve.cells]
