"""Results as tables of plain text, for the terminal and for reports."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from lamina.bench.results import Results
from lamina.errors import GIB

Cell = dict[str, Any]
Columns = dict[str, Callable[[dict[str, Any]], str]]
SHORT_NAMES = {
    "seq_len_q": "query",
    "seq_len_kv_cache": "past",
    "batch_size": "batch",
    "input_length": "in",
    "output_length": "out",
}
QUIET_SETTINGS = {
    "ignore_eos": True,
    "do_sample": False,
    "reuse_prefix": False,
    "seed": 0,
    "enable_nvfp4": False,
    "quantised_activations": False,
    "enable_attention_dp": False,
    "offload_cache": False,
    "ranks": 1,
}  # unless they differ


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]


def number(value: float | None) -> str:
    """At least three significant digits, and no exponent."""
    if not isinstance(value, int | float):
        return "-"
    return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2 if abs(value) >= 1 else 3}f}"


def percent(share: float | None) -> str:
    return f"{share:.0%}" if isinstance(share, int | float) else "-"


def gib(nbytes: float) -> str:
    return f"{number(nbytes / GIB)} GiB"


def setting(value: Any) -> str:
    return "none" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def swept(cells: Sequence[Cell]) -> list[str]:
    """The settings in which the cells differ."""
    known = [cell for cell in cells if "error" not in cell] or cells
    names = dict.fromkeys(name for cell in known for name in cell["settings"])
    return [name for name in names if len({repr(cell["settings"].get(name)) for cell in known}) > 1]


def label(cell: Cell, names: Sequence[str]) -> str:
    return ", ".join(f"{SHORT_NAMES.get(name, name)} {setting(cell['settings'].get(name))}" for name in names)


def summary(results: Results) -> list[str]:
    """What all the cells share, and the machine."""
    cells, machine = results.measured or results.cells, results.machine
    if results.kind == "eval":
        model, m = cells[0]["settings"]["model"], cells[0]["metrics"]
        return [f"{model}: unquantised perplexity {m['reference_perplexity']:.3f} on {m['tokens']:,} tokens"]
    differing = swept(cells)
    shared = {name: value for name, value in cells[0]["settings"].items() if name not in differing} if cells else {}
    title = f"{shared.pop('model', 'several models')}, with {shared.pop('weights', 'real or random')} weights"
    shown = (f"{name} {setting(value)}" for name, value in shared.items() if value != QUIET_SETTINGS.get(name))
    cpu = f"{machine.get('name')}, {machine.get('isa') or 'no native kernels'}, {machine.get('threads')} threads"
    ceilings = f"{number(machine['bandwidth_bytes_per_s'] / 1e9)} GB/s, {number(machine['peak_flops'] / 1e9)} GFLOP/s"
    if dots := [name.removesuffix("_peak_flops") for name in machine if name.endswith("_peak_flops")]:
        ceilings += " in float32" + "".join(f", {number(machine[f'{d}_peak_flops'] / 1e9)} in {d}" for d in dots)
    return [title, ", ".join(shown), f"{cpu}: {ceilings}"]


def verdict(cell: Cell) -> str:
    return "not run" if "error" in cell else "passed" if cell.get("check", {}).get("passed") else "FAILED"


def remarks(results: Results) -> list[str]:
    """Why a cell did not run or failed, and what makes a figure look odd."""
    names, lines = swept(results.cells), []
    for cell in results.cells:
        problem = cell.get("error") or cell.get("check", {}).get("reason")
        if problem:
            lines.append(f"{verdict(cell)}: {label(cell, names) + ': ' if names else ''}{problem}")
    shares = [value for cell in results.measured for name, value in cell["metrics"].items() if name.endswith("_share")]
    if any(share and share > 1 for share in shares):
        lines.append("A share over 100% means data stayed in the CPU's cache, or the ceilings met a busy machine.")
    lines += _slowest_ops(results, names)
    if results.unfinished:
        lines.append("The sweep is unfinished; the same command resumes it.")
    return lines


def _slowest_ops(results: Results, names: Sequence[str]) -> Iterator[str]:
    """For each profile, with an op's time added up over the layers."""
    for cell in results.measured:
        for phase, rows in cell.get("profile", {}).items():
            times: dict[str, float] = defaultdict(float)
            for row in rows:
                times[f"{row['module']}: {row['op']}"] += row["time_us"]
            if total := sum(times.values()):
                slowest = sorted(times, key=times.__getitem__, reverse=True)[:3]
                where = f"{phase}, {label(cell, names)}" if names else phase
                yield f"Slowest in {where}: " + ", ".join(f"{op} ({percent(times[op] / total)})" for op in slowest)


def tables_of(results: Results) -> list[Table]:
    by_kind = {"bench": _bench_tables, "layers": _layers_tables, "plan": _plan_tables, "eval": _eval_tables}
    return by_kind[results.kind](results)


def _eval_tables(results: Results) -> list[Table]:
    tables, first = [], results.cells[0]
    if "layer_kl_divergence" in first:
        ranked = sorted(enumerate(first["layer_kl_divergence"]), key=lambda layer: -layer[1])
        chosen = first["settings"]["kv_dtype"]
        rows = [[str(index), f"{kl:.6f}", chosen.get(str(index), chosen["default"])] for index, kl in ranked]
        tables.append(Table("", ["layer", f"KL in {first.get('layer_kv_dtype', '8 bits')} alone", "chosen"], rows))
    names = ["mode", "dtype", "kv_dtype", "quant"]
    rows = [
        [setting("mixed" if isinstance(s[name], dict) else s[name]) for name in names]
        + [gib(m["weight_bytes"]), f"{m['perplexity']:.3f}", f"{m['kl_divergence']:.5f}"]
        + [number(100 * m["top1_agreement"]) + "%"]
        for s, m in ((cell["settings"], cell["metrics"]) for cell in results.cells)
    ]
    return [*tables, Table("", [*names, "weights", "perplexity", "KL", "top-1 agreement"], rows)]


def _layers_tables(results: Results) -> list[Table]:
    columns = {f"{name} µs": partial(_metric, f"{name}_us") for name in ("mean", "median", "min", "max", "p90")}
    rest: Columns = {"of limit": lambda m: percent(m["limit_share"]), "limit": lambda m: m["bound"]}
    if any("whole_model_us" in cell["metrics"] for cell in results.measured):
        rest["in the whole model µs"] = partial(_metric, "whole_model_us")
        rest["slice / whole"] = lambda m: number(
            m["mean_us"] / m["whole_model_us"] if m.get("whole_model_us") else None
        )
    return [sweep_table(results, {**columns, **rest})]


def _plan_tables(results: Results) -> list[Table]:
    kinds = dict.fromkeys(kind for cell in results.measured for kind in cell["metrics"]["cache_bytes_by_kind"])
    columns: Columns = {
        "weights": lambda m: gib(m["weight_bytes"]),
        **{f"{kind} cache": partial(lambda kind, m: gib(m["cache_bytes_by_kind"][kind]), kind) for kind in kinds},
        "scratch": lambda m: gib(m["scratch_bytes"]),
        "total": lambda m: gib(m["total_bytes"]),
        f"fits in {gib(results.machine['usable_memory_bytes'])}": lambda m: "yes" if m["fits"] else "no",
        "largest batch": lambda m: f"{m['largest_batch_size']:,}",
        "least prefill ms": partial(_metric, "prefill_limit_ms"),
        "least step ms": partial(_metric, "decode_step_limit_ms"),
        "most decode tokens/s": partial(_metric, "decode_limit_tokens_per_sec"),
    }
    table = sweep_table(results, columns, checked=False)
    return [
        table
        if len(table.rows) > 1
        else Table("", [], [[*pair] for pair in zip(table.header, table.rows[0], strict=True)])
    ]


def _metric(name: str, metrics: dict[str, Any]) -> str:
    return number(metrics.get(name))


def _bench_tables(results: Results) -> list[Table]:
    if len(results.cells) == 1:
        return [_phases(cell) for cell in results.measured] + [_totals(cell) for cell in results.measured]
    columns: Columns = {
        "first token ms": lambda m: number(m["time_to_first_token_ms"]),
        "prefill tokens/s": lambda m: number(m["prefill_throughput_tokens_per_sec"]),
        "of limit": lambda m: percent(m["prefill_limit_share"]),
        "step ms": lambda m: number(m["time_between_output_tokens_ms"] or None),
        "decode tokens/s": lambda m: number(m["decode_throughput_tokens_per_sec"]),
        "of limit ": lambda m: percent(m["decode_limit_share"]),
        "peak GiB": lambda m: number(m["peak_memory_gb"] * 1e9 / GIB),
    }
    return [sweep_table(results, columns)]


def sweep_table(results: Results, columns: Columns, checked: bool = True) -> Table:
    """A row for each cell: its swept settings, then the columns, each a function of its metrics."""
    names = swept(results.cells)
    rows = [
        [setting(cell["settings"].get(name)) for name in names]
        + ["-" if "error" in cell else column(cell["metrics"]) for column in columns.values()]
        + [verdict(cell)] * checked
        for cell in results.cells
    ]
    return Table("", [SHORT_NAMES.get(name, name) for name in names] + [*columns] + ["check"] * checked, rows)


def _phases(cell: Cell) -> Table:
    m = cell["metrics"]

    def row(phase: str, title: str, latency: str) -> list[str]:
        times = [number(m[f"{latency}{rank}_ms"] or None) for rank in ("", "_p50", "_p90", "_p99")]
        speed, share = number(m[f"{phase}_throughput_tokens_per_sec"]), percent(m[f"{phase}_limit_share"])
        return [title, speed, *times, share, m[f"{phase}_bound"] or "-"]

    rows = [
        row("prefill", "prefill", "time_to_first_token"),
        row("decode", "decode step", "time_between_output_tokens"),
    ]
    return Table("", ["", "tokens/s", "mean ms", "p50", "p90", "p99", "of limit", "limit"], rows)


def _totals(cell: Cell) -> Table:
    m, check = cell["metrics"], cell["check"]
    memory = f"weights {gib(m['weight_bytes'])}, cache {gib(m['cache_bytes'])}, peak {gib(m['peak_memory_gb'] * 1e9)}"
    compiled = (
        f", of {m['graphs_compiled']} compiled in {number(m['compile_time_ms'])} ms" if "compile_time_ms" in m else ""
    )
    error = f", within {check['error']:.1e} of the reference over {check['steps']} steps" if check["passed"] else ""
    rows = [
        ["total", f"{number(m['total_time_ms'])} ms, {number(m['throughput_tokens_per_sec'])} tokens/s"],
        ["untimed", f"load {number(m['load_time_ms'])} ms, warm-up {number(m['warmup_time_ms'])} ms"],
        ["graphs", f"{m['graphs_recorded']}{compiled}"],
        ["memory", memory],
        ["check", verdict(cell) + error],
    ]
    return Table("", [], rows)
