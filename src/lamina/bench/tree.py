"""A profile's rows as a tree of layer, module and op."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from lamina.bench.results import Results
from lamina.bench.tables import Cell, Table, label, number, percent, swept

HEADER = ["", "time µs", "of step", "MiB", "MFLOP", "of limit", "limit"]


@dataclass
class Node:
    name: str
    time_us: float = 0.0
    bytes: float = 0.0
    flops: float = 0.0
    children: dict[str, "Node"] = field(default_factory=dict)

    def add(self, path: list[str], row: dict[str, Any]) -> None:
        self.time_us, self.bytes, self.flops = (
            self.time_us + row["time_us"],
            self.bytes + row["bytes"],
            self.flops + row["flops"],
        )
        if path:
            self.children.setdefault(path[0], Node(path[0])).add(path[1:], row)

    def walk(self, depth: int = 0) -> Iterator[tuple[int, "Node"]]:
        yield depth, self
        for child in self.children.values():
            yield from child.walk(depth + 1)


@dataclass(frozen=True)
class Profile:
    title: str
    rows: list[dict[str, Any]]
    bandwidth: float
    peak_flops: float

    def tree(self, merge_layers: bool = False) -> Node:
        root = Node("step")
        for row in self.rows:
            layer = "other" if row["layer"] is None else "all layers" if merge_layers else f"layer {row['layer']}"
            root.add([layer, row["module"], row["op"]], row)
        return root

    def limit(self, node: Node) -> tuple[float | None, str]:
        """The node's share of the limit, and which one binds."""
        seconds = {"bandwidth": node.bytes / self.bandwidth, "flops": node.flops / self.peak_flops}
        bound = max(seconds, key=seconds.__getitem__)
        return (1e6 * seconds[bound] / node.time_us, bound) if seconds[bound] and node.time_us else (None, "-")

    def columns(self, node: Node, step_us: float) -> list[str]:
        share, bound = self.limit(node)
        sizes = [number(node.bytes / 2**20 or None), number(node.flops / 1e6 or None)]
        return [number(node.time_us), f"{node.time_us / (step_us or 1):.1%}", *sizes, percent(share), bound]

    def table(self, merge_layers: bool) -> Table:
        """A module with one op takes one line."""
        root, rows = self.tree(merge_layers), []
        nodes = list(root.walk())
        for index, (depth, node) in enumerate(nodes):
            if depth < 3 or len(nodes[index - 1][1].children) != 1:
                op = f": {next(iter(node.children))}" if depth == 2 and len(node.children) == 1 else ""
                rows.append(["  " * depth + node.name + op, *self.columns(node, root.time_us)])
        return Table(self.title, HEADER, rows)


def profiles(results: Results) -> Iterator[Profile]:
    names = swept(results.cells)
    for cell in results.measured:
        for phase, rows in cell.get("profile", {}).items():
            if rows:
                title = f"{phase}, {label(cell, names)}" if names else phase
                yield Profile(title, rows, results.machine["bandwidth_bytes_per_s"], peak_of(results, cell, phase))


def peak_of(results: Results, cell: Cell, phase: str) -> float:
    dot = cell["metrics"].get(f"{phase}_dot") or cell["metrics"].get("dot")
    return results.machine.get(f"{dot}_peak_flops", results.machine["peak_flops"])


def profile_tables(results: Results) -> list[Table]:
    """A whole model's layers are added together; the file and the HTML report have each."""
    return [profile.table(merge_layers=results.kind == "bench") for profile in profiles(results)]
