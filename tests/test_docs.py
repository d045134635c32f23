"""The manual: its examples run, its links lead somewhere, and a search finds the usual terms."""

import importlib
import re
import shlex
from pathlib import Path

import pytest

from lamina import cli as commands
from lamina.cli.parser import Parser

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    return [block for page in PAGES for block in re.findall(f"```{language}\n(.*?)```", page.read_text(), re.DOTALL)]


@pytest.mark.hub
@pytest.mark.parametrize("program", blocks("python"), ids=lambda program: str(len(program)))
def test_python_examples_run(capsys, program):
    exec(program, {})
    assert capsys.readouterr().out


def test_command_examples_parse():
    lines = [line for block in blocks("sh") for line in re.findall(r"\blamina \w+ [^>#&\n]*", block)]
    modules = {name: importlib.import_module(f"lamina.cli.{name}") for name in commands.COMMANDS}
    for line in lines + [about.example for about in commands.COMMANDS.values()]:
        _, name, *words = shlex.split(line)
        modules[name].add_flags(parser := Parser(name, None, ""))
        assert parser.read(words)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(
    ("term", "page"),
    [("GPU", "cuda.md"), ("MLA", "models.md"), ("GEMM", "architecture.md"), ("TTFT", "benchmarks.md")],
)
def test_a_search_finds_its_page(term, page):
    assert re.search(rf"\b{term}\b", (ROOT / "docs" / page).read_text())
    assert re.search(rf"\(docs/{page}\).*\b{term}", (ROOT / "README.md").read_text())
