"""Some layers of a model, run by themselves on inputs of their own."""

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lamina.bench.card_timing import CardSlices
from lamina.bench.profile import Event, Tally, TimedRecording, Timeline, timed_step
from lamina.bench.routing import RoutingRecord, balanced_choices, routers_of
from lamina.cache import CacheShape, KVCache
from lamina.cache.state import tensors_in
from lamina.engine.request import footprint
from lamina.errors import UsageError
from lamina.layers.cost import Cost, Work, cost_of
from lamina.layers.data_parallel import DataParallel
from lamina.loader.loaded_model import LoadedModel
from lamina.models.base import Decoder
from lamina.ops import AttentionOptions
from lamina.ops.arena import Arena
from lamina.ops.kv_formats import is_scaled
from lamina.runner import GraphKey, ScheduledSequence
from lamina.runner.feeds import InputBuffers
from lamina.utils import devices

MOST_ZEROS = 0.5


@dataclass(frozen=True)
class SliceShape:
    run_type: str  # CTX is prefill, and GEN one decode step
    batch_size: int
    seq_len_q: int
    seq_len_kv_cache: int  # tokens that each row already holds
    balance_ratio: float | None


@dataclass(frozen=True)
class Replay:
    record: RoutingRecord
    iterations: slice


class SliceCell:
    """`loaded` holds the slice several times over. The copies run in turn, so that none stays in the CPU's cache."""

    def __init__(self, loaded: LoadedModel, indices: Sequence[int], shape: SliceShape, recorded: bool) -> None:
        assert isinstance(loaded.model, Decoder)
        self._loaded, self._model, self._indices, self._shape = loaded, loaded.model, indices, shape
        self._recorded, self._copies = recorded, len(loaded.model.blocks) // len(indices)
        # With data-parallel attention each rank attends for rows of its own, and the MLP sees everyone's.
        self._ranks = loaded.loader.sharding.mlp
        self._sets = self._ranks.size if loaded.loader.sharding.attention.size == 1 else 1
        past, self._tokens = shape.seq_len_kv_cache, self._sets * shape.batch_size * shape.seq_len_q
        self._positions = range(past, past + shape.seq_len_q)
        if self._positions.stop > (self._model.position_limit or self._positions.stop):
            raise UsageError(f"the model has {self._model.position_limit} positions; shorten the cache or the query")
        drafts = shape.seq_len_q - 1 if shape.run_type == "GEN" else 0
        extent = CacheShape(shape.batch_size, self._positions.stop, drafts)
        need = footprint(loaded.model, loaded.layout, None, loaded.loader.pending_bytes, extent, self._tokens)
        activations = 4 * self._tokens * 8 * max(matrix.inputs for matrix in loaded.loader.matrices)
        way_out = "try --scaled-from, --quant nvfp4, fewer layers or a smaller batch"
        device = loaded.layout.device
        devices.require_memory(device, "this slice", need.total + activations, way_out)
        loaded.loader.load()
        self._cache, self._generator = KVCache(loaded.layout, extent), torch.Generator().manual_seed(0)
        self._fill_cache()
        step_shape = GraphKey(self._tokens, shape.seq_len_q, 0, AttentionOptions(), extent.capacity)
        self._buffers = InputBuffers(step_shape, device)
        ids = torch.randint(
            self._model.vocab_size, (self._sets * shape.batch_size, shape.seq_len_q), generator=self._generator
        )
        self._buffers.fill(
            [ScheduledSequence(row % shape.batch_size, own, past, 0, 0) for row, own in enumerate(ids.tolist())]
        )
        state = self._model.blocks[0].state_shape(self._model.embedding.table.inputs)
        self._x = self._output = torch.randn(self._tokens, *state, generator=self._generator).to(device)
        for block in self._model.blocks if self._sets > 1 else ():
            if not isinstance(block.attention, DataParallel):
                block.attention = DataParallel(block.attention, self._ranks)
        self._timeline, self._tally = Timeline(self._model, [*indices] * self._copies), Tally()
        self._tapes: dict[int, tuple[TimedRecording, Tensor]] = {}
        self._routers, self._replayed = routers_of(self._model), dict[int, list[Tensor]]()
        self._hit: dict[nn.Module, float] = {}
        self._times: list[float] = []
        self._problem: str | None = None
        self._passes, self._arena = 0, Arena()
        padded = recorded and shape.run_type == "GEN"
        self._on_card = loaded.card and CardSlices(loaded.card, self._timeline, self._forward, padded, recorded)

    def route(self, method: str, replay: Replay | None) -> None:
        """The router still runs; only its choice is replaced."""
        for position, router in self._routers.items():
            routing, layer, router.forced = router.routing, self._indices[position % len(self._indices)], None
            if replay:
                self._replayed[position] = steps = _steps_to_replay(replay, layer, (self._tokens, routing.top_k))
                if replay.record.experts != routing.experts:
                    raise UsageError(
                        f"the record is of {replay.record.experts} experts, and this model has {routing.experts}"
                    )
                router.forced, self._hit[router] = steps[0].clone(), float(np.mean([len(s.unique()) for s in steps]))
            elif method != "NotModified":
                ratio = self._shape.balance_ratio
                sizes = self._tokens // self._sets, routing.experts, routing.top_k, self._ranks.size
                sets = [balanced_choices(method, ratio, *sizes, range(own, self._sets)) for own in range(self._sets)]
                router.forced = torch.cat(sets)
            if router.forced is not None:
                router.forced = router.forced.to(self._x.device)

    def warm_up(self, runs: int) -> None:
        """The first run is op by op, to check its output and count the experts that it hits."""
        for router in self._routers.values():
            router.observer = lambda choices, router=router: self._hit.setdefault(router, len(choices.unique()))
        card, on_cpu = self._loaded.card, (self._timeline, self._model, self._loaded.kernels, self._arena)
        with card.forms(padded=False).running() if card else timed_step(*on_cpu):
            output = self._forward(0)
        self._problem = problem_in(output)
        for router in self._routers.values():
            router.observer = None
        for _ in range(max(self._copies, runs)):
            self._run()

    def iterate(self) -> None:
        seconds, events = self._run()
        self._times.append(seconds)
        self._tally.add(events, seconds, 1)

    def result(self) -> dict[str, Any]:
        loaded, count, problem = self._loaded, len(self._indices), self._problem or problem_in(self._output)
        work = Work([self._positions] * self._shape.batch_size, self._hit, self._sets)
        layers = zip(self._model.blocks[:count], loaded.layout.specs, loaded.layout.dtypes, strict=False)
        cost = sum(
            (
                cost_of(block, work) + Cost(len(work.runs) * spec.bytes_touched(self._positions, dtype))
                for block, spec, dtype in layers
            ),
            Cost(),
        )
        times = 1e6 * np.array(self._times)
        metrics = {
            "mean_us": float(times.mean()),
            "median_us": float(np.median(times)),
            "min_us": float(times.min()),
            "max_us": float(times.max()),
            "p90_us": float(np.percentile(times, 90)),
            "time_per_layer_us": float(times.mean()) / count,
            "dot": loaded.dot_for(self._tokens),
            "weight_bytes": loaded.loader.nbytes // self._copies,
            "cache_bytes": self._cache.nbytes // self._copies,
            "copies": self._copies,
        }
        phase = "prefill" if self._shape.run_type == "CTX" else "decode"
        return {
            "metrics": metrics | asdict(cost),
            "samples": {"run_times": (times / 1000).tolist()},
            "check": {"passed": problem is None, "reason": problem},
            "profile": {
                "prefill": [],
                "decode": [],
                phase: self._tally.rows(self._timeline.costs(work, loaded.layout)),
            },
        }

    def _run(self) -> tuple[float, list[Event]]:
        """Of the next copy. A recorded one's time is its ops' alone: in a whole model they share one launch."""
        copy, round_, kernels = self._passes % self._copies, self._passes // self._copies, self._loaded.kernels
        self._passes += 1
        for position, steps in self._replayed.items():
            forced = self._routers[position].forced
            assert forced is not None
            forced.copy_(steps[round_ % len(steps)])
        self._timeline.take_events()
        if self._on_card:
            self._on_card.profile((copy + self._copies // 2) % self._copies)
            seconds, self._output = self._on_card.time(copy)
            return seconds, self._timeline.take_events()
        started = time.perf_counter()
        if not (self._recorded and kernels):
            with timed_step(self._timeline, self._model, kernels, self._arena):
                self._output = self._forward(copy)
            return time.perf_counter() - started, self._timeline.take_events()
        if copy in self._tapes:
            tape, self._output = self._tapes[copy]
            tape.replay(self._tokens)
        else:
            tape = TimedRecording(kernels, [self._buffers.step().token_ids, self._x]).on(self._timeline)
            with tape.recording(self._tokens):
                self._tapes[copy] = tape, self._forward(copy)
        events = self._timeline.take_events()
        return sum(event.seconds for event in events), events

    def _forward(self, copy: int) -> Tensor:
        x, step, count = self._x, self._buffers.step(), len(self._indices)
        for position in range(copy * count, (copy + 1) * count):
            x = self._model.blocks[position](x, step, self._cache.layers[position])
        return x

    def _fill_cache(self) -> None:
        """With random entries, as a prefill would leave them: their values do not affect the time."""
        numbers = torch.randn(2**16 + 1, generator=self._generator)
        for tensor in (tensor for layer in self._cache.layers for tensor in layer.tensors()):
            is_scale = tensor.dim() == 4 and tensor.shape[3] == 1
            block = (
                0.03 * numbers.abs() if is_scale else 30 * numbers.clamp(-4, 4) if is_scaled(tensor.dtype) else numbers
            ).to(tensor)
            for part in tensor.view(-1).split(len(block)):
                part.copy_(block[: len(part)])


def problem_in(output: Any) -> str | None:
    """Looks at every tensor, however the output nests them."""
    for tensor in tensors_in(output):
        if not tensor.isfinite().all():
            return "the output holds NaN or infinity"
        if tensor.count_nonzero() < (1 - MOST_ZEROS) * tensor.numel():
            return f"over {MOST_ZEROS:.0%} of the output is zero"
    return None


def _steps_to_replay(replay: Replay, layer: int, shape: tuple[int, int]) -> list[Tensor]:
    recorded = replay.record.steps.get(layer, [])[replay.iterations]
    steps = [choices for choices in recorded if choices.shape == shape]
    if not steps or (replay.iterations != slice(None) and len(steps) < len(recorded)):
        found = ", ".join(sorted({"{} x {}".format(*choices.shape) for choices in recorded})) or "none"
        raise UsageError(
            f"layer {layer} needs steps of {shape[0]} tokens x {shape[1]} experts, and the record has {found}; "
            "match the batch size and the query length, or choose other iterations"
        )
    return steps
