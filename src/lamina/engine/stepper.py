"""One call's use of a model: sizes the cache, and turns prefill and decode into steps as the options ask."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from lamina.cache import CacheShape, KVCache, KVCacheManager
from lamina.engine.options import Options
from lamina.engine.scheduler import common_prefix, prefill_steps
from lamina.engine.sequence import Sequence
from lamina.ops import AttentionOptions
from lamina.ops.arena import power_of_two
from lamina.ops.matrix import round_up
from lamina.runner import GraphKey, ModelRunner, ScheduledSequence

RECOMPUTE_QUERIES = 128
SHORTEST_BUCKET = 256


class Stepper:
    def __init__(self, runner: ModelRunner, pool: KVCacheManager, options: Options, extent: CacheShape) -> None:
        """`extent` is the most that the call can need."""
        self.runner, self.pool, self.options, self.extent = runner, pool, options, extent
        self._stable_length = runner.model.stable_length
        self._attention = AttentionOptions(
            fused=options.use_flash_attention,
            implicit_mask=options.flash_attention_causal_mask,
            query_chunk=RECOMPUTE_QUERIES if options.flash_attention_recompute else None,
            fast_exp=options.flash_attention_fast_softmax,
            fused_rope=options.use_fused_rope,
        )

    @property
    def cache(self) -> KVCache:
        assert self.pool.cache
        return self.pool.cache

    def reserve(self, length: int) -> None:
        """Makes room for rows of `length` tokens: all that the call needs at once, unless the cache is to grow."""
        growth = self.options.growth
        self.pool.reserve(replace(self.extent, capacity=round_up(length, growth)) if growth else self.extent)

    def held(self, row: int) -> int:
        return self.cache.length(row)

    def reusable(self, row: int, sequence: Sequence) -> int:
        """How much of the sequence the row can keep. The last token always runs, for its logits."""
        if not self.options.reuse_prefix:
            return 0
        if self._stable_length and max(self.cache.prompt_lengths[row], sequence.prompt_length) > self._stable_length:
            return 0
        length = min(common_prefix(self.cache.tokens[row], sequence.tokens), len(sequence.tokens) - 1)
        return length if length and self.cache.can_crop(row, length) else 0

    def prefill(self, sequences: Mapping[int, Sequence], every_position: bool = False) -> Iterator[tuple[int, Tensor]]:
        """Brings each row up to its sequence. Yields a row with its last logits [1, vocab], or those of each chunk."""
        options = self.options
        pending = {row: range(self.held(row), len(sequence.tokens)) for row, sequence in sequences.items()}
        for step in prefill_steps(
            pending, self.runner.step_tokens, options.prefill_chunk_size, options.attn_batch_split
        ):
            feeds = []
            for row, positions in step.items():
                sequence, last = sequences[row], positions.stop == pending[row].stop
                outputs = len(positions) if every_position or not options.trim_logits else int(last)
                tokens = sequence.tokens[positions.start : positions.stop]
                feeds.append(ScheduledSequence(row, tokens, positions.start, sequence.prompt_length, outputs))
            results = self._run(
                feeds, self._prefill_shape(feeds), recorded=not (options.limit_graphs or self.runner.pads)
            )
            for feed, logits in zip(feeds, results, strict=True):
                if every_position or feed.end == pending[feed.row].stop:
                    yield feed.row, logits if every_position else logits[-1:]

    def decode(self, sequences: Mapping[int, Sequence], drafts: Mapping[int, list[int]]) -> dict[int, Tensor]:
        """Runs each row's few newest tokens and its drafts. Returns logits for the last of those and each draft."""
        feeds = []
        for row, sequence in sequences.items():
            start, draft = self.held(row), drafts.get(row, [])
            feeds.append(
                ScheduledSequence(row, sequence.tokens[start:] + draft, start, sequence.prompt_length, 1 + len(draft))
            )
        longest_run = 1 + self.extent.rollback
        tokens = self.cache.extent.rows * longest_run
        # Verifying drafts must round as plain decoding does, or a close call could go the other way.
        shape = GraphKey(tokens, longest_run, tokens, self._attention, as_narrow=longest_run > 1)
        results = self._run(feeds, self._bucket(shape, feeds) if self.runner.pads else shape, recorded=True)
        return dict(zip(sequences, results, strict=True))

    def _bucket(self, shape: GraphKey, feeds: list[ScheduledSequence]) -> GraphKey:
        """A padded step computes all of its shape, so that follows the live rows and their length."""
        length, size = max(feed.end for feed in feeds), self.options.bucket_size
        width = round_up(length, size) if size > 0 else max(SHORTEST_BUCKET, power_of_two(length))
        tokens = min(shape.tokens, power_of_two(len(feeds)) * shape.longest_run)
        return replace(shape, tokens=tokens, outputs=tokens, width=min(width, self.cache.extent.capacity))

    def _prefill_shape(self, feeds: list[ScheduledSequence]) -> GraphKey:
        shape = GraphKey.exact(feeds, self._attention)
        if self.options.reduce_recompile and (bucket := self.options.bucket_size) > 0:
            longest_run = round_up(shape.longest_run, bucket)
            tokens = sum(round_up(len(feed.token_ids), bucket) for feed in feeds)
            shape = replace(shape, tokens=tokens, longest_run=longest_run)
        return replace(shape, outputs=shape.tokens if shape.outputs > len(feeds) else len(feeds))

    def _run(self, feeds: list[ScheduledSequence], shape: GraphKey, recorded: bool) -> tuple[Tensor, ...]:
        logits = self.runner.run(self.cache, feeds, shape, recorded and self.options.static_shapes)
        if self.options.logits_bf16:
            logits = logits.to(torch.bfloat16)
        return (logits,) if len(feeds) == 1 else logits.split([feed.outputs for feed in feeds])
