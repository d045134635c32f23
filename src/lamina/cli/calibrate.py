"""`lamina calibrate`."""

from pathlib import Path

from lamina.cli import flags as common
from lamina.cli.parser import Parser
from lamina.cli.terminal import progress, write_lines
from lamina.config import Settings
from lamina.errors import UsageError
from lamina.loader.calibration.quant_config import DEFAULT_STATISTICS, QuantConfig
from lamina.utils.files.text import read_passage


def add_flags(parser: Parser) -> None:
    common.add_text_flags(parser)
    help_text = f"where the statistics go; by default, where --quant's file says, or {DEFAULT_STATISTICS}"
    parser.add_argument("--dump-stats-path", "--output", metavar="PREFIX", help=help_text)
    common.add_model_flags(parser)


def run(flags: common.Flags) -> int:
    model = common.model_of(flags)
    settings = Settings.of(common.settings_of(flags))
    text = read_passage(flags["text"])
    if settings.scheme_name:
        raise UsageError(f"{settings.scheme_name} needs no statistics; give --quant a QUANT_CONFIG file, or drop it")
    quant_config = QuantConfig(mode="measure")
    if settings.quant_config_path:
        quant_config = QuantConfig.read(Path(settings.quant_config_path))
    prefix = flags.get("dump_stats_path", quant_config.dump_stats_path)
    quant_config = quant_config.model_copy(update={"mode": "measure", "dump_stats_path": prefix})
    from lamina.bench.quality import windows_of
    from lamina.engine.core import EngineCore
    from lamina.loader.open import open_model

    loaded = open_model(model, settings, quant_config=quant_config)
    core = EngineCore(loaded)
    windows = windows_of(text, loaded, *common.text_limits(flags))
    with progress() as show:
        for index, window in enumerate(windows):
            show("measuring", index / len(windows))
            list(core.prefill(window))
    write_lines([f"measured {sum(map(len, windows)):,} tokens into {quant_config.statistics_path}"])
    return 0
