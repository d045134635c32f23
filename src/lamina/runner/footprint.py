"""The memory that a run needs, found without allocating any of it."""

from dataclasses import dataclass, replace
from functools import cache, partial

import torch

from lamina.backends import Backend
from lamina.cache import CacheLayout, CacheShape, KVCache
from lamina.models.base import Model
from lamina.ops import AttentionOptions
from lamina.runner.inputs import GraphKey, InputBuffers, ScheduledSequence
from lamina.utils.numbers import ceil_div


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
    model: Model, layout: CacheLayout, backend: Backend, weight_bytes: int, shape: CacheShape, prompt_tokens: int
) -> Footprint:
    scratch = _scratch_bytes(model, layout, backend, shape, prompt_tokens) if model.written_in_ops else 0
    return Footprint(weight_bytes, layout.device_bytes(shape), scratch)


def _scratch_bytes(model: Model, layout: CacheLayout, backend: Backend, shape: CacheShape, prompt_tokens: int) -> int:
    """For prefilling so many tokens, and for decoding in every slot. A decode graph has scratch memory of its own."""

    @cache
    def meta_cache() -> KVCache:
        return KVCache(replace(layout, device=torch.device("meta")), shape)

    def run_step(num_tokens: int, max_query_len: int, num_logits: int) -> None:
        buffers = InputBuffers(GraphKey(num_tokens, max_query_len, num_logits, AttentionOptions()))
        buffers.fill([ScheduledSequence(slot=0, token_ids=[0], start=0, prompt_length=1, num_logits=1)])
        model.run(buffers.batch(), meta_cache().layers, buffers.logits_indices)

    full_step = min(prompt_tokens, backend.max_batch_tokens)
    last_step = prompt_tokens % backend.max_batch_tokens
    prefill = [
        partial(run_step, tokens, min(tokens, shape.capacity), min(shape.num_slots, ceil_div(tokens, shape.capacity)))
        for tokens in {full_step, last_step} - {0}
    ]
    query_len = 1 + shape.max_draft_tokens
    decode = partial(run_step, shape.num_slots * query_len, query_len, shape.num_slots * query_len)
    return backend.scratch_bytes(prefill) + backend.scratch_bytes([decode])
