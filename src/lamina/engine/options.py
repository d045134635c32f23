"""Every generation option, once: its type, limits, default and help. The keywords and flags are made from this."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

DEFAULT_NEW_TOKENS = 256

# The other names that optimum-habana and its documentation use.
ALIASES = {
    "limit_hpu_graphs": "limit_graphs",
    "clear_hpu_graphs_cache": "clear_graphs_cache",
    "trim_logit": "trim_logits",
    "flash_attention_fast_softmax_mode": "flash_attention_fast_softmax",
}


def as_lists(value: Any) -> Any:
    """A tensor or an array as plain Python, and anything else as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def _one_or_several(value: Any) -> Any:
    value = as_lists(value)
    return [value] if isinstance(value, int | str) else value


Count = Annotated[int, Field(ge=1)]
TokenId = Annotated[int, Field(ge=0)]


def _option(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


class SamplingParams(BaseModel):
    """What is generated."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    max_new_tokens: Count | None = _option(None, f"at most this many tokens; {DEFAULT_NEW_TOKENS}, or what fits")
    min_new_tokens: int = _option(0, "suppress the end tokens until there are this many", ge=0)
    eos_token_id: Annotated[tuple[TokenId, ...], BeforeValidator(_one_or_several)] = _option(
        (), "tokens that end a text"
    )
    ignore_eos: bool = _option(False, "go on past an end token, without suppressing it")
    stop_strings: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], BeforeValidator(_one_or_several)] = (
        _option((), "stop after the token that completes one of these")
    )
    do_sample: bool = _option(False, "sample, instead of taking the likeliest token")
    seed: int | None = _option(None, "makes sampling repeatable", ge=0)
    temperature: float = _option(1.0, "divides the logits before sampling", ge=0)
    top_k: int = _option(50, "sample among this many tokens; 0 for all", ge=0)
    top_p: float = _option(1.0, "sample among the fewest tokens that hold this probability", ge=0, le=1)
    min_p: float = _option(0.0, "drop tokens less likely than this share of the likeliest", ge=0, le=1)
    repetition_penalty: float = _option(1.0, "above 1, discourages tokens that have appeared", gt=0)
    bad_words_ids: tuple[Annotated[tuple[TokenId, ...], Field(min_length=1)], ...] = _option(
        (), "token sequences that are never completed"
    )
    num_beams: Count = _option(1, "beam search's width")
    length_penalty: float = _option(1.0, "a beam's score is divided by its length to this power")
    early_stopping: bool | Literal["never"] = _option(False, "end beam search once enough beams have finished")
    num_return_sequences: Count = _option(1, "completions for each prompt")
    prompt_lookup_num_tokens: Count | None = _option(None, "speculate by copying up to this many earlier tokens")
    assistant_model: Any = _option(None, "speculate with this draft model")
    num_assistant_tokens: Count = _option(3, "tokens that the draft model proposes in each step")
    output_logits: bool = _option(False, "return each step's raw logits")


class ShapeOptions(BaseModel):
    """How it is computed."""

    static_shapes: bool = _option(True, "preallocate the cache and record steps; off, it grows with each token")
    reuse_cache: bool | None = _option(None, "keep buffers and graphs for later calls; on unless the cache grows")
    reuse_prefix: bool = _option(True, "skip the part of a prompt that a slot already holds")
    bucket_size: int = _option(-1, "grow the cache by this many tokens; negative allocates it all at once")
    bucket_internal: bool = _option(False, "with a bucket size, allocate the whole cache all the same")
    reduce_recompile: bool = _option(False, "round recorded prefill up to the bucket, so that lengths share graphs")
    limit_graphs: bool = _option(True, "record decode steps only; off, prefill too")
    clear_graphs_cache: bool = _option(False, "drop the graphs after each call")
    prefill_chunk_size: Count | None = _option(None, "prefill this many tokens of a prompt at a time")
    attn_batch_split: Count = _option(1, "prefill in this many sub-batches")
    trim_logits: bool = _option(True, "prefill projects only each prompt's last position")
    logits_bf16: bool = _option(False, "keep logits in bfloat16")
    use_flash_attention: bool = _option(True, "fused, tiled attention; off, the score matrix is materialized")
    flash_attention_recompute: bool = _option(False, "prefill attention in chunks of queries, for less memory")
    flash_attention_causal_mask: bool = _option(True, "causality without a mask tensor, wherever that is exact")
    flash_attention_fast_softmax: bool = _option(False, "a cheaper exponential, with a relative error of 1e-4")
    attn_softmax_bf16: bool = _option(False, "softmax in bfloat16, where activations are 16-bit")
    use_fused_rope: bool = _option(True, "rotate and write the cache in one op")
    valid_sequence_lengths: Annotated[tuple[Count, ...] | None, BeforeValidator(as_lists)] = _option(
        None, "the true length of each left-padded prompt"
    )


class Options(SamplingParams, ShapeOptions):
    @property
    def cache_growth(self) -> int | None:
        """The tokens by which a full cache grows, or None if it is allocated whole."""
        if not self.static_shapes:
            return 1
        return self.bucket_size if self.bucket_size > 0 and not self.bucket_internal else None

    @property
    def keeps_cache(self) -> bool:
        if self.reuse_cache is None:
            return self.cache_growth is None
        return self.reuse_cache

    @property
    def num_draft_tokens(self) -> int:
        if self.assistant_model is not None:
            return self.num_assistant_tokens
        return self.prompt_lookup_num_tokens or 0

    @model_validator(mode="after")
    def _refuse_conflicts(self) -> Self:
        returned = self.num_return_sequences
        if self.bucket_size == 0:
            raise ValueError("bucket_size cannot be 0; use a positive size, or -1 for no buckets")
        if self.bucket_size > 0 and not self.static_shapes:
            raise ValueError("bucket_size needs static_shapes; drop one of them")
        if self.reuse_cache and not self.static_shapes:
            raise ValueError("reuse_cache needs static_shapes; drop one of them")
        if self.reuse_cache and self.cache_growth:
            raise ValueError("reuse_cache with a bucket_size needs bucket_internal; turn that on, or drop one of them")
        if self.do_sample and not self.temperature:
            raise ValueError("temperature cannot be 0 when sampling; turn do_sample off instead")
        if returned > 1 and self.num_beams == 1 and not self.do_sample:
            raise ValueError("greedy decoding has one result; num_return_sequences needs do_sample or num_beams")
        if returned > self.num_beams > 1:
            raise ValueError(f"num_return_sequences is {returned}, so num_beams must be at least that")
        if self.assistant_model is not None and self.prompt_lookup_num_tokens:
            raise ValueError("choose one of assistant_model and prompt_lookup_num_tokens")
        if self.num_beams > 1 and self.num_draft_tokens:
            raise ValueError(
                "beam search cannot speculate; drop num_beams, or assistant_model and prompt_lookup_num_tokens"
            )
        return self
