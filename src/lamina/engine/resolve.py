"""Merges a call's options, a given config and the checkpoint's own, and finds those that can have no effect."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from lamina.backends.base import AttentionKernel
from lamina.config import Settings
from lamina.engine.options import ALIASES, Options, ShapeOptions, as_lists
from lamina.errors import UsageError, brief, suggestion

# transformers' settings that Lamina lacks and that would change the output, with the values at which they do not.
UNSUPPORTED: dict[str, Any] = {
    **dict.fromkeys(["typical_p", "encoder_repetition_penalty", "guidance_scale", "num_beam_groups"], 1),
    **dict.fromkeys(["min_length", "epsilon_cutoff", "eta_cutoff", "penalty_alpha", "diversity_penalty"], 0),
    **dict.fromkeys(["encoder_no_repeat_ngram_size", "token_healing"], 0),
    **dict.fromkeys(["remove_invalid_values", "output_scores", "output_attentions", "output_hidden_states"], False),
    **dict.fromkeys(["sequence_bias", "force_words_ids"], []),  # noqa: RUF024
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty", "top_h"]),
    **dict.fromkeys(["max_time", "watermarking_config", "constraints", "dola_layers"]),
    "renormalize_logits": False,
}
# What callers of transformers pass out of habit, with why it does not matter here.
IGNORED = {
    "pad_token_id": "it finds padding only in a tensor of prompts with no mask, and only if it is no end token",
    "bos_token_id": "the tokenizer adds it, and an empty prompt is refused",
    "use_cache": "the cache is always used, and does not change the output",
    "return_dict_in_generate": "the result is always a list of completions",
}
BOOKKEEPING = ("transformers_version", "bos_token_id")  # in nearly every saved config
SAMPLING_OPTIONS = ("temperature", "top_k", "top_p", "min_p")
# transformers lacks these, so None means only that they are not given.
OWN_OPTIONS = {"seed", "ignore_eos", *ShapeOptions.model_fields}
OTHER_NAMES = {
    **dict.fromkeys(["max_length", "max_tokens", "max_completion_tokens", "n_predict"], "max_new_tokens"),
    "n": "num_return_sequences",
    "stop_token_ids": "eos_token_id",
    "stop_sequences": "stop",
    "top_logprobs": "logprobs",
}


@dataclass(frozen=True)
class Capabilities:
    """Of the back end and the model, as far as they decide which options can matter."""

    can_capture: bool
    pads_batches: bool  # Its decode steps are compiled, or captured as CUDA graphs.
    pads_lengths: bool
    attention_kernel: AttentionKernel
    has_invariant_kernels: bool  # A token's result does not depend on what else is in its step.
    written_in_ops: bool
    has_rope: bool


@dataclass(frozen=True)
class Resolved:
    options: Options
    inactive: dict[str, str]  # option: why it has no effect
    keywords: set[str]  # the options that the call itself names
    max_length: int | None  # a config's, which counts the prompt; max_new_tokens overrides it
    pad_token_id: int | None


def is_option(name: str) -> bool:
    return ALIASES.get(name, name) in Options.model_fields or name in IGNORED or name in UNSUPPORTED


def runs_alone(options: Options, capabilities: Capabilities) -> bool:
    """Without kernels that give batch invariance, it comes from always cutting a sequence into the same steps."""
    uses_kernels = capabilities.written_in_ops and options.use_flash_attention and options.flash_attention_causal_mask
    return options.is_batch_invariant and not (capabilities.has_invariant_kernels and uses_kernels)


def resolve(
    call: Mapping[str, Any], config: Mapping[str, Any], checkpoint: Mapping[str, Any], capabilities: Capabilities
) -> Resolved:
    for name in call:
        if not is_option(name):
            raise UsageError(f"unknown option {name:.80}{_hint(name)}")
    keywords = _set_values(call)
    given = _set_values(config) | keywords
    merged = _checkpoint_values(checkpoint, given) | given
    for name, value in call.items():
        if value is None and ALIASES.get(name, name) not in OWN_OPTIONS:  # As in transformers, None turns it off.
            merged.pop(name, None)
            given.pop(name, None)
            if name == "top_k":
                merged[name] = 0
    options = _validated({name: value for name, value in merged.items() if name in Options.model_fields}, given)
    max_length = merged.get("max_length")
    if max_length is not None and (type(max_length) is not int or max_length < 1):
        if options.max_new_tokens is None:
            raise UsageError(
                f"a generation config has max_length {brief(max_length)}; correct it, or give max_new_tokens"
            )
        max_length = None

    inactive = {}
    known = {*Options.model_fields, *UNSUPPORTED, "max_length"}
    for name, value in merged.items():
        is_given = name in keywords or (name in given and name not in BOOKKEEPING)
        if name in UNSUPPORTED and not _is_same(value, UNSUPPORTED[name]):
            if is_given:
                raise UsageError(f"Lamina does not support {name}; leave it out")
            inactive[name] = "the checkpoint asks for it, but Lamina does not support it"
        elif is_given and name not in known and not (name == "use_cache" and value is True):
            inactive[name] = IGNORED.get(name, "it is not one of Lamina's options")
    for name, reason in _without_effect(options, capabilities).items():
        if name in given and getattr(options, name) != Options.model_fields[name].default:
            inactive[name] = reason
    pad_token_id = as_lists(merged.get("pad_token_id"))
    if not isinstance(pad_token_id, int):
        if "pad_token_id" in keywords:
            raise UsageError(f"pad_token_id cannot be {brief(pad_token_id)}; give one token id")
        pad_token_id = None
    return Resolved(options, inactive, set(keywords), max_length, pad_token_id)


def _hint(name: str) -> str:
    if name in OTHER_NAMES:
        return f"; did you mean {OTHER_NAMES[name]}?"
    if name in Settings.model_fields:
        return "; it is an argument of lamina.load"
    if name in ("tools", "chat_template_kwargs"):
        return "; it needs messages for a prompt"
    if name in ("enable_thinking", "reasoning_effort"):
        return "; it needs messages, and a model whose chat template has this variable"
    return suggestion(name, Options.model_fields)


def _is_same(value: Any, neutral: Any) -> bool:
    """An array would compare element by element."""
    return isinstance(value, int | float | list) and value == neutral


def _checkpoint_values(checkpoint: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Some hold sampling values that transformers would refuse, but never reads while sampling is off."""
    values = _set_values(checkpoint)
    if isinstance(values.get("top_k"), int) and values["top_k"] < 0:  # vLLM's way to say all tokens
        values["top_k"] = 0
    do_sample = given.get("do_sample", values.get("do_sample", False))
    if do_sample is False:
        return {name: value for name, value in values.items() if name not in SAMPLING_OPTIONS}
    return values


def _set_values(source: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are neither None nor private, under Lamina's names."""
    return {
        ALIASES.get(name, name): value
        for name, value in source.items()
        if value is not None and not name.startswith("_")
    }


def _validated(values: dict[str, Any], given: Mapping[str, Any]) -> Options:
    try:
        return Options(**values)
    except ValidationError as error:
        problem = error.errors()[0]
        cause = problem["msg"].removeprefix("Value error, ")
        if not problem["loc"]:
            raise UsageError(cause) from None
        name = str(problem["loc"][0])
        origin = "" if name in given else " (from the checkpoint's generation_config.json; pass another value)"
        raise UsageError(f"{name} cannot be {brief(values[name])}{origin}: {cause.lower()}") from None


def _without_effect(options: Options, capabilities: Capabilities) -> dict[str, str]:
    """Each option that cannot matter, with the first reason that applies."""
    reasons: dict[str, str] = {}

    def because(reason: str, *names: str) -> None:
        for name in names:
            reasons.setdefault(name, reason)

    if not options.do_sample:
        because("do_sample is off", "seed", *SAMPLING_OPTIONS)
    if options.num_beams == 1:
        because("num_beams is 1", "length_penalty", "early_stopping")
    if options.assistant_model is None:
        because("there is no assistant_model", "num_assistant_tokens")
    if not options.num_draft_tokens:
        because("nothing is drafted", "adaptive_speculation")

    if runs_alone(options, capabilities):
        reason = "without the native kernels, batch_invariant fixes the tokens of each step"
        because(reason, "assistant_model", "prompt_lookup_num_tokens", "num_assistant_tokens", "adaptive_speculation")
        because(reason, "prefill_chunk_size", "attn_batch_split")

    if capabilities.pads_batches:
        because("only decode steps are compiled or captured", "limit_graphs", "reduce_recompile")
    elif not (capabilities.can_capture and options.static_shapes):
        because("nothing is recorded on this path", "limit_graphs", "clear_graphs_cache", "reduce_recompile")
    if options.bucket_size < 0:
        because("there is no bucket_size", "bucket_internal", "reduce_recompile")
    if options.limit_graphs:
        because("prefill is not recorded while limit_graphs is on", "reduce_recompile")
    if not capabilities.pads_lengths:
        because("the cache is whole, and attention already stops at each sequence's true length", "bucket_internal")

    because("the softmax is in float32", "attn_softmax_bf16")
    if not capabilities.written_in_ops:
        because(
            "transformers' definition runs its own attention",
            "use_flash_attention",
            "flash_attention_recompute",
            "flash_attention_causal_mask",
            "flash_attention_fast_softmax",
            "use_fused_rope",
        )
    if capabilities.attention_kernel == "triton":
        because(
            "Triton's attention always works in tiles, with no mask tensor",
            "use_flash_attention",
            "flash_attention_recompute",
            "flash_attention_causal_mask",
        )
    has_cpu_kernel = capabilities.attention_kernel == "native"
    if has_cpu_kernel and options.use_flash_attention and options.flash_attention_causal_mask:
        because("the native attention always works in tiles", "flash_attention_recompute")
    else:
        because("only the native attention has it", "flash_attention_fast_softmax")
    if not capabilities.has_rope:
        because("the model has no RoPE", "use_fused_rope")
    return reasons
