"""Which graph runs a step, as the static-shape options ask."""

from dataclasses import replace
from typing import NamedTuple

from lamina.cache import CacheShape
from lamina.engine.options import Options
from lamina.ops import AttentionOptions
from lamina.runner import GraphKey, ScheduledSequence
from lamina.utils.numbers import next_power_of_two, round_up

RECOMPUTE_QUERY_BLOCK = 128  # for flash_attention_recompute
MIN_LENGTH_BUCKET = 256


class StepOptions(NamedTuple):
    """The options that hold for a whole step. Only requests for which these are equal share one."""

    attention: AttentionOptions
    static_shapes: bool
    limit_graphs: bool
    bucket_size: int
    reduce_recompile: bool

    @classmethod
    def of(cls, options: Options) -> "StepOptions":
        attention = AttentionOptions(
            fused=options.use_flash_attention,
            implicit_mask=options.flash_attention_causal_mask,
            query_block=RECOMPUTE_QUERY_BLOCK if options.flash_attention_recompute else None,
            fast_exp=options.flash_attention_fast_softmax,
            fused_rope=options.use_fused_rope,
        )
        return cls(
            attention, options.static_shapes, options.limit_graphs, options.bucket_size, options.reduce_recompile
        )


def unpadded_decode_key(options: StepOptions, query_len: int, cache_shape: CacheShape) -> GraphKey:
    """One graph serves every batch that the cache can hold."""
    num_tokens = cache_shape.num_slots * query_len
    return GraphKey(num_tokens, query_len, num_tokens, options.attention)


def padded_decode_key(
    options: StepOptions, query_len: int, sequences: list[ScheduledSequence], cache_shape: CacheShape | None
) -> GraphKey:
    """Padding is computed too, so it is the smallest bucket that fits; or the cache's own shape, if that is smaller."""
    num_sequences = next_power_of_two(len(sequences))
    length = max(sequence.end for sequence in sequences)
    if options.bucket_size > 0:
        length = round_up(length, options.bucket_size)
    else:
        length = max(MIN_LENGTH_BUCKET, next_power_of_two(length))
    if cache_shape:
        num_sequences = min(num_sequences, cache_shape.num_slots)
        length = min(length, cache_shape.capacity)
    num_tokens = num_sequences * query_len
    return GraphKey(num_tokens, query_len, num_tokens, options.attention, length)


def prefill_key(options: StepOptions, sequences: list[ScheduledSequence]) -> GraphKey:
    key = GraphKey.exact(sequences, options.attention)
    bucket = options.bucket_size
    if options.reduce_recompile and bucket > 0:
        num_tokens = sum(round_up(len(sequence.token_ids), bucket) for sequence in sequences)
        key = replace(key, num_tokens=num_tokens, max_query_len=round_up(key.max_query_len, bucket))
    # Room for one logit each or for all, so that more steps share a graph.
    return replace(key, num_logits=key.num_tokens if key.num_logits > len(sequences) else len(sequences))
