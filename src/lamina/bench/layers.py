"""`lamina layers`: a sweep over a slice of a model."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from lamina.bench.card_limits import describe_card
from lamina.bench.journal import Journal
from lamina.bench.limits import DriftProbes, last_level_cache, measure_machine
from lamina.bench.results import Results
from lamina.bench.routing import RoutingRecord, routers_of
from lamina.bench.slice import Replay, SliceCell, SliceShape
from lamina.bench.sweep import Progress
from lamina.config import Settings
from lamina.distributed.group import join
from lamina.errors import FileError, LaminaError, RankError, UsageError, first_line, notice
from lamina.layers.cost import Work, cost_of
from lamina.loader.loaded_model import LoadedModel
from lamina.loader.open import COMPILED_MODES, open_model
from lamina.ops.collective import Ranks, Sharding
from lamina.utils import host

EXPERT_COUNTS = ("n_routed_experts", "num_local_experts", "num_experts")
CACHE_MULTIPLE = 8  # The copies of a slice read this many times the device's last cache, or are a whole model's layers.
TURN = 10  # runs of one variant before the next one's


@dataclass(frozen=True)
class SliceSweep:
    model: str
    variants: Sequence[Settings]
    shapes: Sequence[SliceShape]
    layer_indices: Sequence[int]
    balance_method: str
    scaled_from: int | None
    attention_dp: bool
    recorded: bool
    warmup_times: int
    run_times: int
    replay_path: Path | None = None
    replay_iterations: tuple[int | None, int | None] = (None, None)
    against: Path | None = None  # a profiled result of the whole model
    inactive: Mapping[str, str] = field(default_factory=dict)


def run_slices(sweep: SliceSweep, path: Path | None, progress: Progress) -> Results:
    replay = (
        Replay(RoutingRecord.read(sweep.replay_path), slice(*sweep.replay_iterations)) if sweep.replay_path else None
    )
    whole = Results.read(sweep.against) if sweep.against else None
    if whole and not any(cell.get("profile") for cell in whole.measured):
        raise FileError(f"{sweep.against} has no profile; make one with `lamina bench --profile --json`")
    progress(f"opening {sweep.model}", 0)
    models, inactive = [_open_slice(sweep, settings) for settings in sweep.variants], dict(sweep.inactive)
    if not routers_of(models[0].model):
        if replay:
            raise UsageError("these layers have no experts, so there is no routing to replay; choose others")
        unused = {"balance_ratio": any(s.balance_ratio is not None for s in sweep.shapes)}
        inactive |= {name: "these layers have no experts" for name, given in unused.items() if given}
    for name, reason in inactive.items():
        notice(f"{name} has no effect: {reason}")
    progress("measuring the machine", 0)
    results = Results("layers", measure_machine(models[0].threads, models[0].layout.device))
    journal = Journal(results, sweep, len(sweep.shapes) * len(models), path, models[0].model.group)
    with host.torch_threads(models[0].threads):
        for place, shape in enumerate(sweep.shapes):
            progress(f"batch {shape.batch_size}, query {shape.seq_len_q}", place / len(sweep.shapes))
            waiting = {place * len(models) + index: loaded for index, loaded in enumerate(models)}
            waiting = {index: loaded for index, loaded in waiting.items() if not journal.has(index)}
            for index, outcome in _take_turns(sweep, shape, waiting, replay).items():
                cell = {"settings": _describe(sweep, waiting[index], shape), "inactive": inactive} | outcome
                if whole and "metrics" in cell:
                    cell["metrics"] |= _in_whole_model(whole, cell)
                journal.add(index, cell)
    return results


def _take_turns(
    sweep: SliceSweep, shape: SliceShape, models: dict[int, LoadedModel], replay: Replay | None
) -> dict[int, dict[str, Any]]:
    cells, outcomes = {}, {}
    for index, loaded in models.items():
        try:
            cell = SliceCell(loaded, sweep.layer_indices, shape, sweep.recorded)
            cell.route(sweep.balance_method, replay)
            cell.warm_up(sweep.warmup_times)
            cells[index] = cell, DriftProbes(loaded)
        except RankError:
            raise
        except (LaminaError, MemoryError, RuntimeError) as error:
            outcomes[index] = {"error": first_line(error)}
    for start in range(0, sweep.run_times, TURN):
        for cell, controls in cells.values():
            for _ in range(min(TURN, sweep.run_times - start)):
                cell.iterate()
            controls.sample()
    return outcomes | {index: cell.result() | {"controls": own.rates} for index, (cell, own) in cells.items()}


def _open_slice(sweep: SliceSweep, settings: Settings) -> LoadedModel:
    group, indices = join(settings.parallel), list(sweep.layer_indices)
    scale = sweep.scaled_from or group.size
    if scale < group.size:
        raise UsageError(f"scaled_from is {scale}, but {group.size} ranks are running; give at least that")
    if settings.mode in COMPILED_MODES:
        raise UsageError(f"mode {settings.mode} leaves no ops of its own to time; use mode graph or eager")
    if settings.offload_cache:
        raise UsageError("offload_cache overlaps a layer's copy with other layers, so it needs `lamina bench`; drop it")
    if scale > group.size and settings.weights == "real":
        raise UsageError("scaled_from changes the model's shape, so it needs random weights; drop one of them")
    attention = Ranks() if sweep.attention_dp else Ranks(group.index, scale, group)
    sharding = Sharding(attention, Ranks(group.index, group.size, group), whole_experts=settings.parallel != "tp")
    edit = partial(_fit_config, indices=indices, scale=scale, ranks=group.size)
    opened = partial(open_model, sweep.model, settings, sharding=sharding, edit_config=edit, sized_by_caller=True)
    one = opened(only_layers=indices)
    touched = sum(cost_of(layer, Work([range(1)])).bytes for layer in one.model.get_submodule("layers").children())
    room = group.free_memory(one.layout.device) // (3 * len(sweep.variants) * max(1, one.loader.nbytes))
    cache_bytes = describe_card(one.card.device)["gpu_cache_bytes"] if one.card else last_level_cache()
    copies = min(-(-CACHE_MULTIPLE * cache_bytes // touched), one.config.num_hidden_layers // len(indices), room)
    copies = group.first(copies)
    return opened(only_layers=indices * copies) if copies > 1 else one


def _fit_config(config: PreTrainedConfig, indices: list[int], scale: int, ranks: int) -> None:
    if max(indices) >= config.num_hidden_layers:
        raise UsageError(f"there is no layer {max(indices)}; this model's run from 0 to {config.num_hidden_layers - 1}")
    name = next((name for name in EXPERT_COUNTS if getattr(config, name, None)), None)
    if name is None or scale == ranks:
        return
    total, top_k = getattr(config, name), config.num_experts_per_tok
    if total % scale or total // scale * ranks < top_k:
        sizes = ", ".join(
            str(size) for size in range(1, total + 1) if total % size == 0 and total // size * ranks >= top_k
        )
        raise UsageError(
            f"scaled_from {scale} cannot split {total} experts with {top_k} for each token; use one of {sizes}"
        )
    setattr(config, name, left := total // scale * ranks)
    groups = getattr(config, "n_group", None) or 1
    if left % groups or left // groups * (getattr(config, "topk_group", None) or 1) < top_k:
        config.n_group = config.topk_group = 1  # One rank's experts are too few to form the groups.


def _describe(sweep: SliceSweep, loaded: LoadedModel, shape: SliceShape) -> dict[str, Any]:
    own = {"layer_indices": list(sweep.layer_indices), "scaled_from": sweep.scaled_from}
    own |= {
        "enable_attention_dp": sweep.attention_dp,
        "use_cuda_graph": sweep.recorded and loaded.new_runner().can_record,
    }
    routing = "replayed" if sweep.replay_path else sweep.balance_method if routers_of(loaded.model) else None
    counts = {"balance_method": routing, "warmup_times": sweep.warmup_times, "run_times": sweep.run_times}
    return loaded.describe() | own | asdict(shape) | counts


def _in_whole_model(whole: Results, cell: dict[str, Any]) -> dict[str, Any]:
    """The same layers' time in the profiled cell of the same model, batch and formats whose length is nearest."""
    own, phase = cell["settings"], "prefill" if cell["settings"]["run_type"] == "CTX" else "decode"

    def distance(other: dict[str, Any]) -> float:
        prompt, new = other["settings"].get("input_length") or 0, other["settings"].get("output_length") or 0
        return abs(prompt - own["seq_len_q"]) if phase == "prefill" else abs(prompt + new / 2 - own["seq_len_kv_cache"])

    same = ("model", "batch_size", "mode", "dtype", "quant")
    alike = [c for c in whole.measured if c.get("profile") and all(c["settings"].get(n) == own[n] for n in same)]
    rows = min(alike, key=distance)["profile"].get(phase, []) if alike else []
    if not {*own["layer_indices"]} <= {row["layer"] for row in rows}:
        notice(
            f"no profiled cell has these layers and the same {', '.join(same)}, so there is nothing to set beside them"
        )
        return {}
    return {"whole_model_us": sum(row["time_us"] for row in rows if row["layer"] in own["layer_indices"])}
