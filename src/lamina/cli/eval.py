"""`lamina eval`."""

import json
from typing import TYPE_CHECKING, Any

from lamina.bench.results import Results
from lamina.bench.tables import summary, tables_of
from lamina.cli import flags as shared
from lamina.cli import sweeps
from lamina.cli.parser import Parser, positive_number
from lamina.cli.terminal import progress, write_lines, write_table
from lamina.errors import UsageError
from lamina.utils.files.text import read_passage
from lamina.utils.files.writing import check_outputs

if TYPE_CHECKING:
    from lamina.loader.loaded_model import LoadedModel

DEFAULT_BUDGET = 0.002
UNQUANTISED = {"quant": "none", "enable_nvfp4": False, "dtype": "auto", "kv_dtype": "float32"}


def add_flags(parser: Parser) -> None:
    shared.add_text_flags(parser)
    add = parser.add_argument_group("a cache format for each layer").add_argument
    add("--per-layer", action="store_true", help="rank the layers' caches for --kv-dtype (default: fp8)")
    budget = f"with --per-layer, the mean KL that the printed mapping must meet (default: {DEFAULT_BUDGET})"
    add("--kl-budget", type=positive_number, metavar="KL", help=budget)
    sweeps.add_output_flags(parser, resumes=False)
    shared.add_model_flags(parser, swept=True)


def run(flags: shared.Flags) -> int:
    model, text = shared.model_of(flags), read_passage(flags["text"])
    cache_format = _per_layer_format(flags)
    check_outputs([flags.get("json")], shared.input_files(flags))
    variants = sweeps.variants_of({"weights": "real"} | flags, model)
    from lamina.bench import quality
    from lamina.loader.open import open_model

    with progress() as show:
        show(f"opening {model}", 0)
        reference = quality.in_float32(open_model(model, variants[0].model_copy(update=UNQUANTISED)))
        windows = quality.windows_of(text, reference, *shared.text_limits(flags))
        models = [open_model(model, settings) for settings in variants]
        show("loading", 0)
        if cache_format:
            cells = [_by_layer(reference, models[0], cache_format, flags, windows, lambda done: show("ranking", done))]
        else:
            qualities = quality.compare(reference, models, windows, lambda done: show("comparing", done))
            cells = [_cell(loaded, own.metrics()) for loaded, own in zip(models, qualities, strict=True)]
    results = Results("eval", {}, cells)
    if "json" in flags:
        results.save(flags["json"])
    write_lines(summary(results))
    for table in tables_of(results):
        write_table(table)
    if cache_format:
        write_lines(["", f"--kv-dtype '{json.dumps(cells[0]['settings']['kv_dtype'])}'"])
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
    reference: "LoadedModel", loaded: "LoadedModel", name: str, flags: shared.Flags, windows: list[list[int]], show: Any
) -> dict[str, Any]:
    from lamina.bench.quality import choose_layers
    from lamina.ops.kv_formats import KV_DTYPES

    choice = choose_layers(reference, loaded, KV_DTYPES[name], flags.get("kl_budget", DEFAULT_BUDGET), windows, show)
    cell: dict[str, Any] = _cell(loaded, choice.quality.metrics()) | {"layer_kl_divergence": choice.sensitivities}
    cell["layer_kv_dtype"] = name
    cell["settings"]["kv_dtype"] = {"default": "float16"} | {str(index): name for index in choice.layers}
    return cell


def _cell(loaded: "LoadedModel", metrics: dict[str, float]) -> dict[str, Any]:
    return {"settings": loaded.describe(), "metrics": metrics | {"weight_bytes": loaded.loader.nbytes}}
