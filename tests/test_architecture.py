"""The rules of docs/architecture.md that can be checked by reading the source."""

import ast
import re
from pathlib import Path

import torch

TESTS = Path(__file__).parent
PACKAGE = TESTS.parent / "src/lamina"
MODULES = {str(path.relative_to(PACKAGE)): ast.parse(path.read_text()) for path in sorted(PACKAGE.rglob("*.py"))}

# Each may import only those after it.
LAYERS = ["cli", "server", "bench", "api", "engine", "runner", "loader", "hf", "models", "layers", "backends"]
LAYERS += ["checkpoint", "cache", "ops", "quant", "distributed", "config", "utils", "errors"]
LAMINA_CACHE = "hf/padded_layer.py"  # It serves transformers' models, on whatever device they use.


def top_level(module):
    return Path(module).parts[0].removesuffix(".py")


def imports(tree):
    """Every dotted name that a module imports, at any depth."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def modules_that(use, outside):
    return [name for name, tree in MODULES.items() if not name.startswith(outside) and use(tree)]


def has_code(pattern):
    """Whether any name, attribute or import of a module matches. Comments and strings do not count."""

    def use(tree):
        names = [ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute | ast.Name)]
        return any(re.search(pattern, name) for name in [*names, *imports(tree)])

    return use


def test_the_top_level_is_the_documented_layout():
    found = {top_level(name) for name in MODULES} - {"__init__", "__main__"}
    assert found == set(LAYERS)
    assert len([name for name in MODULES if "/" not in name and not name.startswith("__")]) <= 4


def test_imports_run_one_way():
    for name, tree in MODULES.items():
        if name.startswith("__"):
            continue
        for imported in imports(tree):
            package, *parts = imported.split(".")
            if package == "lamina" and parts:
                assert LAYERS.index(parts[0]) >= LAYERS.index(top_level(name)), f"{name} imports {imported}"
    assert modules_that(has_code(r"^lamina\.bench\.report\b"), outside=("cli/", "bench/report/")) == []


def test_the_tests_mirror_the_package():
    for folder in {path.parent.relative_to(TESTS) for path in TESTS.rglob("test_*.py")}:
        assert (PACKAGE / folder).is_dir(), folder


def test_only_the_back_ends_know_the_device():
    names_a_device = has_code(r"torch\.cuda\b|\.is_cuda$|\.is_cpu$|device\.type$|^lamina\.backends\.(cpu|cuda)\b")
    assert modules_that(names_a_device, outside=("backends/", "distributed/", LAMINA_CACHE)) == []
    assert modules_that(has_code(r"torch\.cuda\b"), outside=("backends/cuda/", "backends/__init__.py")) == []


def test_only_the_cpu_back_end_knows_the_native_module_and_its_panels():
    assert modules_that(has_code(r"\bnative\b|_native\b"), outside=("backends/cpu/", "backends/__init__.py")) == []
    for name in MODULES:
        if not name.startswith("backends/cpu/"):
            assert not re.search(r"panel|lamina\._native", (PACKAGE / name).read_text(), re.IGNORECASE), name


def members_defined_in(tree):
    functions = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    return functions | {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}


def test_no_module_uses_the_private_members_of_another():
    private = {member for tree in MODULES.values() for member in members_defined_in(tree) if re.match("_[a-z]", member)}
    private -= set(dir(torch.nn.Module()))  # hf/ has to reach into transformers' modules.
    for name, tree in MODULES.items():
        of_others = private - members_defined_in(tree)
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls", "super()"):
                assert node.attr not in of_others, f"{name} uses {ast.unparse(node)}"
        assert not [imported for imported in imports(tree) if re.match(r"lamina\..*\._[a-z]", imported)], name
