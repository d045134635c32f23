"""`lamina report`."""

from pathlib import Path

from lamina.bench.results import Results, readable
from lamina.cli.compare import DEFAULT_THRESHOLD
from lamina.cli.flags import Flags
from lamina.cli.parser import Parser
from lamina.cli.terminal import write
from lamina.errors import UsageError, notice
from lamina.utils.files.writing import check_outputs, write_text

SUFFIXES = {".md": "markdown", ".markdown": "markdown", ".csv": "csv", ".html": "html", ".htm": "html"}


def add_flags(parser: Parser) -> None:
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="from bench, layers, plan or eval")
    parser.add_argument("--output", "-o", type=Path, metavar="FILE", help="by default, standard output")
    formats = "by default, the output's suffix, or markdown; ops-csv has a row for each profiled op"
    parser.add_argument("--format", type=str.lower, choices=["markdown", "md", "csv", "ops-csv", "html"], help=formats)


def run(flags: Flags) -> int:
    output: Path | None = flags.get("output")
    kind = flags.get("format") or (SUFFIXES.get(output.suffix.lower()) if output else "markdown")
    if kind is None:
        raise UsageError(f"the name {output} does not say which format to write; end it in .md, .csv or .html")
    check_outputs([output], flags["files"])
    paths: list[Path] = flags["files"]
    distinct = len({path.name for path in paths}) == len(paths)
    files = {path.name if distinct else f"{number}: {path}": Results.read(path) for number, path in enumerate(paths, 1)}
    from lamina.bench.compare import compare
    from lamina.bench.report import page, text

    with readable(*paths):
        comparison = None
        if len(files) == 2 and "csv" not in kind and "eval" not in [results.kind for results in files.values()]:
            try:
                before, after = files.values()
                comparison = compare(before, after, DEFAULT_THRESHOLD)
            except UsageError as reason:
                notice(f"the files are not compared: {reason}")
        if kind == "ops-csv" and not any(cell.get("profile") for own in files.values() for cell in own.cells):
            raise UsageError("these files have no profile; make one with `lamina bench --profile` or `lamina layers`")
        if "csv" in kind:
            content = text.cells_as_csv(files) if kind == "csv" else text.ops_as_csv(files)
        else:
            content = page.html(files, comparison) if kind == "html" else text.markdown(files, comparison)
    write_text(output, content) if output else write(content)
    return 0
