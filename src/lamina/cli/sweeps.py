"""What the commands that sweep have in common: their flags, and how they end."""

import argparse
import itertools
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lamina.bench.results import MAX_CELLS, Results
from lamina.bench.tables import Table, remarks, summary
from lamina.cli import flags as shared
from lamina.cli.parser import Parser, comma_list, whole_number
from lamina.cli.terminal import write_lines, write_table
from lamina.config import Settings
from lamina.errors import LaminaError, UsageError

if TYPE_CHECKING:
    from lamina.bench.workload import Shape

FAILED_CHECK = 1


def add_shape_flags(parser: Parser) -> None:
    group, counts = parser.add_argument_group("shapes (lists are swept)"), comma_list(whole_number(1))
    group.add_argument("--batch-size", type=comma_list(whole_number(1, 2**16)), metavar="N,...", help="(default: 1)")
    group.add_argument("--input-length", type=counts, metavar="N,...", help="prompt tokens (default: 128)")
    group.add_argument("--output-length", "--max-new-tokens", type=counts, metavar="N,...", help="(default: 32)")


def add_output_flags(parser: Parser, resumes: bool = True) -> argparse._ArgumentGroup:
    group, resuming = parser.add_argument_group("output"), "; an interrupted sweep resumes" * resumes
    group.add_argument("--json", type=Path, metavar="FILE", help=f"save the results{resuming}")
    return group


def shapes_of(flags: shared.Flags, default_input: int | None = 128) -> list["Shape"]:
    axes = flags.get("batch_size", [1]), flags.get("input_length", [default_input]), flags.get("output_length", [32])
    combinations = combine(axes, flags)
    from lamina.bench.workload import Shape

    return [Shape(*values) for values in combinations]


def combine(axes: Sequence[Sequence[Any]], flags: shared.Flags) -> list[tuple[Any, ...]]:
    """Every combination, unless the sweep would be too large with its modes and formats."""
    cells = math.prod(map(len, axes)) * math.prod(len(flags.get(name, [None])) for name in shared.SWEPT_SETTINGS)
    if cells > MAX_CELLS:
        raise UsageError(f"this sweep has {cells:,} cells, over the limit of {MAX_CELLS:,}; shorten its lists")
    return list(itertools.product(*axes))


def variants_of(flags: shared.Flags, model: str) -> list[Settings]:
    """A combination of modes and formats each. Weights are random wherever real ones are not to be expected."""
    given = shared.settings_of(flags)
    lists = {name: given.pop(name) for name in shared.SWEPT_SETTINGS if name in given}
    variants = [Settings.of(given | dict(zip(lists, values, strict=True))) for values in combine([*lists.values()], {})]
    from lamina.checkpoint.hub import is_config_alone
    from lamina.checkpoint.presets import find_preset

    if "weights" not in given and (variants[0].num_layers or find_preset(model) or is_config_alone(model)):
        return [variant.model_copy(update={"weights": "random"}) for variant in variants]
    return variants


def conclude(results: Results, tables: Iterable[Table]) -> int:
    """Prints the results, and returns the exit status."""
    if not results.measured:
        raise LaminaError(results.cells[0]["error"])
    write_lines(summary(results))
    for table in tables:
        write_table(table)
    if lines := remarks(results):
        write_lines(["", *lines])
    return FAILED_CHECK if results.failed_checks else 0
