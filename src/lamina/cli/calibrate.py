"""`lamina calibrate`."""

from pathlib import Path

from lamina.cli import flags as shared
from lamina.cli.parser import Parser
from lamina.cli.terminal import progress, write_lines
from lamina.config import Settings
from lamina.errors import UsageError
from lamina.loader.calibration.quant_config import DEFAULT_STATISTICS, QuantConfig
from lamina.utils.files.text import read_passage


def add_flags(parser: Parser) -> None:
    shared.add_text_flags(parser)
    where = f"where the statistics go; by default, where --quant's file says, or {DEFAULT_STATISTICS}"
    parser.add_argument("--dump-stats-path", "--output", metavar="PREFIX", help=where)
    shared.add_model_flags(parser)


def run(flags: shared.Flags) -> int:
    model, settings, text = shared.model_of(flags), Settings.of(shared.settings_of(flags)), read_passage(flags["text"])
    if settings.format_name:
        raise UsageError(f"{settings.format_name} needs no statistics; give --quant a QUANT_CONFIG file, or drop it")
    recipe = QuantConfig.read(Path(settings.recipe_path)) if settings.recipe_path else QuantConfig(mode="measure")
    prefix = flags.get("dump_stats_path", recipe.dump_stats_path)
    recipe = recipe.model_copy(update={"mode": "measure", "dump_stats_path": prefix})
    from lamina.api import Engine
    from lamina.bench.quality import windows_of
    from lamina.loader.open import open_model

    loaded = open_model(model, settings, recipe=recipe)
    engine, windows = Engine(loaded), windows_of(text, loaded, *shared.text_limits(flags))
    with progress() as show:
        for index, window in enumerate(windows):
            show("measuring", index / len(windows))
            engine._read(window)
    write_lines([f"measured {sum(map(len, windows)):,} tokens into {recipe.statistics_path}"])
    return 0
