"""`lamina plan`: what a run would need, and how fast it could go, without loading any weights."""

import bisect
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cache
from typing import Any

from lamina.backends import Backend, machine_backend
from lamina.bench.describe import describe_model
from lamina.bench.machine import measure_machine
from lamina.bench.phases import Phases
from lamina.bench.results import CellResult, Metrics, Results
from lamina.bench.roofline import add_limit_metrics
from lamina.bench.workload import Shape
from lamina.cache import CacheShape
from lamina.config import Settings
from lamina.distributed.sharding import Shard, Sharding
from lamina.engine.sizing import shape_within
from lamina.errors import LaminaError, UsageError
from lamina.layers.cost import Work
from lamina.loader.loaded_model import LoadedModel
from lamina.loader.open import open_model
from lamina.runner.footprint import Footprint, footprint

MAX_BATCH_SIZE = 2**16


@dataclass(frozen=True)
class Target:
    """What each rank has. None is as on this machine."""

    memory_bytes: float | None = None
    bandwidth_bytes_per_s: float | None = None
    peak_flops: float | None = None
    ranks: int = 1
    expert_parallel: bool = False


def plan(model: str, variants: list[Settings], shapes: list[Shape], target: Target) -> Results:
    shard = Shard(rank=0, world_size=target.ranks)
    sharding = Sharding(shard, shard, target.expert_parallel)
    models = [
        open_model(model, settings, check_memory=False, download=False, sharding=sharding) for settings in variants
    ]
    machine = _machine(target, models[0].backend)
    cells: list[CellResult] = []
    for shape in shapes:
        for loaded in models:
            outcome: dict[str, Any]
            try:
                outcome = {"inactive": {}, "metrics": _metrics(loaded, shape, machine)}
            except LaminaError as error:
                outcome = {"error": str(error)}
            cells.append(CellResult(index=len(cells), settings=describe_model(loaded) | asdict(shape), **outcome))
    return Results(kind="plan", machine=machine, cells=cells)


def _machine(target: Target, backend: Backend) -> dict[str, Any]:
    """This one, with the target's figures in place of its own."""
    if target.bandwidth_bytes_per_s and target.peak_flops:
        machine = machine_backend(backend).describe_machine() | {"name": "a stated machine"}
    else:
        machine = measure_machine(backend)
        if target.bandwidth_bytes_per_s or target.peak_flops:
            machine["name"] += ", in part as stated"
    if target.bandwidth_bytes_per_s:
        machine["bandwidth_bytes_per_s"] = target.bandwidth_bytes_per_s
    if target.peak_flops:  # It holds for every compute type.
        machine = {name: value for name, value in machine.items() if not name.endswith("_peak_flops")}
        machine["peak_flops"] = target.peak_flops
    machine["usable_memory_bytes"] = int(target.memory_bytes or backend.free_memory())
    return machine


def _metrics(loaded: LoadedModel, shape: Shape, machine: dict[str, Any]) -> Metrics:
    settings = loaded.settings
    batch_size = shape.batch_size
    prompt_length = shape.input_length or 0
    length = prompt_length + shape.output_length
    limit = min(filter(None, [loaded.model.position_limit, settings.max_cache_len]), default=length)
    if length > limit:
        raise UsageError(f"{length} tokens are more than the limit of {limit}; shorten the input or the output")

    def cache_shape(batch_size: int) -> CacheShape:
        shape = shape_within(settings, CacheShape(batch_size, settings.max_cache_len or length))
        return shape.union(CacheShape(batch_size, length))  # The whole batch runs at once.

    @cache
    def footprint_of(batch_size: int) -> Footprint:
        return footprint(
            loaded.model,
            loaded.cache_layout,
            loaded.backend,
            loaded.weight_store.nbytes,
            cache_shape(batch_size),
            prompt_tokens=batch_size * prompt_length,
        )

    prefill = Work([range(prompt_length)] * batch_size)
    phases = Phases(loaded, prefill, [(prompt_length, shape.output_length)] * batch_size)
    metrics = phases.cost_metrics()
    add_limit_metrics(machine, metrics)
    needed = footprint_of(batch_size)
    memory_bytes = machine["usable_memory_bytes"]
    steps = phases.num_decode_steps
    decode_ms = metrics["decode_limit_ms"]
    return metrics | {
        "weight_bytes": needed.weights,
        "cache_bytes": needed.cache,
        "cache_bytes_by_kind": loaded.cache_layout.bytes_by_kind(cache_shape(batch_size)),
        "scratch_bytes": needed.scratch,
        "total_bytes": needed.total,
        "fits": needed.total <= memory_bytes,
        "largest_batch_size": _largest_batch_size(footprint_of, memory_bytes),
        "decode_step_limit_ms": decode_ms / steps if steps else None,
        "decode_limit_tokens_per_sec": 1000 * steps * batch_size / decode_ms if steps else None,
    }


def _largest_batch_size(footprint_of: Callable[[int], Footprint], memory_bytes: int) -> int:
    smallest = footprint_of(1)
    if smallest.total > memory_bytes:
        return 0
    bytes_per_slot = max(1, footprint_of(2).cache - smallest.cache)
    upper_bound = min(MAX_BATCH_SIZE, (memory_bytes - smallest.weights) // bytes_per_slot)
    return bisect.bisect_right(range(1, upper_bound + 1), memory_bytes, key=lambda size: footprint_of(size).total)
