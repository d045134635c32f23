"""A call, checked and sized before any work is done."""

from dataclasses import dataclass

from lamina.cache import CacheLayout, CacheShape, KVCacheManager
from lamina.engine.options import DEFAULT_NEW_TOKENS, Options
from lamina.engine.sequence import Sequence
from lamina.errors import UsageError
from lamina.models.base import Model
from lamina.ops.native import Kernels
from lamina.runner import ModelRunner
from lamina.runner.footprint import scratch_bytes
from lamina.utils import host
from lamina.utils.devices import CPU

MAX_AUTOMATIC_ROWS = 64  # Without a max_batch_size, further prompts queue: a CPU gains nothing from more rows.
MAX_LENGTH = 2**30  # Positions are 32-bit.


@dataclass(frozen=True)
class Request:
    sequences: list[Sequence]
    options: Options
    inactive: dict[str, str]
    width: int  # rows that run at once
    extent: CacheShape


def plan_sequences(prompts: list[list[int]], options: Options, model: Model, pool: KVCacheManager) -> list[Sequence]:
    copies = options.num_return_sequences if options.num_beams == 1 else 1
    limit, source = length_limit(model, pool)
    sequences = []
    for prompt in prompts:
        new = options.max_new_tokens or max(
            1, min(max(DEFAULT_NEW_TOKENS, options.min_new_tokens), limit - len(prompt))
        )
        if len(prompt) + new > limit:
            way_out = f"use max_new_tokens {limit - len(prompt)} or less" if len(prompt) < limit else "shorten it"
            raise UsageError(
                f"a prompt of {len(prompt)} tokens with {new} new ones is too long: {source} is {limit}; {way_out}"
            )
        sequences += [Sequence(prompt[:], len(prompt), len(prompt) + new) for _ in range(copies)]
    return sequences


def length_limit(model: Model, pool: KVCacheManager) -> tuple[int, str]:
    """The longest sequence that can run, and what sets that."""
    limits = {"max_cache_len": pool.max_length, "the model's position limit": model.position_limit}
    return min([(MAX_LENGTH, "Lamina's limit"), *((limit, name) for name, limit in limits.items() if limit)])


@dataclass(frozen=True)
class Footprint:
    """What `lamina plan` prints, and what a run that cannot fit is refused by."""

    weights: int
    cache: int
    scratch: int

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.scratch


def footprint(
    model: Model, layout: CacheLayout, kernels: Kernels | None, weights: int, extent: CacheShape, prompt_tokens: int
) -> Footprint:
    steps = {min(prompt_tokens, ModelRunner.step_tokens), prompt_tokens % ModelRunner.step_tokens} - {0}
    scratch = scratch_bytes(model, layout, kernels, extent, steps)
    return Footprint(weights, layout.device_bytes(extent), scratch)


def plan_cache(
    sequences: list[Sequence],
    options: Options,
    runner: ModelRunner,
    pool: KVCacheManager,
    weights: int,
    other_bytes: int,
) -> tuple[int, CacheShape]:
    """How many rows run at once, and the cache for them. `weights` are still to be loaded, and must fit too."""
    model = runner.model
    beams = options.num_beams
    if pool.max_rows and beams > pool.max_rows:
        raise UsageError(f"num_beams is {beams}, but max_batch_size is {pool.max_rows}; each beam needs a row")
    if options.draft_tokens and not all(spec.can_roll_back for spec in pool.layout.specs):
        raise UsageError(
            "this model has recurrent layers, which cannot take back a rejected draft; "
            "drop assistant_model and prompt_lookup_num_tokens"
        )
    capacity = pool.max_length or max(sequence.max_length for sequence in sequences)
    groups = min(len(sequences), max(1, (pool.max_rows or MAX_AUTOMATIC_ROWS) // beams))
    if options.output_logits:  # Each step's are kept, and then stacked.
        other_bytes += 2 * 4 * model.vocab_size * beams * sum(s.max_length - s.prompt_length for s in sequences)

    if pool.layout.device != CPU:  # Results are kept on the host.
        host.require_memory("the logits that were asked for", other_bytes, "ask for fewer tokens or prompts")
        other_bytes = 0

    def extent(groups: int) -> CacheShape:
        paused = len(pool.owners)  # Streams in progress keep their rows where they can.
        return CacheShape(pool.max_rows or groups * beams + paused, capacity, options.draft_tokens)

    def needed(groups: int) -> int:
        return weights + other_bytes + (0 if pool.holds(extent(groups)) else pool.layout.device_bytes(extent(groups)))

    free = pool.free_memory() if needed(groups) else 0
    while groups > 1 and not pool.max_rows and needed(groups) - weights > max(0, free - weights) // 2:
        groups //= 2
    if needed(groups) > free // 2:  # Only then is the scratch worth working out.
        prompt_tokens = sum(sequence.prompt_length for sequence in sequences)
        need = footprint(model, pool.layout, runner.kernels, weights, extent(groups), prompt_tokens)
        what = f"{'the model with ' * bool(weights)}a request for {extent(groups).rows} x {capacity} tokens"
        way_out = host.SMALLER_MODEL if weights > need.cache + other_bytes else "ask for fewer tokens or rows"
        host.require_memory(what, need.total + other_bytes, way_out, free + pool.device_bytes)
    return groups * beams, extent(groups)
