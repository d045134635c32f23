"""What users read: help, hints, and names that stay text."""

import csv
import html
import io
import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from lamina.bench.formatting import Table
from lamina.cli.terminal import write_table

RESULT = Path(__file__).parents[1] / "fixtures/bench-1.json"
NAME = "=1+1 <script>alert(1)</script> | [a](b) \x1b[2J\r=2+2\nforged \u202e"


@pytest.fixture
def named(tmp_path):
    """A result whose model, modules and ops have a name that would mean something in each format."""
    results = json.loads(RESULT.read_text())
    for cell in results["cells"]:
        cell["settings"]["model"] = NAME
        for row in (row for rows in cell.get("profile", {}).values() for row in rows):
            row["module"] = row["op"] = NAME
    (tmp_path / "named.json").write_text(json.dumps(results))
    return "named.json"


def test_names_stay_text_in_html_and_markdown(cli, named):
    page, markdown = (cli("report", named, "--format", kind).out for kind in ("html", "md"))
    assert "<script>alert" not in page + markdown
    assert NAME in html.unescape(page)
    assert not any(mark in markdown for mark in ("[a](b)", "\x1b", "\r", "\nforged", "\u202e"))


@pytest.mark.parametrize(("kind", "column"), [("csv", "model"), ("ops-csv", "op")])
def test_names_stay_text_in_csv(cli, named, kind, column):
    rows = csv.DictReader(io.StringIO(cli("report", named, "--format", kind).out, newline=""))
    assert {row[column] for row in rows} == {
        "'=1+1 <script>alert(1)</script> | [a](b) \\x1b[2J\\x0d=2+2\nforged \\u202e"
    }


def test_names_stay_on_their_line_in_the_terminal(cli, named):
    for printed in (cli("compare", RESULT, named).out, cli("report", NAME, status=2).err):
        assert "\\x1b[2J\\x0d=2+2\\nforged \\u202e" in printed


def test_a_table_in_a_pipe_is_plain_and_whole(capsys, monkeypatch):
    for name, value in {"COLUMNS": "20", "FORCE_COLOR": "1", "TERM": "dumb"}.items():
        monkeypatch.setenv(name, value)
    long_name = "a long name " * 30 + "ends"
    rows = [[long_name, "1.5", "a"], ["  [red]:smile:[/red]", "-", "b"], ["\x1b[2J\t\u2028", "1,000", "c"]]
    write_table(Table("[b]title", ["[/]", "ms", "check"], rows))
    width = len(long_name)
    assert capsys.readouterr().out.split("\n") == [
        "",
        "[b]title",
        "[/]".ljust(width) + "     ms  check",
        "-" * width + "  -----  -----",
        long_name + "    1.5  a",
        "  [red]:smile:[/red]".ljust(width) + "      -  b",
        r"\x1b[2J\t\u2028".ljust(width) + "  1,000  c",
        "",
    ]


def test_reports_need_no_torch():
    program = "import sys, lamina.cli as c\n"
    program += "statuses = c.main(['compare', *sys.argv[1:]]), c.main(['report', *sys.argv[1:], '--format', 'html'])\n"
    program += "assert statuses == (0, 0) and 'torch' not in sys.modules"
    done = subprocess.run([sys.executable, "-c", program, RESULT, RESULT], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_slowest_op_is_named(cli):
    times = Counter()
    for row in json.loads(RESULT.read_text())["cells"][0]["profile"]["decode"]:
        times[f"{row['module']}: {row['op']}"] += row["time_us"]
    [(op, time)] = times.most_common(1)
    line = next(line for line in cli("report", RESULT).out.splitlines() if line.startswith("Slowest in decode"))
    assert line.partition(": ")[2].replace("\\", "").startswith(f"{op} ({time / times.total():.0%})")


def test_the_list_of_commands_imports_no_library():
    program = "import sys, lamina.cli as c\ntry: c.main(['help'])\nexcept SystemExit: print('pydantic' in sys.modules)"
    lines = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout.splitlines()
    assert (lines[0], lines[-1]) == ("usage: lamina COMMAND [flags]", "False")


def test_a_mistyped_command_gets_the_nearest(cli):
    assert "did you mean generate?" in cli("genrate", status=2).err


def test_formats_in_any_letter_case(llama, cli):
    words = "generate", llama.folder, "--prompt", "a", "--max-new-tokens", 3
    assert cli(*words, "--quant", "INT8", "--kv-dtype", "FP8") == cli(*words, "--quant", "int8", "--kv-dtype", "fp8")
