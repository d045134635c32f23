"""From a GGUF's metadata to the fields of a config.json. Where the format has no key, llama.cpp's value applies."""

from collections.abc import Callable

from lamina.checkpoint.gguf import hybrid_config
from lamina.checkpoint.gguf.files import GgufModel
from lamina.checkpoint.gguf.metadata import (
    LONG_FACTORS,
    ROPE_FACTORS,
    SHORT_FACTORS,
    Fields,
    Metadata,
    decoder_fields,
    dense_fields,
    num_layers,
    partial_rope,
    rope_fields,
)

SCORING_FUNCTIONS = {1: "softmax", 2: "sigmoid", 4: "sqrtsoftplus"}


def config_fields(model: GgufModel) -> Fields:
    keys = Metadata(model)
    if keys.architecture not in ARCHITECTURES:
        raise keys.unsupported(f"the architecture {keys.architecture!r:.40}")
    if not keys.get("attention.causal", bool, True):
        raise keys.unsupported("attention that is not causal")
    if keys.get("attention.temperature_scale", float, 0.0) and keys.architecture != "llama4":
        raise keys.unsupported("attention whose temperature grows with the position")
    common = {
        "vocab_size": keys.shape_of("token_embd.weight")[0],
        "tie_word_embeddings": not keys.has_tensor("output.weight"),
        **{f"{name}_token_id": None for name in ("bos", "eos", "pad")},
    }
    return common | ARCHITECTURES[keys.architecture](keys)


def _llama(keys: Metadata) -> Fields:
    """Mistral and Mixtral are stored as this too, without a sliding window."""
    if not keys.get("expert_count", int, 0):
        return dense_fields(keys) | {"model_type": "llama", "mlp_bias": keys.has_tensor("blk.0.ffn_up.bias")}
    return dense_fields(keys) | _local_experts(keys) | {"model_type": "mixtral", "sliding_window": None}


def _local_experts(keys: Metadata) -> Fields:
    return {"num_local_experts": keys.size("expert_count"), "num_experts_per_tok": keys.size("expert_used_count")}


def _qwen3_moe(keys: Metadata) -> Fields:
    fields = dense_fields(keys)
    layers = range(fields["num_hidden_layers"])
    return fields | {
        "model_type": "qwen3_moe",
        "num_experts": keys.size("expert_count"),
        "num_experts_per_tok": keys.size("expert_used_count"),
        "moe_intermediate_size": keys.size("expert_feed_forward_length"),
        "norm_topk_prob": True,
        "mlp_only_layers": [layer for layer in layers if keys.has_tensor(f"blk.{layer}.ffn_up.weight")],
    }


def _gemma(keys: Metadata, period: int, layers_of_27b: int) -> Fields:
    fields = dense_fields(keys)
    count = fields["num_hidden_layers"]
    window = keys.get("attention.sliding_window", int, 4096 if period == 2 else 0)
    pattern = keys.model.metadata.get(f"{keys.architecture}.attention.sliding_window_pattern")
    if not isinstance(pattern, list):
        period = keys.size("attention.sliding_window_pattern", period)
        pattern = [(layer + 1) % period for layer in range(count)]
    # The 27B models scale their scores by another size than their heads', which the file does not say.
    is_27b = count == layers_of_27b
    return fields | {
        "sliding_window": window or None,
        "layer_types": ["sliding_attention" if window and slides else "full_attention" for slides in pattern],
        "query_pre_attn_scalar": fields["hidden_size"] // fields["num_attention_heads"]
        if is_27b
        else fields["head_dim"],
    }


def _gemma2(keys: Metadata) -> Fields:
    return _gemma(keys, period=2, layers_of_27b=46) | {
        "model_type": "gemma2",
        "attn_logit_softcapping": keys.get("attn_logit_softcapping", float, 50.0),
        "final_logit_softcapping": keys.get("final_logit_softcapping", float, 30.0),
    }


def _gemma3(keys: Metadata) -> Fields:
    sliding_rope = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", float, 10000.0)}
    return _gemma(keys, period=6, layers_of_27b=62) | {
        "model_type": "gemma3_text",
        "final_logit_softcapping": keys.get("final_logit_softcapping", float, None) or None,
        "rope_parameters": {"full_attention": rope_fields(keys, 1e6), "sliding_attention": sliding_rope},
    }


def _gemma4(keys: Metadata) -> Fields:
    kv_heads = keys.by_layer("attention.head_count_kv")
    fields = decoder_fields(keys, kv_heads[0])
    slides = keys.by_layer("attention.sliding_window_pattern")
    if all(slides):
        raise keys.unsupported("Gemma 4 without a layer of full attention")
    first_full = slides.index(False)
    widths = keys.by_layer("feed_forward_length")
    factors = keys.rope_factors(ROPE_FACTORS)  # 1 for the pairs that turn, and huge for the others
    full_rope = {"rope_type": "proportional", "rope_theta": keys.get("rope.freq_base", float, 1e6)}
    full_rope["partial_rotary_factor"] = factors.count(1.0) / len(factors)
    sliding_rope = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", float, 10000.0)}
    fields |= {
        "model_type": "gemma4_text",
        "layer_types": ["sliding_attention" if is_sliding else "full_attention" for is_sliding in slides],
        "sliding_window": keys.size("attention.sliding_window"),
        "global_head_dim": fields["head_dim"],
        "head_dim": keys.size("attention.key_length_swa"),
        "num_global_key_value_heads": kv_heads[first_full],
        "attention_k_eq_v": not keys.has_tensor(f"blk.{first_full}.attn_v.weight"),
        "num_kv_shared_layers": keys.get("attention.shared_kv_layers", int, 0),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", int, 0),
        "vocab_size_per_layer_input": keys.shape_of("token_embd.weight")[0],
        "final_logit_softcapping": keys.get("final_logit_softcapping", float, None) or None,
        "rope_parameters": {"full_attention": full_rope, "sliding_attention": sliding_rope},
    }
    if not keys.get("expert_count", int, 0):
        return fields
    return fields | {
        "enable_moe_block": True,
        "num_experts": keys.size("expert_count"),
        "top_k_experts": keys.size("expert_used_count"),
        "moe_intermediate_size": keys.size("expert_feed_forward_length"),
    }


def _gpt_oss(keys: Metadata) -> Fields:
    fields = dense_fields(keys) | _local_experts(keys)
    if fields["rope_parameters"]["rope_type"] == "yarn":  # Early files lack the key.
        fields["rope_parameters"]["truncate"] = keys.get("rope.scaling.yarn_truncate", bool, False)
    return fields | {"model_type": "gpt_oss", "sliding_window": keys.size("attention.sliding_window")}


def _minimax_m2(keys: Metadata) -> Fields:
    fields = decoder_fields(keys) | _local_experts(keys)
    return fields | {
        "model_type": "minimax_m2",
        "intermediate_size": keys.size("expert_feed_forward_length"),
        "rope_parameters": partial_rope(keys, fields["head_dim"]),
    }


def _phi3(keys: Metadata) -> Fields:
    fields = decoder_fields(keys)
    rope = partial_rope(keys, fields["head_dim"])
    original_length = keys.size("rope.scaling.original_context_length", fields["max_position_embeddings"])
    if keys.has_tensor(LONG_FACTORS):
        rope |= {
            "rope_type": "longrope",
            "short_factor": keys.rope_factors(SHORT_FACTORS),
            "long_factor": keys.rope_factors(LONG_FACTORS),
            "factor": fields["max_position_embeddings"] / original_length,
            "attention_factor": keys.get("rope.scaling.attn_factor", float, None),
        }
    return fields | {
        "model_type": "phi3",
        "intermediate_size": keys.size("feed_forward_length"),
        "original_max_position_embeddings": original_length,
        "sliding_window": keys.get("attention.sliding_window", int, 0) or None,
        "rope_parameters": rope,
    }


def _smollm3(keys: Metadata) -> Fields:
    has_rope = keys.get("attention.rope_pattern", list, None)  # Without it, every fourth layer has none.
    return dense_fields(keys) | {"model_type": "smollm3", "no_rope_layers": has_rope and list(map(int, has_rope))}


def _llama4(keys: Metadata) -> Fields:
    fields = dense_fields(keys)
    layers = range(fields["num_hidden_layers"])
    is_chunked = keys.get("attention.sliding_window", int, None) != 0
    has_rope = [int(not is_chunked or (layer + 1) % 4 != 0) for layer in layers]
    experts = keys.get("expert_count", int, 0)
    return fields | {
        "model_type": "llama4_text",
        "intermediate_size_mlp": fields["intermediate_size"],
        "intermediate_size": keys.size("expert_feed_forward_length"),
        "num_local_experts": experts,
        "num_experts_per_tok": keys.get("expert_used_count", int, 1),
        "moe_layers": [layer for layer in layers if keys.has_tensor(f"blk.{layer}.ffn_gate_inp.weight")],
        "no_rope_layers": has_rope,
        "layer_types": ["chunked_attention" if is_chunked and rope else "full_attention" for rope in has_rope],
        "attention_chunk_size": 8192,
        "use_qk_norm": experts != 128,  # Only Maverick lacks it.
    }


def _deepseek_experts(keys: Metadata) -> Fields:
    return {
        "n_routed_experts": keys.size("expert_count"),
        "num_experts_per_tok": keys.size("expert_used_count"),
        "n_shared_experts": keys.get("expert_shared_count", int),
        "moe_intermediate_size": keys.size("expert_feed_forward_length"),
        "routed_scaling_factor": keys.get("expert_weights_scale", float, 1.0),
        "norm_topk_prob": keys.get("expert_weights_norm", bool, False),
    }


def _deepseek2(keys: Metadata) -> Fields:
    fields = decoder_fields(keys) | _deepseek_experts(keys)
    first_sparse = keys.get("leading_dense_block_count", int, 0)
    # transformers' own configs name no function, so the converter may have written none. Only V3's router has a bias.
    default = 2 if keys.has_tensor(f"blk.{first_sparse}.exp_probs_b.bias") else 1
    rope_dim = keys.size("rope.dimension_count")
    return fields | {
        "model_type": "deepseek_v3",
        "intermediate_size": keys.size("feed_forward_length"),
        "num_key_value_heads": fields["num_attention_heads"],
        "head_dim": rope_dim,
        "first_k_dense_replace": first_sparse,
        "scoring_func": SCORING_FUNCTIONS.get(keys.get("expert_gating_func", int, default), "unknown"),
        "n_group": keys.size("expert_group_count", 1),
        "topk_group": keys.size("expert_group_used_count", 1),
        "q_lora_rank": keys.get("attention.q_lora_rank", int, None) or None,
        "kv_lora_rank": keys.size("attention.kv_lora_rank"),
        "qk_rope_head_dim": rope_dim,
        "qk_nope_head_dim": keys.size("attention.key_length_mla", fields["head_dim"]) - rope_dim,
        "v_head_dim": keys.size("attention.value_length_mla", keys.size("attention.value_length")),
    }


def _deepseek32(keys: Metadata) -> Fields:
    return _deepseek2(keys) | _indexer(keys) | {"model_type": "deepseek_v32"}


def _glm_dsa(keys: Metadata) -> Fields:
    fields = _deepseek32(keys)
    count = fields["num_hidden_layers"]
    types = [
        "full" if is_marked and keys.has_tensor(f"blk.{layer}.indexer.attn_k.weight") else "shared"
        for layer, is_marked in enumerate(keys.by_layer("attention.indexer.types", True)[:count])
    ]
    return fields | {"model_type": "glm_moe_dsa", "indexer_types": types}


def _indexer(keys: Metadata) -> Fields:
    return {
        "index_n_heads": keys.size("attention.indexer.head_count"),
        "index_head_dim": keys.size("attention.indexer.key_length"),
        "index_topk": keys.size("attention.indexer.top_k"),
    }


def _deepseek4(keys: Metadata) -> Fields:
    fields = decoder_fields(keys) | _deepseek_experts(keys)
    rope = fields.pop("rope_parameters")
    return fields | {
        "model_type": "deepseek_v4",
        "rope_theta": rope.pop("rope_theta"),
        "rope_scaling": rope,
        "qk_rope_head_dim": keys.size("rope.dimension_count"),
        "q_lora_rank": keys.size("attention.q_lora_rank"),
        "sliding_window": keys.size("attention.sliding_window"),
        "scoring_func": SCORING_FUNCTIONS.get(keys.get("expert_gating_func", int), "unknown"),
        "swiglu_limit": keys.get("swiglu_clamp_exp", float),
        **_indexer(keys),
        "o_groups": keys.size("attention.output_group_count"),
        "o_lora_rank": keys.size("attention.output_lora_rank"),
        "compress_ratios": keys.get("attention.compress_ratios", list),
        "compress_rope_theta": keys.get("attention.compress_rope_freq_base", float),
        "hc_mult": keys.size("hyper_connection.count"),
        "hc_sinkhorn_iters": keys.size("hyper_connection.sinkhorn_iterations"),
        "hc_eps": keys.get("hyper_connection.epsilon", float),
        "num_hash_layers": keys.get("hash_layer_count", int),
    }


def _gpt2(keys: Metadata) -> Fields:
    return {
        "model_type": "gpt2",
        "n_embd": keys.size("embedding_length"),
        "n_inner": keys.size("feed_forward_length"),
        "n_layer": num_layers(keys),
        "n_head": keys.size("attention.head_count"),
        "n_positions": keys.shape_of("position_embd.weight")[0],
        "layer_norm_epsilon": keys.get("attention.layer_norm_epsilon", float),
    }


def _falcon(keys: Metadata) -> Fields:
    return {
        "model_type": "falcon",
        "hidden_size": keys.size("embedding_length"),
        "ffn_hidden_size": keys.size("feed_forward_length"),
        "num_hidden_layers": num_layers(keys),
        "num_attention_heads": keys.size("attention.head_count"),
        "num_kv_heads": keys.size("attention.head_count_kv", 1),
        "max_position_embeddings": keys.size("context_length"),
        "layer_norm_epsilon": keys.get("attention.layer_norm_epsilon", float),
        "new_decoder_architecture": True,
        "num_ln_in_parallel_attn": 2 if keys.has_tensor("blk.0.attn_norm_2.weight") else 1,
        "rope_parameters": rope_fields(keys),
    }


ARCHITECTURES: dict[str, Callable[[Metadata], Fields]] = {
    "llama": _llama,
    "mistral3": _llama,
    **dict.fromkeys(["qwen2", "qwen2vl"], lambda keys: dense_fields(keys) | {"model_type": "qwen2"}),
    **dict.fromkeys(["qwen3", "qwen3vl"], lambda keys: dense_fields(keys) | {"model_type": "qwen3"}),
    **dict.fromkeys(["qwen3moe", "qwen3vlmoe"], _qwen3_moe),
    "qwen3next": hybrid_config.qwen3_next,
    "qwen35": hybrid_config.qwen35,
    "qwen35moe": hybrid_config.qwen35_moe,
    **dict.fromkeys(["nemotron_h", "nemotron_h_moe"], hybrid_config.nemotron_h),
    "lfm2": hybrid_config.lfm2,
    "gpt-oss": _gpt_oss,
    "minimax-m2": _minimax_m2,
    "phi3": _phi3,
    "smollm3": _smollm3,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "llama4": _llama4,
    "deepseek2": _deepseek2,
    "deepseek32": _deepseek32,
    "glm-dsa": _glm_dsa,
    "deepseek4": _deepseek4,
    "gpt2": _gpt2,
    "falcon": _falcon,
}
