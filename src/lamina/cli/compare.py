"""`lamina compare`."""

import argparse
from pathlib import Path

from lamina.bench.results import Results, readable
from lamina.cli.flags import Flags
from lamina.cli.parser import Parser, positive_number
from lamina.cli.sweeps import FAILED_CHECK
from lamina.cli.terminal import write_lines, write_table

DEFAULT_THRESHOLD = 0.05


def add_flags(parser: Parser) -> None:
    parser.add_argument("before", type=Path, metavar="A", help="a result file")
    parser.add_argument("after", type=Path, metavar="B", help="one of the same shapes")
    parser.add_argument("--threshold", type=_share, metavar="SHARE", help="a regression's least size (default: 5%%)")


def run(flags: Flags) -> int:
    before, after = Results.read(flags["before"]), Results.read(flags["after"])
    from lamina.bench.compare import compare

    with readable(flags["before"], flags["after"]):
        comparison = compare(before, after, flags.get("threshold", DEFAULT_THRESHOLD))
    write_lines([f"A: {flags['before']}", f"B: {flags['after']}"])
    write_table(comparison.table())
    write_lines(["", *comparison.notes] if comparison.notes else [])
    return FAILED_CHECK if comparison.failed else 0


def _share(text: str) -> float:
    value = 0.0 if text.strip("0.%") == "" and text else positive_number(text.removesuffix("%"))
    if value >= 1 and not text.endswith("%"):
        raise argparse.ArgumentTypeError(f"{text} could be a share or a percentage; write {text}%")
    return value / 100 if text.endswith("%") else value
