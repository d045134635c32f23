"""One call's use of a model runner: it sizes the cache, and turns prefill and decode into steps as the options ask."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from lamina.cache import CacheShape, KVCache, KVCacheManager
from lamina.engine.options import Options
from lamina.engine.request import Request
from lamina.engine.scheduler import chunk_prefill, common_prefix_length
from lamina.ops import AttentionOptions
from lamina.runner import GraphKey, ModelRunner, ScheduledSequence
from lamina.utils.numbers import next_power_of_two, round_up

RECOMPUTE_QUERY_BLOCK = 128  # for flash_attention_recompute
MIN_LENGTH_BUCKET = 256


class StepExecutor:
    """Runs prefill and decode steps. Each method takes a mapping from cache slots to their requests."""

    def __init__(self, runner: ModelRunner, manager: KVCacheManager, options: Options, cache_shape: CacheShape) -> None:
        """`cache_shape` is the most that the call can need."""
        self.runner = runner
        self.manager = manager
        self.options = options
        self.cache_shape = cache_shape
        self._max_fixed_rope_length = runner.model.max_fixed_rope_length
        self._attention = AttentionOptions(
            fused=options.use_flash_attention,
            implicit_mask=options.flash_attention_causal_mask,
            query_block=RECOMPUTE_QUERY_BLOCK if options.flash_attention_recompute else None,
            fast_exp=options.flash_attention_fast_softmax,
            fused_rope=options.use_fused_rope,
        )

    @property
    def cache(self) -> KVCache:
        assert self.manager.cache
        return self.manager.cache

    def reserve(self, length: int) -> None:
        """Makes room for sequences of `length` tokens: all that the call needs at once, unless the cache is to grow."""
        shape = self.cache_shape
        if self.options.cache_growth:
            shape = replace(shape, capacity=round_up(length, self.options.cache_growth))
        self.manager.reserve(shape)

    def num_computed_tokens(self, slot: int) -> int:
        return self.cache.num_computed_tokens(slot)

    def needs_prefill(self, slot: int, request: Request) -> bool:
        """Whether the slot lacks more than the request's last token, which is all that a decode step computes."""
        return self.num_computed_tokens(slot) < len(request.tokens) - 1

    def reusable_prefix(self, slot: int, request: Request) -> int:
        """How many of the request's tokens the slot holds already. The last one always runs, for its logits."""
        if not self.options.reuse_prefix:
            return 0
        longest_prompt = max(self.cache.prompt_lengths[slot], request.prompt_length)
        if self._max_fixed_rope_length and longest_prompt > self._max_fixed_rope_length:
            return 0
        length = min(common_prefix_length(self.cache.tokens[slot], request.tokens), len(request.tokens) - 1)
        return length if length and self.cache.can_truncate(slot, length) else 0

    def prefill(self, requests: Mapping[int, Request], all_logits: bool = False) -> Iterator[tuple[int, Tensor]]:
        """Computes each request's missing tokens. Yields a slot with its last logits [1, vocab], or each chunk's."""
        options = self.options
        backend = self.runner.backend
        pending = {slot: range(self.num_computed_tokens(slot), len(own.tokens)) for slot, own in requests.items()}
        use_graph = not (options.limit_graphs or backend.pads_batches)
        chunks = chunk_prefill(pending, backend.max_batch_tokens, options.prefill_chunk_size, options.attn_batch_split)
        for chunk in chunks:
            sequences = []
            for slot, positions in chunk.items():
                request = requests[slot]
                if all_logits or not options.trim_logits:
                    num_logits = len(positions)
                else:
                    num_logits = 1 if positions.stop == pending[slot].stop else 0
                tokens = request.tokens[positions.start : positions.stop]
                sequences.append(ScheduledSequence(slot, tokens, positions.start, request.prompt_length, num_logits))
            results = self._run(sequences, self._prefill_key(sequences), use_graph)
            for sequence, logits in zip(sequences, results, strict=True):
                if all_logits:
                    yield sequence.slot, logits
                elif sequence.end == pending[sequence.slot].stop:
                    yield sequence.slot, logits[-1:]

    def decode(self, requests: Mapping[int, Request], drafts: Mapping[int, list[int]]) -> dict[int, Tensor]:
        """Runs each request's few newest tokens and its drafts. Returns logits for the last of those and each draft."""
        sequences = []
        for slot, request in requests.items():
            start = self.num_computed_tokens(slot)
            draft = drafts.get(slot, [])
            tokens = request.tokens[start:] + draft
            sequences.append(ScheduledSequence(slot, tokens, start, request.prompt_length, 1 + len(draft)))
        results = self._run(sequences, self._decode_key(sequences), use_graph=True)
        return dict(zip(requests, results, strict=True))

    def _decode_key(self, sequences: list[ScheduledSequence]) -> GraphKey:
        query_len = 1 + self.cache_shape.max_draft_tokens
        num_sequences = self.cache.shape.num_slots
        max_seq_len = 0
        if self.runner.backend.pads_batches:  # Padding is computed too, so use the smallest bucket that fits.
            num_sequences = min(num_sequences, next_power_of_two(len(sequences)))
            max_seq_len = self._length_bucket(max(sequence.end for sequence in sequences))
        num_tokens = num_sequences * query_len
        # Verifying drafts must round as plain decoding does, or a close call could go the other way.
        return GraphKey(num_tokens, query_len, num_tokens, self._attention, max_seq_len, batch_invariant=query_len > 1)

    def _length_bucket(self, length: int) -> int:
        if self.options.bucket_size > 0:
            bucket = round_up(length, self.options.bucket_size)
        else:
            bucket = max(MIN_LENGTH_BUCKET, next_power_of_two(length))
        return min(bucket, self.cache.shape.capacity)

    def _prefill_key(self, sequences: list[ScheduledSequence]) -> GraphKey:
        key = GraphKey.exact(sequences, self._attention)
        bucket = self.options.bucket_size
        if self.options.reduce_recompile and bucket > 0:
            num_tokens = sum(round_up(len(sequence.token_ids), bucket) for sequence in sequences)
            key = replace(key, num_tokens=num_tokens, max_query_len=round_up(key.max_query_len, bucket))
        # Room for one logit each or for all, so that more steps share a graph.
        return replace(key, num_logits=key.num_tokens if key.num_logits > len(sequences) else len(sequences))

    def _run(self, sequences: list[ScheduledSequence], key: GraphKey, use_graph: bool) -> tuple[Tensor, ...]:
        logits = self.runner.run(self.cache, sequences, key, use_graph and self.options.static_shapes)
        if self.options.logits_bf16:
            logits = logits.to(torch.bfloat16)
        if len(sequences) == 1:
            return (logits,)
        return logits.split([sequence.num_logits for sequence in sequences])
