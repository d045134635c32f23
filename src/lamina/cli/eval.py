"""Perplexity, KL divergence and top-1 agreement against the unquantised model, on a text."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lamina.bench.results import current_versions
from lamina.bench.tables import Table, gib, number, setting
from lamina.cli import flags as shared
from lamina.cli import sweeps
from lamina.cli.parser import Parser, positive_number
from lamina.cli.terminal import progress, write_lines, write_table
from lamina.errors import UsageError
from lamina.files.text import read_text
from lamina.files.writing import check_writable, write_json

if TYPE_CHECKING:
    from lamina.loading import Loaded

EXAMPLE = "lamina eval HuggingFaceTB/SmolLM2-135M-Instruct --text book.txt --quant int8,fp8,nvfp4"
DEFAULT_BUDGET = 0.002
UNQUANTISED = {"quant": "none", "enable_nvfp4": False, "dtype": "auto", "kv_dtype": "float32"}


def add_flags(parser: Parser) -> None:
    shared.add_text_flags(parser)
    parser.add_argument(
        "--per-layer", action="store_true", help="rank the layers' caches for --kv-dtype (default: fp8)"
    )
    budget = f"with --per-layer, the mean KL that the printed mapping must meet (default: {DEFAULT_BUDGET})"
    parser.add_argument("--kl-budget", type=positive_number, metavar="KL", help=budget)
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the results")
    shared.add_model_flags(parser, swept=True)


def run(flags: shared.Flags) -> int:
    model, text = shared.model_of(flags), read_text(flags["text"])
    cache_format = _per_layer_format(flags)
    variants = sweeps.variants_of({"weights": "real"} | flags, model)
    if "json" in flags:
        check_writable(flags["json"])
    from lamina.bench import quality
    from lamina.loading import open_model

    reference = quality.in_float32(open_model(model, variants[0].model_copy(update=UNQUANTISED)))
    windows = quality.windows_of(text, reference, *shared.text_limits(flags))
    models = [open_model(model, settings) for settings in variants]
    with progress() as show:
        if cache_format:
            cells = [_by_layer(reference, models[0], cache_format, flags, windows, lambda done: show("ranking", done))]
        else:
            qualities = quality.compare(reference, models, windows, lambda done: show("comparing", done))
            cells = [_cell(loaded, own.metrics()) for loaded, own in zip(models, qualities, strict=True)]
    if "json" in flags:
        write_json(flags["json"], {"format": 1, "kind": "eval", "versions": current_versions(), "cells": cells})
    _show(model, cells, cache_format)
    return 0


def _per_layer_format(flags: shared.Flags) -> str | None:
    """Takes it out of the flags: the layers start in 16 bits."""
    if not flags.get("per_layer"):
        if "kl_budget" in flags:
            raise UsageError("--kl-budget needs --per-layer")
        return None
    formats = flags.pop("kv_dtype", ["fp8"])
    if formats not in (["fp8"], ["int8"]) or any(len(flags.get(name, ())) > 1 for name in shared.SWEPT_SETTINGS):
        raise UsageError("--per-layer takes one model, and one --kv-dtype: fp8 or int8")
    return formats[0]


def _by_layer(
    reference: "Loaded", loaded: "Loaded", name: str, flags: shared.Flags, windows: list[list[int]], show: Any
) -> dict[str, Any]:
    from lamina.bench.quality import choose_layers
    from lamina.ops.kv_formats import KV_DTYPES

    choice = choose_layers(reference, loaded, KV_DTYPES[name], flags.get("kl_budget", DEFAULT_BUDGET), windows, show)
    cell: dict[str, Any] = _cell(loaded, choice.quality.metrics()) | {"layer_kl_divergence": choice.sensitivities}
    cell["settings"]["kv_dtype"] = {"default": "float16"} | {str(index): name for index in choice.layers}
    return cell


def _cell(loaded: "Loaded", metrics: dict[str, float]) -> dict[str, Any]:
    return {"settings": loaded.describe(), "metrics": metrics | {"weight_bytes": loaded.loader.nbytes}}


def _show(model: str, cells: list[dict[str, Any]], cache_format: str | None) -> None:
    first, mapping = cells[0]["metrics"], cells[0]["settings"]["kv_dtype"]
    write_lines([f"{model}: unquantised perplexity {first['reference_perplexity']:.3f} on {first['tokens']:,} tokens"])
    if cache_format:
        ranked = sorted(enumerate(cells[0]["layer_kl_divergence"]), key=lambda layer: -layer[1])
        rows = [[str(index), f"{kl:.6f}", mapping.get(str(index), "float16")] for index, kl in ranked]
        write_table(Table("", ["layer", f"KL in {cache_format} alone", "chosen"], rows))
    rows = [
        [setting("mixed" if isinstance(s[name], dict) else s[name]) for name in shared.SWEPT_SETTINGS]
        + [
            gib(m["weight_bytes"]),
            f"{m['perplexity']:.3f}",
            f"{m['kl_divergence']:.5f}",
            number(100 * m["top1_agreement"]) + "%",
        ]
        for s, m in ((cell["settings"], cell["metrics"]) for cell in cells)
    ]
    write_table(Table("", [*shared.SWEPT_SETTINGS, "weights", "perplexity", "KL", "top-1 agreement"], rows))
    if cache_format:
        write_lines(["", f"--kv-dtype '{json.dumps(mapping)}'"])
