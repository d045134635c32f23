"""Merges a call's options, a given config and the checkpoint's own, and finds those that can have no effect."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from lamina.engine.options import ALIASES, Options
from lamina.errors import UsageError, suggestion

# transformers' settings that Lamina lacks and that would change the output, with the values at which they do not.
UNSUPPORTED: dict[str, Any] = {
    **dict.fromkeys(["typical_p", "encoder_repetition_penalty", "guidance_scale", "num_beam_groups"], 1),
    **dict.fromkeys(["min_length", "epsilon_cutoff", "eta_cutoff", "penalty_alpha", "diversity_penalty"], 0),
    **dict.fromkeys(["no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "token_healing"], 0),
    **dict.fromkeys(["remove_invalid_values", "output_scores", "output_attentions", "output_hidden_states"], False),
    **dict.fromkeys(["suppress_tokens", "begin_suppress_tokens", "sequence_bias", "force_words_ids"], []),  # noqa: RUF024
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty", "top_h"]),
    **dict.fromkeys(["max_time", "watermarking_config", "constraints", "dola_layers"]),
    "renormalize_logits": False,
}
# What callers of transformers pass out of habit, with why it does not matter here.
IGNORED = {
    "pad_token_id": "sequences are packed, never padded",
    "bos_token_id": "the tokenizer adds it, and an empty prompt is refused",
    "use_cache": "the cache is always used, and does not change the output",
    "return_dict_in_generate": "the result is always a list of completions",
}
BOOKKEEPING = ("transformers_version", "pad_token_id", "bos_token_id")  # in nearly every saved config


@dataclass(frozen=True)
class Capabilities:
    """Of the back end and the model, as far as they decide which options can matter."""

    can_capture: bool
    pads_batches: bool  # Its decode steps are compiled, or captured as CUDA graphs.
    has_tiled_attention: bool
    written_in_ops: bool
    has_rope: bool


def resolve(
    call: Mapping[str, Any], config: Mapping[str, Any], checkpoint: Mapping[str, Any], capabilities: Capabilities
) -> tuple[Options, dict[str, str]]:
    """The options, and for each one that is inactive, the reason."""
    for name in call:
        if ALIASES.get(name, name) not in Options.model_fields and name not in IGNORED and name not in UNSUPPORTED:
            hint = "; did you mean max_new_tokens?" if name == "max_length" else suggestion(name, Options.model_fields)
            raise UsageError(f"unknown option {name}{hint}")
    config = {name: value for name, value in config.items() if name not in BOOKKEEPING}
    given = _set_values(config) | _set_values(call)
    defaults = _set_values(checkpoint)
    if "eos_token_id" in call and call["eos_token_id"] is None:
        defaults.pop("eos_token_id", None)
    merged = defaults | given
    options = _validated({name: value for name, value in merged.items() if name in Options.model_fields}, given)

    inactive = {}
    known = {*Options.model_fields, *UNSUPPORTED, "max_length"}
    for name, value in merged.items():
        if name in UNSUPPORTED and value != UNSUPPORTED[name]:
            if name in given:
                raise UsageError(f"Lamina does not support {name}; leave it out")
            inactive[name] = "the checkpoint asks for it, but Lamina does not support it"
        elif name == "max_length" and options.max_new_tokens is None:
            inactive[name] = "max_new_tokens sets the length"
        elif name in given and name not in known and (name, value) != ("use_cache", True):
            inactive[name] = IGNORED.get(name, "it is not one of Lamina's options")
    for name, reason in _without_effect(options, capabilities).items():
        if name in given and getattr(options, name) != Options.model_fields[name].default:
            inactive[name] = reason
    return options, inactive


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
        if not problem["loc"]:
            raise UsageError(problem["msg"].removeprefix("Value error, ")) from None
        name = str(problem["loc"][0])
        origin = "" if name in given else " (from the checkpoint's generation_config.json; pass another value)"
        raise UsageError(f"{name} cannot be {values[name]!r:.80}{origin}: {problem['msg'].lower()}") from None


def _without_effect(options: Options, capabilities: Capabilities) -> dict[str, str]:
    """Each option that cannot matter, with the first reason that applies."""
    reasons: dict[str, str] = {}

    def because(reason: str, *names: str) -> None:
        for name in names:
            reasons.setdefault(name, reason)

    if not options.do_sample:
        because("do_sample is off", "seed", "temperature", "top_k", "top_p", "min_p")
    if options.num_beams == 1:
        because("num_beams is 1", "length_penalty", "early_stopping")
    if options.assistant_model is None:
        because("there is no assistant_model", "num_assistant_tokens")

    if capabilities.pads_batches:
        because("only decode steps are compiled or captured", "limit_graphs", "reduce_recompile")
    elif not (capabilities.can_capture and options.static_shapes):
        because("nothing is recorded on this path", "limit_graphs", "clear_graphs_cache", "reduce_recompile")
    if options.bucket_size < 0:
        because("there is no bucket_size", "bucket_internal", "reduce_recompile")
    if options.limit_graphs:
        because("prefill is not recorded while limit_graphs is on", "reduce_recompile")
    if not capabilities.pads_batches:
        because("the cache is whole, and attention already stops at each sequence's true length", "bucket_internal")

    because("activations are float32", "attn_softmax_bf16")
    if not capabilities.written_in_ops:
        because(
            "transformers' definition runs its own attention",
            "use_flash_attention",
            "flash_attention_recompute",
            "flash_attention_causal_mask",
            "flash_attention_fast_softmax",
            "use_fused_rope",
        )
    if capabilities.has_tiled_attention and options.use_flash_attention and options.flash_attention_causal_mask:
        because("the native attention always works in tiles", "flash_attention_recompute")
    else:
        because("only the native attention has it", "flash_attention_fast_softmax")
    if not capabilities.has_rope:
        because("the model has no RoPE", "use_fused_rope")
    return reasons
