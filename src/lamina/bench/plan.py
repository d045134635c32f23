"""What a run would need, and how fast it could go, without loading any weights."""

import bisect
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import torch

from lamina.bench.limits import describe_machine, measure_machine, rate_against
from lamina.bench.results import Results
from lamina.bench.workload import Phases, Shape
from lamina.cache import CacheShape
from lamina.config import Settings
from lamina.engine.request import Footprint, footprint
from lamina.errors import LaminaError, UsageError
from lamina.layers.cost import Work
from lamina.loader.loaded_model import LoadedModel
from lamina.loader.open import open_model
from lamina.ops.collective import Ranks, Sharding
from lamina.utils import devices

MAX_ROWS = 2**16


@dataclass(frozen=True)
class Target:
    """What each rank has. None is as on this machine."""

    memory_bytes: float | None = None
    bandwidth_bytes_per_s: float | None = None
    peak_flops: float | None = None
    ranks: int = 1
    whole_experts: bool = False


def plan(model: str, variants: list[Settings], shapes: list[Shape], target: Target) -> Results:
    ranks = Ranks(0, target.ranks)
    sharding = Sharding(ranks, ranks, target.whole_experts)
    models = [open_model(model, s, sized_by_caller=True, downloads=False, sharding=sharding) for s in variants]
    machine, cells = _machine(target, models[0].threads, models[0].layout.device), list[dict[str, Any]]()
    for shape in shapes:
        for loaded in models:
            settings = loaded.describe() | asdict(shape)
            try:
                cells.append({"settings": settings, "inactive": {}, "metrics": _metrics(loaded, shape, machine)})
            except LaminaError as error:
                cells.append({"settings": settings, "error": str(error)})
    return Results("plan", machine, [{"index": index} | cell for index, cell in enumerate(cells)])


def _machine(target: Target, threads: int, device: torch.device) -> dict[str, Any]:
    stated: dict[str, Any] = {
        name: getattr(target, name) for name in ("bandwidth_bytes_per_s", "peak_flops") if getattr(target, name)
    }
    machine: dict[str, Any] = (describe_machine if len(stated) == 2 else measure_machine)(threads, device)
    if stated:
        machine |= stated | {
            "name": "a stated machine" if len(stated) == 2 else f"{machine['name']}, in part as stated"
        }
    if target.peak_flops:
        machine = {name: value for name, value in machine.items() if not name.endswith("_peak_flops")}
    return machine | {"usable_memory_bytes": int(target.memory_bytes or devices.free_memory(device))}


def _metrics(loaded: LoadedModel, shape: Shape, machine: dict[str, Any]) -> dict[str, Any]:
    prompt, memory, settings = shape.input_length or 0, machine["usable_memory_bytes"], loaded.settings
    length = prompt + shape.output_length
    if length > (limit := min(filter(None, [loaded.model.position_limit, settings.max_cache_len, length]))):
        raise UsageError(f"{length} tokens are more than the limit of {limit}; shorten the input or the output")

    def extent(rows: int) -> CacheShape:
        return CacheShape(max(rows, settings.max_batch_size or 0), settings.max_cache_len or length)

    def needs(rows: int) -> Footprint:
        return footprint(loaded.model, loaded.layout, loaded.kernels, loaded.loader.nbytes, extent(rows), rows * prompt)

    rows, steps, kinds = shape.batch_size, shape.output_length - 1, Counter[str]()
    for spec, dtype in zip(loaded.layout.specs, loaded.layout.dtypes, strict=True):
        kinds[spec.kind] += spec.nbytes(extent(rows), dtype)
    phases = Phases(loaded, Work([range(prompt)] * rows), [(prompt, shape.output_length)] * rows)
    need, times = needs(rows), phases.work()
    rate_against(machine, [{"metrics": times}])
    return times | {
        "weight_bytes": need.weights,
        "cache_bytes": need.cache,
        "cache_bytes_by_kind": dict(kinds),
        "scratch_bytes": need.scratch,
        "total_bytes": need.total,
        "fits": need.total <= memory,
        "largest_batch_size": _largest_batch(needs, memory),
        "decode_step_limit_ms": times["decode_limit_ms"] / steps if steps else None,
        "decode_limit_tokens_per_sec": 1000 * steps * rows / times["decode_limit_ms"] if steps else None,
    }


def _largest_batch(needs: Callable[[int], Footprint], memory: int) -> int:
    one = needs(1)
    high = min(MAX_ROWS, max(0, memory - one.weights) // max(1, needs(2).cache - one.cache))
    return bisect.bisect_right(range(1, high + 1), memory, key=lambda rows: needs(rows).total)
