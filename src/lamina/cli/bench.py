"""`lamina bench`."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from lamina.bench import exports
from lamina.bench.results import Results
from lamina.bench.tables import tables_of
from lamina.bench.tree import profile_tables
from lamina.cli import flags as shared
from lamina.cli import sweeps, upstream
from lamina.cli.parser import Parser, whole_number
from lamina.cli.terminal import progress
from lamina.errors import UsageError
from lamina.utils.files.writing import check_outputs, write_json

if TYPE_CHECKING:
    from lamina.bench.sweep import Sweep, SweepRun

WORKLOAD_FLAGS = ("warmup_iterations", "num_iterations", "seed", "use_chat_template", "bad_words")
MAX_ITERATIONS = 10**6


def add_flags(parser: Parser) -> None:
    timed, untimed = whole_number(1, MAX_ITERATIONS), whole_number(0, MAX_ITERATIONS)
    add = parser.add_argument_group("timing").add_argument
    add("--num-iterations", "--n-iterations", type=timed, metavar="N", help="timed (default: 5)")
    add("--warmup-iterations", "--warmup", type=untimed, metavar="N", help="untimed (default: 1)")
    add("--seed", type=whole_number(0, 2**63), metavar="N", help="for random prompts and sampling")
    add("--profile", action="store_true", help="time each op too, in generations of its own")
    add = sweeps.add_output_flags(parser).add_argument
    add("--trace", "--chrome-trace", type=Path, metavar="FILE", help="save the profile as a Chrome trace")
    add("--record-routing", type=Path, metavar="FILE", help="save the experts chosen, for `layers`")
    add("--output-dir", type=Path, metavar="DIR", help="save optimum-habana's results.json here")
    add("--save-results", action="store_true", help="save Thunder's file instead (default: ./results)")
    sweeps.add_shape_flags(parser)
    add = shared.add_prompt_flags(parser, several=True).add_argument
    add("--use-chat-template", action="store_true", help="make each given prompt a user's message")
    parser.add_argument("--bad-words", nargs="+", help=argparse.SUPPRESS)
    parser.add_argument("--max-input-tokens", type=whole_number(-1), help=argparse.SUPPRESS)
    shared.add_model_flags(parser, swept=True)
    shared.add_option_flags(parser, without=["max_new_tokens", "seed", "output_logits", "valid_sequence_lengths"])
    upstream.add_flags(parser)


def run(flags: shared.Flags) -> int:
    folder = flags.get("output_dir", Path("results") if flags.get("save_results") else None)
    outputs = [*map(flags.get, ("json", "trace", "record_routing")), folder and folder / "results.json"]
    check_outputs(outputs, shared.input_files(flags))
    sweep = _sweep_of(flags)
    if folder and not flags.get("save_results") and len(sweep.shapes) * len(sweep.variants) > 1:
        raise UsageError("optimum-habana's file holds one cell; save a sweep with --json or --save-results")
    if "record_routing" in flags and len(sweep.shapes) * len(sweep.variants) > 1:
        raise UsageError("a routing record holds one cell; give one shape and one format")
    from lamina.bench.profile import chrome_trace
    from lamina.bench.sweep import SweepRun

    with progress() as show:
        running = SweepRun(sweep, flags.get("json"), show)
        results = running.run()
    if "trace" in flags and running.events:
        events = [event for index, own in running.events.items() for event in chrome_trace(own, process=index)]
        write_json(flags["trace"], {"traceEvents": events})
    if "record_routing" in flags and running.last_cell and running.last_cell.routing:
        running.last_cell.routing.save(flags["record_routing"])
    if folder:
        _export(results, running, folder, for_thunder=flags.get("save_results", False))
    return sweeps.conclude(results, tables_of(results) + profile_tables(results))


def _sweep_of(flags: shared.Flags) -> "Sweep":
    model, inactive, prompts = shared.model_of(flags), upstream.translate(flags), shared.prompts_of(flags)
    if (most := flags.get("max_input_tokens", 0)) > 0 and flags.setdefault("input_length", [most]) != [most]:
        raise UsageError("--max_input_tokens is another name for --input-length; give one of them")
    if flags.get("use_chat_template") and not prompts:
        raise UsageError("--use-chat-template needs --prompt or --prompts-file: the default prompts are random tokens")
    shapes, variants = sweeps.shapes_of(flags, None if prompts else 128), sweeps.variants_of(flags, model)
    from lamina.bench.sweep import Sweep
    from lamina.bench.workload import Workload

    options = {name: value for name, value in shared.options_of(flags).items() if name != "seed"}
    own = {name: flags[name] for name in WORKLOAD_FLAGS if name in flags}
    own |= {"profile": "profile" in flags or "trace" in flags, "records_routing": "record_routing" in flags}
    workload = Workload(options=options, prompts=prompts, **own)
    return Sweep(model, variants, shapes, workload, inactive)


def _export(results: Results, running: "SweepRun", folder: Path, for_thunder: bool) -> None:
    trusted = [cell for cell in results.measured if cell["check"]["passed"]]  # These formats cannot mark a failure.
    if for_thunder:
        exports.save_for_thunder(trusted, folder)
    elif trusted and running.last_cell:
        exports.save_for_habana(trusted[0], *running.last_cell.texts(), folder)
