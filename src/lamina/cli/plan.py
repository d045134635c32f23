"""`lamina plan`."""

import atexit
import gc

from lamina.bench.tables import tables_of
from lamina.cli import compat_flags, sweeps
from lamina.cli import flags as common
from lamina.cli.parser import Parser, quantity, whole_number
from lamina.cli.terminal import progress
from lamina.utils.files.writing import check_outputs
from lamina.utils.startup import gc_paused


def add_flags(parser: Parser) -> None:
    sweeps.add_output_flags(parser, resumes=False)
    group = parser.add_argument_group("the machine, for each rank (default: this one)")
    group.add_argument("--memory", type=quantity("B", 2**30), metavar="80GiB", help="a bare number is GiB")
    group.add_argument("--bandwidth", type=quantity("B/S", 1e9), metavar="3.35TB/s", help="a bare number is GB/s")
    flops = quantity("FLOP/S|FLOPS|FLOP", 1e9)
    group.add_argument("--flops", "--peak-flops", type=flops, metavar="989TFLOP/s", help="a bare number is GFLOP/s")
    group.add_argument("--ranks", "--world-size", type=whole_number(1, 2**16), metavar="N", help="that share the model")
    sweeps.add_shape_flags(parser)
    common.add_model_flags(parser, swept=True)
    compat_flags.add_flags(parser)


@gc_paused()  # The imports, and the lists that each dry run makes for its slots, would set off full collections.
def run(flags: common.Flags) -> int:
    atexit.register(gc.freeze)  # Collecting PyTorch's objects at the exit would add a tenth to the time.
    inactive = compat_flags.translate(flags)
    check_outputs([flags.get("json")], common.input_files(flags))
    model = common.model_of(flags)
    parallel = flags.get("parallel")
    shapes = sweeps.shapes_of(flags)
    is_another_machine = "bandwidth" in flags or "flops" in flags
    if is_another_machine and flags.get("compress_weights", "auto") == "auto":  # That would judge by this CPU.
        flags["compress_weights"] = False
    variants = sweeps.variants_of(flags, model)
    from lamina.bench.plan import Target, plan

    ranks = 1 if parallel == "none" else flags.get("ranks", 1)
    target = Target(flags.get("memory"), flags.get("bandwidth"), flags.get("flops"), ranks, parallel == "ep")
    with progress() as show:
        show(f"sizing {model}", 0)
        results = plan(model, variants, shapes, target)
    for cell in results.measured:
        cell.inactive = inactive
    if "json" in flags and results.measured:
        results.save(flags["json"])
    return sweeps.print_results(results, tables_of(results))
