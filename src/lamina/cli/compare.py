"""`lamina compare`."""

import argparse
from pathlib import Path

from lamina.bench.results import Results, reporting_bad_fields
from lamina.cli.flags import Flags
from lamina.cli.parser import Parser, positive_number
from lamina.cli.sweeps import EXIT_FAILED_CHECK
from lamina.cli.terminal import write_lines, write_table

DEFAULT_THRESHOLD = 0.05


def add_flags(parser: Parser) -> None:
    parser.add_argument("before", type=Path, metavar="A", help="a result file")
    parser.add_argument("after", type=Path, metavar="B", help="one of the same shapes")
    parser.add_argument("--threshold", type=_share, metavar="SHARE", help="a regression's least size (default: 5%%)")


def run(flags: Flags) -> int:
    before = Results.read(flags["before"])
    after = Results.read(flags["after"])
    from lamina.bench.compare import compare

    with reporting_bad_fields(flags["before"], flags["after"]):
        comparison = compare(before, after, flags.get("threshold", DEFAULT_THRESHOLD))
    write_lines([f"A: {flags['before']}", f"B: {flags['after']}"])
    write_table(comparison.table())
    if comparison.notes:
        write_lines(["", *comparison.notes])
    return EXIT_FAILED_CHECK if comparison.failed else 0


def _share(text: str) -> float:
    """Such as 5% or 0.05."""
    is_zero = text != "" and text.strip("0.%") == ""
    if is_zero:
        return 0.0
    value = positive_number(text.removesuffix("%"))
    if text.endswith("%"):
        return value / 100
    if value >= 1:
        raise argparse.ArgumentTypeError(f"{text} could be a share or a percentage; write {text}%")
    return value
