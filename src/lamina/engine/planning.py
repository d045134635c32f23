"""A call, checked and sized before any work is done."""

from dataclasses import dataclass

from lamina.cache import CacheShape, KVCacheManager
from lamina.engine.options import DEFAULT_NEW_TOKENS, Options
from lamina.engine.request import Request
from lamina.errors import UsageError
from lamina.models.base import Model
from lamina.runner import ModelRunner
from lamina.runner.footprint import footprint
from lamina.utils import host

MAX_AUTOMATIC_SLOTS = 64  # Without a max_batch_size, further prompts queue: a CPU gains nothing from a larger batch.
MAX_LENGTH = 2**30  # Positions are 32-bit.
LOGIT_BYTES = 4


@dataclass(frozen=True)
class CallPlan:
    requests: list[Request]
    options: Options
    inactive: dict[str, str]  # option: why it has no effect
    max_running: int  # sequences at once, beams included
    cache_shape: CacheShape


def make_requests(prompts: list[list[int]], options: Options, model: Model, manager: KVCacheManager) -> list[Request]:
    copies = options.num_return_sequences if options.num_beams == 1 else 1
    limit, limit_name = length_limit(model, manager)
    default_new_tokens = max(DEFAULT_NEW_TOKENS, options.min_new_tokens)
    requests = []
    for prompt in prompts:
        room = limit - len(prompt)
        new = options.max_new_tokens or max(1, min(default_new_tokens, room))
        if new > room:
            way_out = f"use max_new_tokens {room} or less" if room > 0 else "shorten it"
            raise UsageError(
                f"a prompt of {len(prompt)} tokens with {new} new ones is too long: {limit_name} is {limit}; {way_out}"
            )
        requests += [Request(prompt[:], len(prompt), len(prompt) + new) for _ in range(copies)]
    return requests


def length_limit(model: Model, manager: KVCacheManager) -> tuple[int, str]:
    """The longest sequence that can run, and what sets that."""
    limits = {
        "Lamina's limit": MAX_LENGTH,
        "max_cache_len": manager.max_length,
        "the model's position limit": model.position_limit,
    }
    return min((limit, name) for name, limit in limits.items() if limit)


def plan_cache(
    requests: list[Request],
    options: Options,
    runner: ModelRunner,
    manager: KVCacheManager,
    weight_bytes: int,  # that are still to be loaded
    result_bytes: int,
) -> tuple[int, CacheShape]:
    """How many sequences run at once, and the cache for them. Refuses a call that cannot fit."""
    layout = manager.layout
    beams = options.num_beams
    if manager.max_slots and beams > manager.max_slots:
        raise UsageError(f"num_beams is {beams}, but max_batch_size is {manager.max_slots}; each beam needs a slot")
    if options.num_draft_tokens and not all(spec.can_roll_back for spec in layout.specs):
        raise UsageError(
            "this model has recurrent layers, which cannot take back a rejected draft; "
            "drop assistant_model and prompt_lookup_num_tokens"
        )
    if options.output_logits:
        new_tokens = sum(request.max_length - request.prompt_length for request in requests)
        result_bytes += 2 * LOGIT_BYTES * runner.model.vocab_size * beams * new_tokens  # kept, and then stacked
    if not runner.backend.is_host:  # Results are kept on the host, and so take none of the device's memory.
        host.require_memory("the logits that were asked for", result_bytes, "ask for fewer tokens or prompts")
        result_bytes = 0

    capacity = manager.max_length or max(request.max_length for request in requests)
    paused_streams = len(manager.owners)  # They keep their slots where they can.

    def shape_for(prompts: int) -> CacheShape:
        return CacheShape(manager.max_slots or prompts * beams + paused_streams, capacity, options.num_draft_tokens)

    def new_bytes(prompts: int) -> int:
        shape = shape_for(prompts)
        return result_bytes + (0 if manager.holds(shape) else layout.device_bytes(shape))

    prompts = min(len(requests), max(1, (manager.max_slots or MAX_AUTOMATIC_SLOTS) // beams))
    free = manager.free_memory() if weight_bytes + new_bytes(prompts) else 0
    # The cache may take half of what the weights leave. The rest is for activations and for other programs.
    while prompts > 1 and not manager.max_slots and new_bytes(prompts) > max(0, free - weight_bytes) // 2:
        prompts //= 2
    shape = shape_for(prompts)
    if weight_bytes + new_bytes(prompts) > free // 2:  # Only then is the scratch memory worth working out.
        prompt_tokens = sum(request.prompt_length for request in requests)
        need = footprint(runner.model, layout, runner.backend, weight_bytes, shape, prompt_tokens)
        what = f"a request for {shape.num_slots} x {capacity} tokens"
        if weight_bytes:
            what = f"the model with {what}"
        way_out = (
            host.SMALLER_MODEL if weight_bytes > need.cache + result_bytes else "ask for fewer tokens or sequences"
        )
        host.require_memory(what, need.total + result_bytes, way_out, free + manager.device_bytes)
    return prompts * beams, shape
